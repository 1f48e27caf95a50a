"""A very small dense detector on frozen patch tokens: a heat map of centres, and a box at each cell."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from hf_daod.core.boxes import generalised_iou, to_centres, to_corners
from hf_daod.core.progress import tracked
from hf_daod.core.records import Detections
from hf_daod.core.structures import Size
from hf_daod.evaluation.scoring import score
from hf_daod.inference.predictor import MOST_DETECTIONS
from hf_daod.inference.tta import FAINT, SAME_OBJECT, suppressed
from hf_daod.models.fast.cpu_operators import working_type
from hf_daod.models.fast.products import dense
from hf_daod.pseudo_labels import constants
from hf_daod.pseudo_labels.thresholds import as_truth

_CELLS = 2  # along each side of a patch
_IMAGES_TO_TEST_ON = 200


def _cell_centres(grid: Size) -> Tensor:
    """(cells, 2): relative x and y."""
    rows, columns = ((torch.arange(side) + 0.5) / side for side in grid)
    return torch.cartesian_prod(rows, columns).flip(1)


def _peaks(found: Detections, grid: Size) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each cell: the highest of the boxes' Gaussians, that box's label, the box, and the cell's share in it."""
    centres = _cell_centres(grid)
    if not len(found):
        nothing = torch.zeros(len(centres))
        return nothing, nothing.long(), torch.ones(len(centres), 4), nothing
    boxes = to_centres(torch.from_numpy(found.boxes))
    spreads = torch.maximum(boxes[:, 2:] * constants.HEAT_SPREAD, 0.6 / torch.tensor(grid[::-1]))
    distances = ((centres[:, None] - boxes[:, :2]) / spreads).square().sum(-1)
    bells = (0.5 * (distances.amin(0) - distances)).exp()  # (cells, boxes), with a peak of 1 each
    cores = bells * (bells > 0.3)
    heat, owner = bells.max(1)
    shares = (cores / cores.sum(0)).gather(1, owner[:, None])[:, 0]
    return heat, torch.from_numpy(found.labels)[owner], boxes[owner], shares


def classes_shown(images: Sequence[Detections], thresholds: np.ndarray) -> list[int]:
    """The commonest classes, with enough confident boxes to learn from."""
    counts = np.bincount(Detections.joined(images).above(thresholds).labels, minlength=1)
    commonest = np.argsort(-counts, kind="stable")[: constants.MOST_HEAD_CLASSES]
    least = min(constants.BOXES_TO_LEARN_A_CLASS, max(1, counts.max()))
    return sorted(commonest[counts[commonest] >= least].tolist()) or [0]


