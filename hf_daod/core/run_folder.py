"""The layout of a run's output folder."""

from pathlib import Path

START = "start"  # the detector that a run begins with, kept like the result of a stage before the first
LAST = "last"  # the last teacher, when another detector was chosen as the export


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.summary = path / "summary.json"
        self.report = path / "report.html"
        self.picture = path / "before_after.png"
        self.config = path / "config.yaml"
        self.record = path / "run.json"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.ledger = path / ".written"
        self.logs = path / "logs"
        self.stages = path / "stages"
        self.labels = self.stages / "labeller.sqlite"

    def survey(self, stage: str) -> Path:
        return self.stages / f"{stage}-survey.safetensors"

    def passes(self, stage: str) -> Path:
        """The survey's and the judge's work, until the stage is done."""
        return self.stages / f"{stage}-passes.sqlite"

    def pseudo_labels(self, stage: str) -> Path:
        return self.stages / f"{stage}-labels.sqlite"

    def stage(self, name: str) -> Path:
        """The stock folder that a stage leaves. The last stage's is `model`."""
        return self.stages / name

    def results(self) -> list[Path]:
        """What a new run would overwrite."""
        files = [self.summary, self.report, self.picture, self.config, self.metrics]
        return [self.model, *files, self.checkpoints, self.logs, self.stages]
