"""Run an exported graph in ONNX Runtime against the model that it came from."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hf_daod.core.errors import UserError

TOLERANCE = 1e-3  # absolute, and relative to the model's value


class _SameTies(TorchFunctionMode):
    """Makes `topk` choose as ONNX Runtime did, where the two choices differ only by rounding.

    Many detectors take their best few hundred cells as queries, and some of those nearly always tie. Another order
    would change the outputs of a graph that is right.
    """

    def __init__(self, choices: Sequence[Tensor]) -> None:
        super().__init__()
        self.choices = choices

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = kwargs or {}
        own = func(*args, **named)
        if func not in (torch.topk, Tensor.topk):
            return own
        scores, axis = args[0], args[2] if len(args) > 2 else named.get("dim", -1)
        for places in self.choices:
            if places.shape == own.indices.shape and places.max() < scores.shape[axis]:
                values = scores.gather(axis, places)
                if torch.allclose(values, own.values, TOLERANCE, TOLERANCE):
                    return type(own)((values, places))
        return own


def _session(path: Path) -> Any:
    """Of the file's graph, which also gives what each of its TopK nodes chose."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before the import, or it reports to its makers' server
    import onnxruntime

    model = onnx.load(path, format="protobuf")
    model.graph.output.extend(
        onnx.ValueInfoProto(name=node.output[1]) for node in model.graph.node if node.op_type == "TopK"
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


@torch.no_grad()
def largest_difference(path: Path, model: nn.Module, batches: Sequence[Mapping[str, Tensor]]) -> float:
    """In logits and boxes, which `model` gives for a batch of inputs. Past the tolerance it is an error."""
    try:
        session = _session(path)
        answers = [session.run(None, {name: own.numpy() for name, own in inputs.items()}) for inputs in batches]
    except Exception as error:  # ONNX Runtime's own have no other base
        raise UserError(f"ONNX Runtime can't run the exported graph, so no file was written: {error}") from error
    largest = 0.0
    for inputs, answer in zip(batches, answers, strict=True):
        logits, boxes, *choices = map(torch.from_numpy, answer)
        with _SameTies(choices):
            wanted = model(**inputs)
        for name, theirs, ours in zip(("logits", "boxes"), (logits, boxes), wanted, strict=True):
            difference = float((theirs - ours).abs().max()) if theirs.shape == ours.shape else torch.inf
            if theirs.shape != ours.shape or not torch.allclose(theirs, ours, TOLERANCE, TOLERANCE):
                raise UserError(
                    f"In ONNX Runtime, the exported graph's {name} differ from the model's by {difference:.2g} at a "
                    f"batch size of {len(ours)}, so no file was written. Upgrade onnxscript and onnxruntime."
                )
            largest = max(largest, difference)
    return largest
