"""The accuracy benchmark's results, as Markdown."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

from benchmarks.accuracy.plan import Cell
from benchmarks.accuracy.runs import RESULT, Result

_METRICS = ("AP50", "AP", "precision", "F1")
_HEADER = ("case", "run", *_METRICS, "gain in AP50", "last teacher's AP50", "CPU seconds")


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")


def _show_section(results: dict[str, dict[str, list[Result]]]) -> None:
    """`results` are by case, then row, then seed."""
    _print_row(*_HEADER)
    _print_row(*["---"] * len(_HEADER))
    gains = defaultdict(list)
    for case, by_row in results.items():
        source = next(iter(by_row.values()))[0].source
        _print_row(case, "source detector", *(f"{source[metric]:.1f}" for metric in _METRICS), "", "", "")
        for row, runs in by_row.items():
            gains[row].append(mean(run.export["AP50"] - source["AP50"] for run in runs))
            scores = (", ".join(f"{run.export[metric]:.1f}" for run in runs) for metric in _METRICS)
            last = ", ".join(f"{run.last_teacher['AP50']:.1f}" for run in runs if run.last_teacher != run.export)
            _print_row("", row, *scores, f"{gains[row][-1]:+.1f}", last, f"{mean(run.seconds for run in runs):.0f}")
    if means := [f"{row} {mean(own):+.1f}" for row, own in gains.items() if len(own) == len(results)]:
        print(f"\nMean gain: {', '.join(means)}.")


def show(cells: Sequence[Cell], output: Path) -> None:
    """Of the cells that are finished."""
    sections: dict[str, dict[str, dict[str, list[Result]]]] = defaultdict(lambda: defaultdict(dict))
    for cell in cells:
        if (path := cell.folder(output) / RESULT).exists():
            result = Result(**json.loads(path.read_bytes()))
            sections[cell.case.section][cell.case.name].setdefault(cell.row, []).append(result)
    for title, results in sections.items():
        print(f"\n## {title}\n")
        _show_section(results)