class TokenHead(nn.Module):
    def __init__(self, token_width: int, classes: int, labels: Sequence[int], layer: int = 0) -> None:
        """Of the detector's `classes`, it has a heat map for each of these `labels`."""
        super().__init__()
        self.labels, self.layer = nn.Buffer(torch.tensor(labels)), nn.Buffer(torch.tensor(layer))  # of tokens
        self.reduce = nn.Conv2d(token_width, constants.HEAD_WIDTH, 1)
        self.output = nn.Conv2d(constants.HEAD_WIDTH, (len(labels) + 4) * _CELLS**2, 3, padding=1)
        self.votes = nn.Buffer(torch.zeros(classes))  # 1 for each class that it has learnt
        assert self.output.bias is not None
        with torch.no_grad():
            self.output.weight.mul_(0.1)
            self.output.bias.zero_()[: len(labels) * _CELLS**2] = -4

    @classmethod
    def of(cls, weights: Mapping[str, Tensor], device: torch.device) -> "TokenHead":
        head = cls(weights["reduce.weight"].shape[1], len(weights["votes"]), weights["labels"].tolist())
        head.load_state_dict(weights)
        return head.to(device).eval()

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """From (images, rows, columns, width) to logits (images, cells, labels) and boxes by centre and size."""
        tokens = tokens.to(self.votes.device, working_type(self.votes))
        if self.training:  # whole channels drop out
            tokens = tokens * F.dropout(torch.ones_like(tokens[:, :1, :1]), constants.HEAD_DROPOUT)
        maps = dense(self.output, F.gelu(dense(self.reduce, tokens.permute(0, 3, 1, 2))))
        maps = F.pixel_shuffle(maps.float(), _CELLS)
        grid = maps.shape[2], maps.shape[3]
        logits, offsets, sides = maps.flatten(2).transpose(1, 2).split([len(self.labels), 2, 2], -1)
        patch = _CELLS / maps.new_tensor(grid[::-1])  # boxes are learnt in patches, which any grid shares
        centres = _cell_centres(grid).to(maps) + offsets * patch
        return logits, torch.cat([centres, 2 * sides.clamp(max=5).exp() * patch], -1)

    @torch.no_grad()
    def detect(self, tokens: Tensor) -> Detections:
        """On one image's tokens. Boxes are relative."""
        logits, boxes = (values[0] for values in self(tokens[None]))
        heat = logits.sigmoid().t().unflatten(1, (tokens.shape[0] * _CELLS, -1))
        peaks = (heat * (F.max_pool2d(heat, 3, 1, 1) == heat)).flatten()
        scores, places = peaks.topk(min(MOST_DETECTIONS, len(peaks)))
        corners = to_corners(boxes[places % len(boxes)]).clamp(0, 1)
        found = Detections.from_rows(torch.column_stack([corners, self.labels[places // len(boxes)], scores]).cpu())
        return suppressed(found.above(FAINT), SAME_OBJECT)

    @torch.enable_grad()
    def fit(
        self, tokens: Sequence[Tensor], labels: Sequence[Detections], thresholds: np.ndarray, bf16: bool = False
    ) -> "TokenHead":
        """Learn the boxes above their class's threshold. Doubtful ones count neither as objects nor as background."""
        grid, device = (tokens[0].shape[0] * _CELLS, tokens[0].shape[1] * _CELLS), self.votes.device
        rows, own = [], self.labels.cpu().numpy()
        for found in (each.only(np.isin(each.labels, own)) for each in labels):
            doubtful = found.only(found.scores <= thresholds[found.labels]).above(constants.DOUBTFUL_SHARE * thresholds)
            rows.append((*_peaks(found.above(thresholds), grid), *_peaks(doubtful, grid)[:2]))
        columns = [torch.stack(column).to(device) for column in zip(*rows, strict=True)]
        for place in (1, 5):  # from the detector's labels to the heat maps'
            columns[place] = torch.searchsorted(self.labels, columns[place])
        objects = max(1.0, columns[3].sum().item() * constants.HEAD_BATCH / len(rows))  # in a batch
        mass = torch.zeros(len(own), device=device).index_add_(0, columns[1].flatten(), columns[0].flatten())
        # A rare class weighs more, by the root of its rarity.
        rarity = torch.where(mass >= 1, (mass[mass >= 1].mean() / mass).sqrt(), 1)

        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=constants.HEAD_WEIGHT_DECAY, fused=True)
        rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, constants.HEAD_RATE, constants.HEAD_STEPS, pct_start=0.1)
        self.train()
        batches = torch.randint(len(rows), (constants.HEAD_STEPS, constants.HEAD_BATCH)).tolist()
        for batch in tracked(batches, "Fitting a head of the second opinion", len(batches)):
            heat, heat_labels, wanted_boxes, shares, doubt, doubt_labels = (column[batch] for column in columns)
            stacked = torch.stack([tokens[index] for index in batch])
            with torch.autocast(device.type, torch.bfloat16, bf16, cache_enabled=False):
                logits, boxes = self(stacked)
            wanted = torch.zeros_like(logits).scatter_(2, heat_labels[..., None], heat[..., None])
            doubt = torch.zeros_like(logits).scatter_(2, doubt_labels[..., None], doubt[..., None])
            weights = torch.where(wanted > 0.1, 1, 1 - (3 * doubt).clamp(max=1)) * rarity
            entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
            focal = (weights * (logits.sigmoid() - wanted).square() * entropy).sum()
            near = shares > 0
            giou = (shares[near] * (1 - generalised_iou(boxes[near], wanted_boxes[near]))).sum()
            optimizer.zero_grad()
            ((focal + 2 * giou) / objects).backward()
            optimizer.step()
            increment_version(list(self.parameters()))  # the fused kernel doesn't, and `models.prepared` reads it
            rates.step()
        for label, agreement in self.eval().agreement_by_class(tokens, labels, thresholds).items():
            self.votes[label] = agreement >= constants.HEAD_COMPETENCE and label in own
        return self

    def agreement_by_class(
        self, tokens: Sequence[Tensor], labels: Sequence[Detections], thresholds: np.ndarray
    ) -> dict[int, float]:
        """AP50 against the first images' confident boxes, for the classes that have any."""
        truths = [as_truth(found, thresholds) for found in labels[:_IMAGES_TO_TEST_ON]]
        if all(truth.difficult.all() for truth in truths):
            return {}
        scores = score(truths, list(map(self.detect, tokens[: len(truths)])), list(map(str, range(len(self.votes)))))
        return {int(name): value for name, value in scores.per_class_AP50.items()}
