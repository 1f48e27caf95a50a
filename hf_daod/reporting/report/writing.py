"""report.html and before_after.png."""

import base64
from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_daod.core.files import atomic
from hf_daod.core.records import Dataset
from hf_daod.core.run_folder import RunFolder
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.reporting import facts
from hf_daod.reporting.report import pictures
from hf_daod.reporting.report.curves import read_curves
from hf_daod.reporting.report.embedding import chart_features
from hf_daod.reporting.report.history import chart_history
from hf_daod.reporting.report.samples import find_objects, take_samples

_EMBEDDED_IMAGES = 24  # of each domain
_DOMAINS = {"source": "source", "target": "target", "val": "validation"}  # by flag


def _data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def write_report(
    folder: RunFolder,
    summary: dict[str, Any],
    before: Detector | None,
    after: Detector,
    preprocessing: Preprocessing,
    datasets: Mapping[str, Dataset],
    into: RunFolder | None = None,
) -> None:
    """The detectors are in evaluation mode. `datasets` has some of "source", "target" and "val".

    The files go `into` another folder than the run's, if one is given.
    """
    into = into or folder
    detectors = {"Trained": after} if before is None else {"Before": before, "After": after}
    shown = next(_DOMAINS[role] for role in ("target", "val", "source") if role in datasets)
    count = _EMBEDDED_IMAGES if "source" in datasets else pictures.SHOWN
    samples = {
        _DOMAINS[role]: take_samples(dataset, preprocessing, count, after.device)
        for role, dataset in datasets.items()
        if _DOMAINS.get(role) in ("source", shown)
    }
    findings = {
        title: {domain: find_objects(detector, preprocessing, own) for domain, own in samples.items()}
        for title, detector in detectors.items()
    }
    shown_findings = {title: own[shown] for title, own in findings.items()}
    comparisons = pictures.compare(samples[shown], shown_findings, after.classes)
    if comparisons:
        with atomic(into.picture) as draft:
            pictures.sheet(comparisons).save(draft, "PNG")

    embedded = findings if "source" in datasets else {}
    templates = Environment(
        loader=PackageLoader("hf_daod.reporting.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    page = templates.get_template("report.html.jinja").render(
        summary=summary,
        facts=facts,
        shown=shown,
        has_source="source" in datasets,
        comparisons=comparisons,
        sections=chart_history(read_curves(folder.metrics), summary),
        embeddings=[chart for title, own in embedded.items() for chart in chart_features(title, own, after.classes)],
        thresholds={title: detector.threshold for title, detector in detectors.items()},
        as_jpeg=pictures.as_jpeg,
        data_uri=_data_uri,
    )
    with atomic(into.report) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")  # a file's name need not be valid text
