"""metrics.jsonl as curves."""

from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

_MOST_POINTS = 100


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray  # (n,) ascending, from the start of the first stage
    values: np.ndarray  # (n,)

    def between(self, first: int, last: int) -> "Curve":
        """The part after step `first`, up to and with `last`."""
        inside = (self.steps > first) & (self.steps <= last)
        return Curve(self.steps[inside], self.values[inside])

    def starting_at(self, step: int, value: float) -> "Curve":
        return Curve(np.insert(self.steps, 0, step), np.insert(self.values, 0, value))

    def held_until(self, last: int) -> "Curve":
        """Stairs, for a value that is logged only when it changes."""
        return Curve(np.append(self.steps.repeat(2)[1:], last), self.values.repeat(2))

    def averaged(self) -> "Curve":
        """Means over runs of neighbouring points, few enough to draw."""
        starts = np.arange(0, len(self.steps), max(1, -(-len(self.steps) // _MOST_POINTS)))
        counts = np.diff(starts, append=len(self.steps))
        return Curve(np.add.reduceat(self.steps, starts) / counts, np.add.reduceat(self.values, starts) / counts)

    def accumulated(self) -> "Curve":
        """The running total, at few enough points to draw. The last is exact."""
        kept = np.unique(np.linspace(0, len(self.steps) - 1, _MOST_POINTS).round().astype(int))
        return Curve(self.steps[kept], self.values.cumsum()[kept])


def read_curves(path: Path) -> dict[str, dict[str, Curve]]:
    """By group and name: `loss/total` is ["loss"]["total"]. A value without a group is in the group ""."""
    pairs: dict[str, array] = defaultdict(lambda: array("d"))
    with path.open("rb") as file:
        for values in map(msgspec.json.decode, file):
            del values["stage"]
            step = values.pop("step")
            for name, value in values.items():
                pairs[name].extend((step, value))
    groups: dict[str, dict[str, Curve]] = defaultdict(dict)
    for path_name, numbers in pairs.items():
        group, name = path_name.split("/", 1) if "/" in path_name else ("", path_name)
        groups[group][name] = Curve(*np.array(numbers).reshape(-1, 2).T)
    return groups
