"""The accuracy benchmark's results, as Markdown."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import mean

from benchmarks.accuracy.plan import ABLATIONS, ABUSES, METHODS, PAIR, ROWS, Cell
from benchmarks.accuracy.runs import PLAIN_SECONDS, RESULT, Result

Results = dict[str, dict[str, list[Result]]]  # by case, then row, then seed


def _table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
    if lines:
        print()
        for line in (header, ["---"] * len(header), *lines):
            print(f"| {' | '.join(line)} |")


def _by_seed(runs: Iterable[Result], value: Callable[[Result], float] = lambda run: run.after) -> str:
    return ", ".join(f"{value(run):.1f}" for run in runs)


def _first(by_row: dict[str, list[Result]]) -> Result:
    return next(iter(by_row.values()))[0]


def _scores(results: Results, rows: Iterable[str], beside: Sequence[str] = ()) -> None:
    """The cases that have any of the rows."""
    rows = [row for row in rows if any(row in own for own in results.values())]
    lines = [
        [case, f"{_first(own).before:.1f}", *(_by_seed(own.get(row, [])) for row in (*beside, *rows))]
        for case, own in results.items()
        if own.keys() & rows
    ]
    _table(["case", "source", *beside, *rows], lines)


def _mean_gains(results: Results) -> None:
    rows = [row for row in METHODS if results and all(row in own for own in results.values())]
    gains = [mean(mean(run.after - run.before for run in own[row]) for own in results.values()) for row in rows]
    if gains:
        _table(["", *rows], [[f"mean gain over {len(results)} cases", *(f"{gain:+.1f}" for gain in gains)]])


def _pair(own: dict[str, list[Result]], output: Path) -> None:
    rows = [row for row in METHODS if row in own]

    def line(split: str) -> list[str]:
        scores = (_by_seed(own[row], lambda run: run.by_split[split][1]) for row in rows)
        return [split, f"{_first(own).by_split[split][0]:.1f}", *scores]

    _table([PAIR.name, "source", *rows], [line(split) for split in _first(own).by_split])
    if "our DRU" in own:
        ours, plain = mean(run.seconds for run in own["our DRU"]), json.loads((output / PLAIN_SECONDS).read_bytes())
        print(f"\nA whole run of our DRU takes {ours:.0f} CPU seconds, and the plain baseline's steps {plain:.0f}.")


def _choices(results: Results) -> None:
    def line(name: str, rows: Iterable[str]) -> list[str] | None:
        runs = [run for own in results.values() for row in rows if ROWS[row].selects for run in own.get(row, [])]
        if not runs:
            return None
        gaps = [max(run.before, *run.teachers) - run.after for run in runs]
        least = [min(run.after - run.before for run in runs), min(run.teachers[-1] - run.before for run in runs)]
        return [name, str(len(runs)), *(f"{gain:+.1f}" for gain in least), f"{mean(gaps):.1f}", f"{max(gaps):.1f}"]

    groups = {"defaults": METHODS, "ablations": ABLATIONS, "abuses": ABUSES, "all": ROWS}
    header = ["label-free choice", "runs", "least gain", "of the last teacher", "mean gap to the best", "largest gap"]
    _table(header, [found for name, rows in groups.items() if (found := line(name, rows))])


def show(cells: Sequence[Cell], output: Path) -> None:
    results: Results = defaultdict(dict)
    for cell in cells:
        result = Result(**json.loads((cell.folder(output) / RESULT).read_bytes()))
        results[cell.case.name].setdefault(cell.row, []).append(result)
    tuned = {cell.case.name for cell in cells if cell.case.tuned}
    apart = {case: own for case, own in results.items() if case not in tuned}
    print("\nTuned on:")
    _scores({case: own for case, own in results.items() if case in tuned}, METHODS)
    if PAIR.name in results:
        _pair(results[PAIR.name], output)
    print("\nNot tuned on:")
    _scores(apart, METHODS)
    _mean_gains(apart)
    for rows in (ABLATIONS, ABUSES):
        _scores(results, rows, beside=["our DRU"])
    _choices(results)
    seconds = sum(run.seconds for own in results.values() for runs in own.values() for run in runs)
    print(f"\nThe cells took {seconds / 60:.0f} CPU minutes.")
