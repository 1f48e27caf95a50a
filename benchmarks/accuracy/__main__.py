"""Accuracy on real pairs of domains, and on generated safety cases: python -m benchmarks.accuracy --blood A --pairs B

docs/accuracy.md describes the folders. Without them only the safety cases run. Each cell is an ordinary run below
--output. The same command skips the finished ones, so new code needs a new --output.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.accuracy.data import prepare
from benchmarks.accuracy.plan import CASES, PHOTOGRAPHS, ROWS, SAFETY, Case, cells
from benchmarks.accuracy.runs import RESULT, run_cell
from benchmarks.accuracy.tables import show
from benchmarks.machine import describe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blood", type=Path)
    parser.add_argument("--pairs", type=Path)
    parser.add_argument("--photographs", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--cases", nargs="+", choices=[case.name for case in CASES])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, on one thread each; 0 only shows results")
    parser.add_argument("--share_surveys", action="store_true", help="faster, but the seconds are then of no whole run")
    options = parser.parse_args()

    def has_data(case: Case) -> bool:
        folders = {"blood": options.blood} | dict.fromkeys(PHOTOGRAPHS, options.photographs)
        return case.section == SAFETY or folders.get(case.name, options.pairs) is not None

    cases = [case for case in CASES if (case.name in options.cases if options.cases else has_data(case))]
    if not all(map(has_data, cases)):
        parser.error("the real data needs --blood, --pairs and --photographs")
    print(describe("cpu"), flush=True)
    output, wanted = options.output, list(cells(cases, options.rows, options.seeds))
    if options.jobs:
        data = {case.name: prepare(case, output, options.blood, options.pairs, options.photographs) for case in cases}
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            missing = [cell for cell in wanted if not (cell.folder(output) / RESULT).exists()]
            for future in [
                pool.submit(run_cell, cell, data[cell.case.name], output, options.share_surveys) for cell in missing
            ]:
                future.result()
    show(wanted, output)


if __name__ == "__main__":
    main()
