"""AP50 of every method under several changes of domain: python -m benchmarks.accuracy --blood FOLDER

FOLDER holds the blood pair: `pbc/`, `bccd/` and `pbc_detector/`. Without it only the generated scenes run. Each cell
is an ordinary run below --output. The same command skips the finished ones, so new code needs a new --output.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.accuracy.plan import CASES, PAIR, ROWS, cells
from benchmarks.accuracy.runs import PLAIN_SECONDS, RESULT, prepare, run_cell, time_plain_dru
from benchmarks.accuracy.tables import show
from benchmarks.machine import describe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blood", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--cases", nargs="+", choices=[case.name for case in CASES])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, on one thread each")
    parser.add_argument("--more_seeds", type=int, default=0, help="to add to every cell")
    options = parser.parse_args()
    output = options.output
    names = options.cases or [case.name for case in CASES if options.blood or case.family != "blood"]
    cases = [case for case in CASES if case.name in names]
    if options.blood is None and any(case.family == "blood" for case in cases):
        parser.error("the blood cases need --blood")
    print(describe("cpu"), flush=True)
    wanted, futures = [], []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for case in cases:
            data = prepare(case, output, options.blood)
            for cell in cells(case, options.rows, options.more_seeds):
                wanted.append(cell)
                if not (cell.folder(output) / RESULT).exists():
                    futures.append(pool.submit(run_cell, cell, data, output))
            if case == PAIR and "our DRU" in options.rows and not (output / PLAIN_SECONDS).exists():
                futures.append(pool.submit(time_plain_dru, data, output))
        for future in futures:
            future.result()
    show(wanted, output)


if __name__ == "__main__":
    main()
