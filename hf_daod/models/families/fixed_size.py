"""What the families share that are trained at one image size, and take only some others."""

from abc import abstractmethod

from hf_daod.core.errors import UserError
from hf_daod.core.structures import Size
from hf_daod.models.families.stock_pass import StockPass
from hf_daod.models.preprocessing import Preprocessing


class FixedSize(StockPass):
    """Other inputs are padded, as test-time augmentation's are."""

    default_threshold = 0.4  # a score is the box's expected IoU

    @property
    @abstractmethod
    def _side_step(self) -> int:
        """Both sides of an input are multiples of this many pixels."""

    @property
    @abstractmethod
    def _strides(self) -> list[int]:
        """Of the maps from whose cells the queries are chosen."""

    def _has_room_for_queries(self, height: int, width: int) -> bool:
        return sum((height // stride) * (width // stride) for stride in self._strides) >= self.stock.config.num_queries

    def canvas_for(self, least: Size) -> Size:
        step = self._side_step
        height, width = (-(-max(sides) // step) * step for sides in zip(least, self.pad_size or least, strict=True))
        while not self._has_room_for_queries(height, width):
            height, width = height + step, width + step
        return height, width

    def at_size(self, preprocessing: Preprocessing, short_side: int, long_side: int | None) -> Preprocessing:
        """Images are stretched to it, unless its processor pads them."""
        size, self.pad_size = preprocessing.canvas_at(short_side, long_side), None
        if (usable := self.canvas_for(size)) != size:
            raise UserError(
                f"This {self.title} can't take images of {size[0]} x {size[1]}. The next size that it can take is "
                f"--image_size {min(usable)}" + f" --max_image_size {max(usable)}" * (usable[0] != usable[1]) + "."
            )
        if preprocessing.pad_size:
            return preprocessing.on_canvas(size)
        return preprocessing.with_size({"height": size[0], "width": size[1]})
