"""The file that keeps a survey, so that every process and a resumed run have the same one."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_daod.core.errors import UserError
from hf_daod.core.files import atomic
from hf_daod.core.records import Detections
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.pseudo_labels.ensemble import Ensemble
from hf_daod.pseudo_labels.token_head import TokenHead
from hf_daod.selection.calibration_set import CalibrationSet
from hf_daod.selection.survey import Survey, SurveyOptions


def save_survey(survey: Survey, path: Path) -> None:
    ensemble = survey.ensemble
    boxes = {
        "known": ensemble.known.items(),
        "reference": enumerate(survey.reference),
        "plain": enumerate(survey.plain),
    }
    parts: dict[str, dict] = {
        name: {key: torch.from_numpy(found.rows()) for key, found in own} for name, own in boxes.items()
    }
    parts |= {"pixels": dict(enumerate(survey.calibration.pixels)), "statistics": survey.statistics}
    parts |= {f"head{index}": head.state_dict() for index, head in enumerate(ensemble.heads)}
    tensors = {f"{name}/{key}": t.contiguous() for name, own in parts.items() for key, t in own.items()}
    facts = {"chosen": survey.chosen, "thresholds": survey.thresholds.tolist(), "grid": ensemble.grid}
    facts |= {"has_external": survey.has_external, "labeller_knows": ensemble.labeller_knows}
    with atomic(path) as draft:
        save_file(tensors, draft, {"facts": json.dumps(facts)})


def load_survey(
    path: Path, options: SurveyOptions, source: Detector, preprocessing: Preprocessing, mirror: bool = True
) -> Survey:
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
    ensemble.labeller_knows = facts["labeller_knows"]
    calibration = CalibrationSet(in_order("pixels"), preprocessing)
    thresholds, has_external = np.array(facts["thresholds"], np.float32), facts["has_external"]
    return Survey(facts["chosen"], thresholds, ensemble, calibration, reference, plain, has_external)
