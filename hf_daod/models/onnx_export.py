"""The stock model as an ONNX graph of one image size."""

import json
from pathlib import Path
from typing import Any

import torch
from onnxscript import ir, optimizer
from torch import Tensor, nn

from hf_daod.core.structures import Size
from hf_daod.models.preprocessing import Preprocessing


class _LastLayer(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = stock

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        output = self.stock(pixel_values=pixel_values)
        return output.logits, output.pred_boxes


def write_onnx(stock: Any, preprocessing: Preprocessing, size: Size, path: Path) -> None:
    """One file, with the weights inside."""
    program = torch.onnx.export(
        _LastLayer(stock).eval(),
        (torch.zeros(1, 3, *size),),
        input_names=["pixel_values"],
        output_names=["logits", "pred_boxes"],
        dynamo=True,
        optimize=False,
        verbose=False,
    )
    assert program is not None
    # The full optimiser also fuses clamps, and loses the bounds where two fusions share an input, as with two stages.
    optimizer.inline(program.model)
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    # The exporter notes a stack trace on each node, with the paths of this machine.
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)
    names = stock.config.id2label
    notes = {
        "classes": [names[label] for label in range(len(names))],
        "preprocessing": {
            "height": size[0],
            "width": size[1],
            "channels": "RGB",
            "resample": f"{preprocessing.resample.name.lower()} with antialiasing",
            "rescale_factor": 1 / 255,
            "image_mean": preprocessing.mean,
            "image_std": preprocessing.deviation,
            "processor_size": dict(preprocessing.size),
        },
        "outputs": {
            "logits": "(1, queries, classes); their sigmoid is the score",
            "pred_boxes": "(1, queries, 4): centre x, centre y, width and height, as fractions of the image",
        },
    }
    program.model.metadata_props.update({name: json.dumps(note) for name, note in notes.items()})
    program.save(path, external_data=False)
