"""The file that keeps a survey, so that every process and a resumed run have the same one."""

import json
from collections import defaultdict
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_daod.core.errors import UserError
from hf_daod.core.files import atomic
from hf_daod.core.records import Detections
from hf_daod.inference.passes import Passes
from hf_daod.inference.tta import Augmentation
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.pseudo_labels.ensemble import Ensemble
from hf_daod.pseudo_labels.looks import Looks
from hf_daod.pseudo_labels.token_head import TokenHead
from hf_daod.selection.calibration_set import CalibrationSet
from hf_daod.selection.survey import Survey, SurveyOptions


def save_survey(survey: Survey, path: Path) -> None:
    ensemble = survey.ensemble
    boxes = {
        "known": ensemble.known.items(),
        "reference": enumerate(survey.reference),
        "plain": enumerate(survey.plain),
        "source_labels": enumerate(survey.source_labels),
    }
    parts: dict[str, dict] = {
        name: {key: torch.from_numpy(found.rows()) for key, found in own} for name, own in boxes.items()
    }
    parts |= {"pixels": dict(enumerate(survey.calibration.pixels)), "statistics": survey.statistics}
    parts["source_pixels"] = dict(enumerate(survey.source.pixels))
    parts |= {f"look{index}": dict(own.named_buffers()) for index, own in enumerate(ensemble.by_look)}
    parts |= {f"head{index}": head.state_dict() for index, head in enumerate(ensemble.heads)}
    tensors = {
        f"{name}/{key}": t.clone(memory_format=torch.contiguous_format)
        for name, own in parts.items()
        for key, t in own.items()
    }
    facts = {"chosen": survey.chosen, "thresholds": survey.thresholds.tolist(), "grid": ensemble.grid}
    facts |= {"has_external": survey.has_external, "labeller_knows": ensemble.labeller_knows}
    facts |= {"looks": ensemble.looks.centres, "parts": survey.parts}
    facts |= {"views": list(map(astuple, ensemble.views)), "threshold": ensemble.threshold, "trust": ensemble.trust}
    facts |= {"teacher_limit": ensemble.teacher_limit, "training_images": survey.training_images, "step": survey.step}
    with atomic(path) as draft:
        save_file(tensors, draft, {"facts": json.dumps(facts)})


def read_facts(path: Path) -> dict[str, Any]:
    """All of a survey that is no tensor."""
    try:
        with safe_open(path, "pt") as file:
            return json.loads(file.metadata()["facts"])
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Delete it, and the same command makes it again.") from error


def load_survey(
    path: Path, options: SurveyOptions, source: Detector, preprocessing: Preprocessing, passes: Passes = Passes()
) -> Survey:
    """`source` becomes the ensemble's."""
    parts: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    facts = read_facts(path)
    for name, tensor in load_file(path).items():
        part, key = name.split("/", 1)
        parts[part][key] = tensor.clone()

    def in_order(part: str) -> list[Tensor]:
        return [parts[part][str(index)] for index in range(len(parts[part]))]

    def boxes(part: str) -> list[Detections]:
        return [Detections.from_rows(rows.numpy()) for rows in in_order(part)]

    heads = [TokenHead.of(parts[name], source.device) for name in sorted(parts) if name.startswith("head")]
    by_look = [source.frozen_copy() for name in parts if name.startswith("look")]
    for index, detector in enumerate(by_look):
        detector.load_state_dict(parts[f"look{index}"], strict=False)
    source.load_state_dict(parts["statistics"], strict=False)
    known = {key: Detections.from_rows(rows.numpy()) for key, rows in parts["known"].items()}
    views, grid = [Augmentation(*view) for view in facts["views"]], tuple(facts["grid"])
    plain = {name: facts[name] for name in ("labeller_knows", "threshold", "teacher_limit", "trust")}
    ensemble = Ensemble(source, preprocessing, views, options.second_opinion, heads, grid, known, **plain)
    ensemble.looks, ensemble.by_look = Looks(facts["looks"]), by_look
    ensemble.passes = Passes(passes.bf16)
    return Survey(
        facts["chosen"],
        np.array(facts["thresholds"], np.float32),
        ensemble,
        CalibrationSet(in_order("pixels"), preprocessing, passes.titled("Judging")),
        boxes("reference"),
        boxes("plain"),
        facts["has_external"],
        facts["parts"],
        CalibrationSet(in_order("source_pixels"), preprocessing, passes.titled("Judging")),
        boxes("source_labels"),
        facts["training_images"],
        facts["step"],
    )
