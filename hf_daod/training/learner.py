"""One optimiser step of any method: precision, accumulation, DDP, clipping, and skipping what is not finite."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from hf_daod import distributed
from hf_daod.core.errors import UserError
from hf_daod.core.structures import Batch
from hf_daod.method import Method, Step
from hf_daod.models.fast.cuda_graphs import CudaGraphs
from hf_daod.models.prepared import weights_changed
from hf_daod.training.optimization import Optimizer, OptimizerConfig


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
            raise
        raise UserError(
            "Out of memory. --accumulation 2 (or more) and --activation_checkpointing true need less and give the same "
            "training. So does a new run with a smaller --batch_size or --image_size."
        ) from error


class _Replica(nn.Module):
    """What DDP wraps. Unless some parameter is unused, every process warns that looking for them is a waste."""

    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method, self.unused = method, nn.Parameter(torch.zeros(1))

    def forward(self, lesson: Any, step: Step) -> dict[str, Tensor]:
        return self.method(lesson, step)


def _may_be_replayed(method: Method) -> bool:
    """A user's method may hook or swap its detectors' modules, which a replay would not notice."""
    execution, is_ours = method.student.execution, type(method).__module__.startswith("hf_daod.")
    return is_ours and execution.cuda_graphs and not (execution.compile or execution.activation_checkpointing)


class Learner:
    def __init__(self, accelerator: Any, method: Method, config: OptimizerConfig, bf16: bool = False) -> None:
        self.method, self.bf16, self._accelerator = method.to(accelerator.device), bf16, accelerator
        self.optimizer = Optimizer(method, config)
        self.graphs = CudaGraphs() if accelerator.device.type == "cuda" and _may_be_replayed(method) else None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate has no other name yet
            self._replicated = accelerator.prepare_model(_Replica(method))

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._accelerator.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    @contextmanager
    def inference(self) -> Iterator[None]:
        """The setting of all that a method does outside `forward`."""
        self.method.student.train(False)
        if not self.method.avoids_data_writes:
            weights_changed()
        with torch.no_grad(), self._autocast():
            yield

    def _backward(self, lessons: list[Any], step: Step) -> list[str]:
        """Accumulate the whole batch's gradient, and count the losses. Gives their names."""
        names: dict[str, None] = {}
        self.method.student.train()
        while lessons:
            lesson = lessons.pop(0)
            with self._accelerator.no_sync(self._replicated) if lessons else nullcontext():
                with self._autocast():
                    losses: dict[str, Tensor] = self._replicated(lesson, step)
                # The losses are shares of a sum, and DDP takes the mean over processes.
                (torch.stack(list(losses.values())).sum() * distributed.world_size()).backward()
            for name, loss in losses.items():
                step.count(f"loss/{name}", loss)
                names[f"loss/{name}"] = None
        return list(names)

    def learn(self, batches: list[Batch], step: Step, rate: float) -> bool:
        """Take one step and fill `step.logs`. False, on every process, if it was skipped and changed nothing."""
        with self.graphs.in_use() if self.graphs else nullcontext():
            return self._learn(batches, step, rate)

    def _learn(self, batches: list[Batch], step: Step, rate: float) -> bool:
        with self.inference():
            lessons = [lesson for batch in batches for lesson in self.method.lessons(batch, step)]
        step.reduce()
        # Live batch norm takes a batch into its statistics before the loss is known.
        student = self.method.student
        statistics = {buffer: buffer.clone() for buffer in student.buffers()} if student.from_scratch else {}
        names = self._backward(lessons, step)
        # It is the same on all processes, and travels with the losses to save a wait for the device.
        step.count("gradient_norm", self.optimizer.clip() / distributed.world_size())
        step.reduce()
        step.logs |= {name: step[name] for name in names}
        loss, norm = sum(step[name] for name in names), step["gradient_norm"]
        step.logs |= {"loss/total": loss, "gradient_norm": norm, "learning_rate": rate}
        if not (math.isfinite(loss) and math.isfinite(norm)):
            for buffer, before in statistics.items():
                buffer.copy_(before)
            self.optimizer.clear()
            return False
        self.optimizer.step(rate)
        self.optimizer.clear()
        with self.inference():
            self.method.after_step(step)
        return True

    def _weights(self) -> dict[str, Tensor]:
        """Unlike `state_dict`, this has a shared head once."""
        return dict(self.method.named_parameters()) | dict(self.method.named_buffers())

    def tensors(self) -> dict[str, Tensor]:
        parts = {"method/": self._weights(), "optimizer/": self.optimizer.tensors()}
        return {prefix + name: tensor for prefix, tensors in parts.items() for name, tensor in tensors.items()}

    @torch.no_grad()
    def load(self, weights: dict[str, Tensor], moments: dict[str, Tensor]) -> None:
        for name, tensor in self._weights().items():
            tensor.copy_(weights[name])
        self.optimizer.load(moments)
