"""The layout of a run's output folder."""

from dataclasses import dataclass
from pathlib import Path

START = "start"  # the detector that a run begins with, kept like the result of a stage before the first
LAST = "last"  # the last teacher, when another detector was chosen as the export


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def picture(self) -> Path:
        return self.path / "before_after.png"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def ledger(self) -> Path:
        return self.path / ".written"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def stages(self) -> Path:
        return self.path / "stages"

    def survey(self, stage: str) -> Path:
        return self.stages / f"{stage}-survey.safetensors"

    def stage(self, name: str) -> Path:
        """The stock folder that a stage leaves. The last stage's is `model`."""
        return self.stages / name

    def results(self) -> list[Path]:
        """What a new run would overwrite."""
        files = [self.summary, self.report, self.picture, self.config, self.metrics]
        return [self.model, *files, self.checkpoints, self.logs, self.stages]
