"""report.html and before_after.png."""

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
from hf_daod.reporting.report.charts import colour
from hf_daod.reporting.report.curves import read_curves
from hf_daod.reporting.report.embedding import embed
from hf_daod.reporting.report.history import chart_history
from hf_daod.reporting.report.samples import find_objects, take_samples

_EMBEDDED_IMAGES = 24  # of each domain


def write_report(
    folder: RunFolder,
    summary: dict[str, Any],
    before: Detector | None,
    after: Detector,
    preprocessing: Preprocessing,
    datasets: Mapping[str, Dataset],
) -> None:
    """The detectors are in evaluation mode. `datasets` has some of "source", "target" and "val"."""
    detectors = {"Trained": after} if before is None else {"Before": before, "After": after}
    shown = next(role for role in ("target", "val", "source") if role in datasets)
    count = _EMBEDDED_IMAGES if "source" in datasets else pictures.SHOWN
    samples = {
        role: take_samples(dataset, preprocessing, count, after.device)
        for role, dataset in datasets.items()
        if role in ("source", shown)
    }
    findings = {
        title: {role: find_objects(detector, preprocessing, own) for role, own in samples.items()}
        for title, detector in detectors.items()
    }
    comparisons = pictures.compare(
        samples[shown], {title: own[shown] for title, own in findings.items()}, after.classes
    )
    if comparisons:
        with atomic(folder.picture) as draft:
            pictures.sheet(comparisons).save(draft, "PNG")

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
        comparisons=comparisons,
        sections=chart_history(read_curves(folder.metrics), summary),
        embeddings={title: embed(own) for title, own in findings.items()} if "source" in datasets else {},
        colour=colour,
        data_uri=pictures.data_uri,
    )
    with atomic(folder.report) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")  # a file's name need not be valid text
