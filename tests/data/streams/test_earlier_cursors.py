"""Cursors as format 1 wrote them, after 17 records of 12 images with the seed 5."""

from itertools import islice

import pytest

from hf_daod.runs.migrations import migrated_cursor
from tests.data.streams.miniatures import bdd100k_files, tar_of
from tests.data.streams.reading import number, opened, taken, written

LANES = {
    "parquet": [[0, [0, 0], 2, 2], [0, [0, 0], 2, 2], [0, [0, 0], 1, 1], None],
    "webdataset": [[0, [0], 2, 2], [0, [0], 2, 2], [0, [0], 1, 1], None],
}


def cursor_of(dataset, turn, lanes):
    stored = {"revision": dataset.revision, "shard": [0, 1], "pass": 1, "turn": turn, "lanes": lanes}
    return migrated_cursor(stored, dataset)


@pytest.mark.parametrize("layout", ["zip", "imagefolder", "fiftyone"])
def test_a_listing_goes_on_as_it_would_have(tmp_path, layout):
    dataset = opened(written(tmp_path, bdd100k_files(12, layout)), labels=False)
    stream = dataset.endless(5, cursor_of(dataset, 1, [[0, [0], 5, 5], None, None, None]))
    assert [number(record) for record, _ in islice(stream, 7)] == [8, 0, 2, 11, 6, 10, 7]


@pytest.mark.parametrize("layout", LANES)
def test_a_table_starts_its_pass_again(tmp_path, layout, caplog):
    dataset = opened(written(tmp_path, bdd100k_files(12, layout)), labels=False)
    assert taken(dataset.endless(5, cursor_of(dataset, 2, LANES[layout])), 14) == taken(dataset.endless(5), 26)[12:]
    assert "starts again" in caplog.text


def test_local_files_have_the_revision_that_they_had(tmp_path):
    shards = {f"data/{split}-00000-of-00001.tar": tar_of({"a.jpg": b"x"}) for split in ("train", "test")}
    assert opened(written(tmp_path, shards), split="all").revision == "7931a05e"
