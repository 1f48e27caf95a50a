"""The papers' loops taken literally, on stock transformers modules in float32. Only the losses are ours."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.deformable_detr.modeling_deformable_detr import inverse_sigmoid

from hf_daod.core.structures import Batch, Images, Predictions, Targets
from hf_daod.inference.predictor import best_classes
from hf_daod.inference.tta import suppressed
from hf_daod.methods.mrt.discriminators import Discriminators
from hf_daod.methods.mrt.mae_decoder import MaeDecoder, draw_visible
from hf_daod.models.losses.detection import detection_loss
from hf_daod.models.parts.backbone import freeze_stem


@dataclass
class StockPass:
    predictions: Predictions
    output: Any
    last_map: Tensor
    encoder_inputs: dict[str, Any]


def stock_pass(stock: Any, images: Images) -> StockPass:
    """For a detector with shared heads and no box refinement, on images without padding."""
    seen: dict[str, Any] = {}
    with (
        stock.model.backbone.register_forward_hook(lambda _, __, maps: seen.update(last_map=maps[-1][0])),
        stock.model.encoder.register_forward_pre_hook(
            lambda _, __, inputs: seen.update(encoder_inputs=inputs), with_kwargs=True
        ),
    ):
        output = stock.model(images.pixels.contiguous())
    states = output.intermediate_hidden_states.transpose(0, 1)
    boxes = stock.bbox_embed[0](states) + F.pad(inverse_sigmoid(output.init_reference_points), (0, 2))
    return StockPass(Predictions(stock.class_embed[0](states), boxes.sigmoid()), output, **seen)


def dense_mae_loss(stock: Any, mae: MaeDecoder, seen: StockPass, visible: Tensor) -> Tensor:
    """The encoder runs on every token, with the masked ones' values zeroed."""
    inputs = seen.encoder_inputs | {"attention_mask": visible}
    memory = stock.model.encoder(**inputs).last_hidden_state
    cells = slice(*inputs["level_start_index"][2:4].tolist())
    positions, content = mae.queries.flatten(0, 1).expand(len(memory), -1, -1).chunk(2, -1)
    x = torch.where(visible[:, cells, None], content, mae.mask_embedding)
    references = mae.reference_points(positions).sigmoid()[:, :, None] * inputs["valid_ratios"][:, None]
    levels = [inputs[name] for name in ("spatial_shapes", "spatial_shapes_list", "level_start_index")]
    for layer in mae.layers:
        x = layer(x, positions, references, *levels, memory, visible)
    return F.mse_loss(mae.output(x), seen.last_map.detach().flatten(2).transpose(1, 2))


def pseudo_labels(predictions: Predictions, threshold: float, nms_iou: float | None = None) -> Targets:
    found = [each.above(threshold) for each in best_classes(predictions)]
    return Targets.of(found if nms_iou is None else [suppressed(each, nms_iou, by_class=False) for each in found])


class _Loop:
    def __init__(self, stock: Any, alpha: float, *extras: nn.Module) -> None:
        freeze_stem(stock.model.backbone.model)
        self.student, self.teacher, self.alpha = stock, copy.deepcopy(stock), alpha
        named = [pair for module in (stock, *extras) for pair in module.named_parameters() if pair[1].requires_grad]
        slow = ("model.backbone.", "sampling_offsets", "reference_points")
        groups = [
            {"params": [p for name, p in named if any(part in name for part in slow) == is_slow], "lr": rate}
            for is_slow, rate in ((False, 2e-4), (True, 2e-5))
        ]
        self.trained, self.optimizer = [p for _, p in named], torch.optim.AdamW(groups, weight_decay=1e-4)

    @torch.no_grad()
    def label(self, stock: Any, weak: Images, nms: float | None = None) -> Targets:
        return pseudo_labels(stock_pass(stock, weak).predictions, 0.3, nms).to(weak.pixels.device)

    def descend(self, loss: Tensor) -> float:
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.trained, 0.5)
        self.optimizer.step()
        return loss.item()

    @torch.no_grad()
    def update_teacher(self) -> None:
        for average, latest in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            average.copy_(self.alpha * average + (1 - self.alpha) * latest)


