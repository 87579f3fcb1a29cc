"""Prints ivfkit beside its peers, as Markdown tables of ratios."""

import argparse
import importlib
import os
from pathlib import Path

from bench import options

SUITES = (
    *("startup", "search", "exact", "recall", "filters", "building", "changes", "files", "adapting", "reading"),
    *("duplicates", "kmeans", "everyday", "graph", "workers"),
)
SLOW_SUITES = ("quantised", "disk", "large", "balanced", "threads", "scaling", "sweep", "gpu")


def _capability(name: str) -> int:
    number = name.removeprefix("sm_")
    if not number.isdigit() or int(number) < 75:
        raise argparse.ArgumentTypeError(f"{name!r} is not sm_75 or a later one, such as sm_90")
    return int(number)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", default=["search"], help=f"any of: {', '.join(SUITES + SLOW_SUITES)}; or all; or kernels"
    )
    parser.add_argument("--data", nargs="+", help="photosift, glove100, fashion, geo3, generated, or an HDF5 file")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--match", default="", help='for sweep, recall, reading and gpu: only cases that match, such as "^add, batch"'
    )
    parser.add_argument("--bits", type=int, default=8, help="for search, exact and recall")
    parser.add_argument("--plots", type=Path, help="for quantised: a folder for plots of throughput against recall")
    parser.add_argument("--dim", type=int, default=128, help="for kernels: the width to compile for")
    parser.add_argument("--arch", type=_capability, default="sm_90", help="for kernels: the GPU to compile for")
    parser.add_argument("--out", type=Path, default=Path("build/cubins"), help="for kernels: a folder for the cubins")
    arguments = parser.parse_args()
    if arguments.suites == ["kernels"]:
        from bench import budgets

        if arguments.dim < 1:
            parser.error("--dim must be at least 1")
        return budgets.run(arguments.dim, arguments.arch, arguments.out, arguments.data)
    suites = SUITES if arguments.suites == ["all"] else arguments.suites
    if unknown := set(suites) - {*SUITES, *SLOW_SUITES}:
        parser.error(f"unknown suite: {', '.join(unknown)}")
    options.match, options.plots, options.bits = arguments.match, arguments.plots, arguments.bits
    # Before any library that reads them is imported.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"):
        os.environ[name] = str(arguments.threads)
    os.environ["IVFKIT_DEVICE"] = "cpu"

    from bench import datasets, measure

    print(f"{measure.machine()}, {arguments.threads} thread(s)")
    for name in suites:
        suite = importlib.import_module(f"bench.suites.{name}")
        measure.heading(name)
        for data in (arguments.data or suite.DATA) if suite.DATA else [None]:
            suite.run(data and datasets.load(data))


if __name__ == "__main__":
    main()
