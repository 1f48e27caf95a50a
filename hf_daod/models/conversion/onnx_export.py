"""The stock model as an ONNX graph of one image size and any batch size."""

import copy
import inspect
import json
import logging
import os
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from onnxscript import ir, optimizer
from torch import Tensor, nn

from hf_daod.core.errors import UserError
from hf_daod.core.structures import Size
from hf_daod.models.conversion.onnx_check import largest_difference
from hf_daod.models.detector import Detector
from hf_daod.models.families.catalog import as_detector
from hf_daod.models.families.fixed_size import FixedSize
from hf_daod.models.families.rt_detr import RtDetr
from hf_daod.models.parts.class_heads import first_rows
from hf_daod.models.preprocessing import Preprocessing

logger = logging.getLogger(__name__)

_OPSET, _IR_VERSION = 18, 8  # the oldest that torch's exporter writes, and the file format that came with it
_TRACED_IMAGES = 2  # a trace would take a size of 1 for a constant
_CHECKED_IMAGES = (1, 3)


class _LastLayer(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = stock

    def forward(self, pixel_values: Tensor, pixel_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        output = self.stock(pixel_values=pixel_values, pixel_mask=pixel_mask)
        return output.logits, output.pred_boxes


def _canvas_of(detector: Detector) -> Size | None:
    """That which the model's boxes are fractions of."""
    is_known = detector.is_padding_known or detector.is_export
    return None if is_known and detector.padding == "excluded" else detector.pad_size


def _mask_note(detector: Detector, size: Size) -> str | None:
    """None if the graph needs no pixel mask."""
    if _canvas_of(detector) != size or (detector.is_padding_known and detector.padding == "visible"):
        return None
    note = "(images, height, width) int64: 1 on the image and 0 on the padding"
    doubt = ", if the model was trained with a pixel mask, and otherwise all 1. `hf-daod predict` tells which."
    return note + doubt * (not detector.is_padding_known)


def _inputs(images: int, size: Size, has_mask: bool) -> dict[str, Tensor]:
    inputs = {"pixel_values": torch.rand(images, 3, *size, generator=torch.Generator().manual_seed(images))}
    if has_mask:
        inputs["pixel_mask"] = torch.ones(images, *size, dtype=torch.int64)
        inputs["pixel_mask"][0, 3 * size[0] // 4 :] = 0
    return inputs


def _input_size(detector: Detector, preprocessing: Preprocessing, asked: Size | None) -> Size:
    size = asked or _canvas_of(detector) or preprocessing.fixed_size
    if size is None:
        height, width = preprocessing.resized((720, 1280))
        raise UserError(
            f"The processor of this {detector.title} keeps each image's proportions, and the graph takes one size. "
            f"Give the size that your images become, such as --height {height} --width {width} for 1280 x 720."
        )
    detector.pad_size = detector.pad_size if size == _canvas_of(detector) else None  # another size is stretched to
    if isinstance(detector, FixedSize) and (usable := detector.canvas_for(size)) != size:
        raise UserError(
            f"This {detector.title} can't take images {size[0]} high and {size[1]} wide. "
            f"The next size that it can take is --height {usable[0]} --width {usable[1]}."
        )
    return size


@torch.no_grad()
def _logits_per_query(model: _LastLayer, size: Size, title: str) -> int:
    try:
        return model(torch.zeros(1, 3, *size))[0].shape[-1]
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"This {title} can't take images {size[0]} high and {size[1]} wide: {error}. "
            "Give a --height and --width nearer to those that it was trained at."
        ) from error


def _notes(detector: Detector, preprocessing: Preprocessing, size: Size, is_softmax: bool) -> dict[str, Any]:
    """All that a user of the file needs to feed it and to read its outputs."""
    is_padded = _canvas_of(detector) == size
    smoothing = "with antialiasing" if preprocessing.antialias else "without antialiasing"
    return {
        "classes": [detector.classes[first] for first in first_rows(detector.stock.config)],
        "scores": "softmax" if is_softmax else "sigmoid",
        "threshold": detector.threshold,
        "nms": detector.nms,
        "tile": preprocessing.tile,
        "preprocessing": {
            "height": size[0],
            "width": size[1],
            "channels": "RGB",
            "resize": "by processor_size; normalise; then pad with zeros below and to the right, up to pad_size"
            if is_padded
            else "stretch to height and width",
            "resample": f"{preprocessing.resample.name.lower()} {smoothing}",
            "rescale_factor": 1 / 255,
            "image_mean": preprocessing.mean,
            "image_std": preprocessing.deviation,
            "processor_size": dict(preprocessing.size),
            "pad_size": {"height": size[0], "width": size[1]} if is_padded else None,
            "pixel_mask": _mask_note(detector, size),
        },
        "outputs": {
            "logits": '(images, queries, classes + 1); their softmax is the score, and the last is "no object"'
            if is_softmax
            else "(images, queries, classes); their sigmoid is the score",
            "pred_boxes": "(images, queries, 4): centre x, centre y, width and height, as fractions of the "
            + ("padded canvas" if is_padded else "image"),
        },
    }


def _symbolic_len(values: Any) -> int:
    return values.shape[0] if isinstance(values, Tensor) else len(values)


def _traced(model: _LastLayer, inputs: dict[str, Tensor]) -> torch.onnx.ONNXProgram:
    with (
        # RT-DETR and its relatives take the batch size by `len`, which would make it a constant of the graph.
        mock.patch.object(inspect.getmodule(type(model.stock)), "len", _symbolic_len, create=True),
        mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"),  # ONNX has no operator for assertions
    ):
        program = torch.onnx.export(
            model,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["logits", "pred_boxes"],
            dynamic_shapes=({0: "images"}, {0: torch.export.Dim.DYNAMIC})[: len(inputs)],
            opset_version=_OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    # The full optimiser also fuses clamps, and loses the bounds where two fusions share an input, as with two stages.
    optimizer.inline(program.model)
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    program.model.ir_version = _IR_VERSION
    # The exporter notes a stack trace on each node, with the paths of this machine.
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)
    return program


def write_onnx(stock: Any, preprocessing: Preprocessing, size: Size | None, path: Path) -> None:
    """One file, with the weights inside. It is then run against the model. Without `size`, the processor's."""
    detector = as_detector(copy.deepcopy(stock))  # only to ask about the family: its kernels can't be exported
    detector.prepare_for(preprocessing)
    size = _input_size(detector, preprocessing, size)
    has_mask = _mask_note(detector, size) is not None
    if has_mask and not detector.is_padding_known:
        logger.warning("The graph also takes pixel_mask, %s", _mask_note(detector, size))
    if isinstance(detector, RtDetr):
        stock.config.anchor_image_size = None  # or its anchors would fit only the size that it was trained at
    model = _LastLayer(stock).eval().requires_grad_(False)
    is_softmax = _logits_per_query(model, size, detector.title) > len(detector.classes)
    try:
        program = _traced(model, _inputs(_TRACED_IMAGES, size, has_mask))
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"torch {torch.__version__} can't export this {detector.title}, so no file was written: "
            f"{str(error.__cause__ or error).splitlines()[0]}"
        ) from error
    notes = _notes(detector, preprocessing, size, is_softmax)
    program.model.metadata_props.update({name: json.dumps(note) for name, note in notes.items()})
    program.save(path, external_data=False)
    batches = [_inputs(images, size, has_mask) for images in _CHECKED_IMAGES]
    logger.info("ONNX Runtime agrees with the model within %.1e.", largest_difference(path, model, batches))