class PlainDru(_Loop):
    def __init__(self, stock: Any, alpha: float = 0.999, window: int = 5) -> None:
        super().__init__(stock, alpha)
        self.historical, self.window = copy.deepcopy(stock), window
        self.kept: list[tuple[Images, float]] = []

    @torch.no_grad()
    def uncertainty(self, weak: Images) -> float:
        return stock_pass(self.student, weak).predictions.logits.var(0).mean().item()

    def step(self, batch: Batch, verdict: bool | None = None) -> float:
        """`verdict` overrides the vote's outcome, after all of its work."""
        target = batch.target
        assert target is not None and target.masked is not None
        taught, recalled = self.label(self.teacher, target.weak), self.label(self.historical, target.weak)
        self.kept.append((target.weak, self.uncertainty(target.weak)))
        losses = []
        for view in (target.strong, target.masked):
            predictions = stock_pass(self.student, view).predictions
            losses.append(detection_loss(predictions, taught, taught.total).total)
            losses.append(detection_loss(predictions, recalled, recalled.total, class_only=True, soft=True).total)
        loss = self.descend(torch.stack(losses).sum())
        if len(self.kept) == self.window:
            old = self.historical.state_dict()
            restored = {name: old[name] for name in old if not name.startswith(("model.backbone.", "model.encoder."))}
            self.student.load_state_dict(restored, strict=False)
        else:
            fell = sum(self.uncertainty(weak) < before for weak, before in self.kept)
            if not (2 * fell >= len(self.kept) if verdict is None else verdict):
                return loss
            self.update_teacher()
        self.historical.load_state_dict(self.student.state_dict())
        self.kept = []
        return loss


def _domain_loss(layers: Any, x: Tensor, domain: int) -> Tensor:
    """(logits,) of cross-entropy, behind gradient reversal."""
    x = 2 * x.detach() - x
    for layer in layers:
        x = layer(x) if layer is layers[-1] else layer(x).relu()
    return -(x.movedim(1, -1) if x.dim() == 4 else x).log_softmax(-1)[..., domain].flatten()


class PlainMrt(_Loop):
    def __init__(self, stock: Any, heads: Discriminators, mae: MaeDecoder, alpha: float = 0.9996) -> None:
        super().__init__(stock, alpha, heads, mae)
        self.heads, self.mae = heads.to(memory_format=torch.contiguous_format), mae

    def domain_losses(self, seen: StockPass, domain: int) -> Tensor:
        shapes = seen.encoder_inputs["spatial_shapes_list"]
        levels = seen.output.encoder_last_hidden_state.transpose(1, 2).split([h * w for h, w in shapes], 2)
        encoder = [
            _domain_loss(layers, level.unflatten(2, shape), domain)
            for layers, level, shape in zip(self.heads.encoder, levels, shapes, strict=True)
        ]
        backbone = _domain_loss(self.heads.backbone, seen.last_map, domain)
        decoder = _domain_loss(self.heads.decoder, seen.output.last_hidden_state, domain)
        return 0.3 * backbone.mean() + torch.cat(encoder).mean() + decoder.mean()

    def step(self, batch: Batch, verdict: bool | None = None) -> float:
        assert batch.source is not None and batch.target is not None
        truth, taught = batch.source.targets, self.label(self.teacher, batch.target.weak, nms=0.7)
        source, target = stock_pass(self.student, batch.source.images), stock_pass(self.student, batch.target.strong)
        visible = draw_visible(batch.target.seeds, target.output.encoder_last_hidden_state.shape[1], 0.8)
        loss = self.descend(
            detection_loss(source.predictions, truth, truth.total).total
            + detection_loss(target.predictions, taught, taught.total, class_only=True).total
            + self.domain_losses(source, 0)
            + self.domain_losses(target, 1)
            + dense_mae_loss(self.student, self.mae, target, visible.to(truth.boxes.device))
        )
        self.update_teacher()
        return loss
