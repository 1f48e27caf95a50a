"""WebDataset's samples, as `datasets` groups the members of tar archives, with their JSON members as columns."""

import tarfile
from collections.abc import Iterator
from functools import cache, partial

import datasets

from hf_daod.core.errors import UserError
from hf_daod.data.images.decoding import is_image_name, is_visible
from hf_daod.data.streams.storage.loading import load
from hf_daod.data.streams.tables import Example, Shard, Table


class WebDataset(Table):
    def shard(self, part: int) -> Shard:
        return Shard(self.files[part], None, enumerate(self._examples(self.files[part])))

    def _find_parts(self) -> None:
        # Features, whichever they are, spare `datasets` a look at the first samples and let samples differ.
        features = datasets.Features(__key__=datasets.Value("string"))
        self._samples = cache(partial(load, self.format, self.store, features=features))

    def _examples(self, path: str) -> Iterator[Example]:
        for sample in self._samples(path):
            key = sample["__key__"].removeprefix("./")
            if is_visible(key) and (kinds := [kind for kind in sample if is_image_name(f"a.{kind}")]):
                wanted = self.options.image_column or (kinds[0] if len(kinds) == 1 else None)
                if wanted not in kinds:
                    raise UserError(
                        f"The sample {key} of {self.store.where(path)} has the images {', '.join(kinds[:10])}. "
                        "Set `image_column` to one of these; unpack an archive that is no WebDataset."
                    )
                example: Example = {}
                for fields in (sample[kind] for kind in sample if kind.endswith("json")):
                    example |= fields if isinstance(fields, dict) else {"objects": fields}
                yield example | {
                    self.options.image_column or "image": {"bytes": sample[wanted], "name": f"{key}.{wanted}"}
                }
        # tarfile takes a missing header for the end, which should be a block of zeros.
        if path.lower().endswith(".tar") and any(self.store.read(path, self.store.sizes[path] - tarfile.BLOCKSIZE)):
            raise tarfile.ReadError("the archive breaks off")
