"""All that is found out about the target before teaching, and the file that keeps it for a resumed run."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_daod.core.errors import UserError, require
from hf_daod.core.files import atomic
from hf_daod.core.records import CONFIDENT, Detections
from hf_daod.inference.tta import Augmentation, allowed_views
from hf_daod.label_free.calibration_set import CalibrationSet
from hf_daod.label_free.constants import TEACHING_VIEWS
from hf_daod.label_free.ensemble import Ensemble
from hf_daod.label_free.token_head import TokenHead
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing

NO_SECOND_OPINION = "none"


@dataclass(frozen=True, kw_only=True)
class SurveyOptions:
    calibrate: bool = False
    """AdaBN: measure the backbone's batch-norm statistics on the target, if that clearly helps."""
    tta: bool = False
    """Let the source detector vote on pseudo-labels, under test-time augmentation."""
    second_opinion: str = NO_SECOND_OPINION
    """A frozen vision transformer, as a folder or a Hub id, on which a small head learns to vote too; or none."""
    threshold: float | None = CONFIDENT
    """The score above which a detection becomes a pseudo-label. With null, each class's is found on the target."""

    def __post_init__(self) -> None:
        require(self.threshold is None or 0 <= self.threshold < 1, "teacher.threshold", "from 0 to below 1")

    @property
    def needs_survey(self) -> bool:
        return self.calibrate or self.tta or self.second_opinion != NO_SECOND_OPINION or self.threshold is None

    @property
    def fixed_threshold(self) -> float:
        """For scores of another kind than those that thresholds were found for, such as another model's."""
        return CONFIDENT if self.threshold is None else self.threshold

    def views(self, mirror: bool) -> tuple[Augmentation, ...]:
        return allowed_views(TEACHING_VIEWS, mirror) if self.tta else (Augmentation(),)


@dataclass(frozen=True)
class Survey:
    chosen: dict[str, str]  # for the summary: "norms", and what became of the "second_opinion"
    thresholds: np.ndarray  # (classes,), for pseudo-labels
    ensemble: Ensemble  # its detector is the source detector, with the chosen norms
    calibration: CalibrationSet
    # On the calibration set: the judge's boxes, with any external labels, and that detector's plain ones.
    reference: list[Detections]
    plain: list[Detections]
    has_external: bool = False  # labels, from --pseudo_labels or --labeller

    @property
    def has_source_head(self) -> bool:
        """Whether the second opinion brings the source's labels to bear, in a head beside the one for the target."""
        return len(self.ensemble.heads) > 1

    @property
    def statistics(self) -> dict[str, Tensor]:
        """The buffers that AdaBN changed."""
        return {} if self.chosen["norms"] == "source" else dict(self.ensemble.detector.named_buffers())

    def save(self, path: Path) -> None:
        ensemble = self.ensemble
        boxes = {
            "known": ensemble.known.items(),
            "reference": enumerate(self.reference),
            "plain": enumerate(self.plain),
        }
        parts: dict[str, dict] = {
            name: {key: torch.from_numpy(found.rows()) for key, found in own} for name, own in boxes.items()
        }
        parts |= {"pixels": dict(enumerate(self.calibration.pixels)), "statistics": self.statistics}
        parts |= {f"head{index}": head.state_dict() for index, head in enumerate(ensemble.heads)}
        tensors = {f"{name}/{key}": t.contiguous() for name, own in parts.items() for key, t in own.items()}
        facts = {"chosen": self.chosen, "thresholds": self.thresholds.tolist(), "grid": ensemble.grid}
        facts |= {"has_external": self.has_external, "labeller_knows": ensemble.labeller_knows}
        with atomic(path) as draft:
            save_file(tensors, draft, {"facts": json.dumps(facts)})

    @classmethod
    def load(
        cls, path: Path, options: SurveyOptions, source: Detector, preprocessing: Preprocessing, mirror: bool = True
    ) -> "Survey":
        """`source` becomes the ensemble's."""
        parts: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        try:
            with safe_open(path, "pt") as file:
                facts = json.loads(file.metadata()["facts"])
            for name, tensor in load_file(path).items():
                part, key = name.split("/", 1)
                parts[part][key] = tensor.clone()
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Delete it, and the same command makes it again.") from error

        def in_order(part: str) -> list[Tensor]:
            return [parts[part][str(index)] for index in range(len(parts[part]))]

        heads = []
        for weights in (parts[name] for name in sorted(parts) if name.startswith("head")):
            heads.append(TokenHead(weights["reduce.weight"].shape[1], len(source.classes)).to(source.device).eval())
            heads[-1].load_state_dict(weights)
        source.load_state_dict(parts["statistics"], strict=False)
        known = {key: Detections.from_rows(rows.numpy()) for key, rows in parts["known"].items()}
        reference = [Detections.from_rows(rows.numpy()) for rows in in_order("reference")]
        plain = [Detections.from_rows(rows.numpy()) for rows in in_order("plain")]
        views = options.views(mirror)
        ensemble = Ensemble(source, preprocessing, views, options.second_opinion, heads, tuple(facts["grid"]), known)
        ensemble.labeller_knows = facts.get("labeller_knows", ())
        calibration = CalibrationSet(in_order("pixels"), preprocessing)
        thresholds, has_external = np.array(facts["thresholds"], np.float32), facts.get("has_external", False)
        return cls(facts["chosen"], thresholds, ensemble, calibration, reference, plain, has_external)
