"""python -m benchmarks [SUITE...]"""

import argparse
import compileall
import importlib
import tempfile
from pathlib import Path

from tabulate import tabulate

import tensorctl
import tensorctl_engine

SUITES = (
    *("startup", "large", "models", "quantized", "ports", "recording", "containers"),
    *("reductions", "movement", "cliffs", "library", "frameworks", "card"),
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--folder", help="where to put up to 14 GB of temporary files")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    # An installed wheel has its bytecode; a checkout may not.
    for package in (tensorctl, tensorctl_engine):
        compileall.compile_dir(package.__path__[0], quiet=1)
    for suite in arguments.suites or SUITES:
        module = importlib.import_module(f"benchmarks.{suite}")
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            rows = list(module.run(Path(folder)))
        print(f"\n{suite}\n\n{tabulate(rows, 'keys', 'pipe', disable_numparse=True)}", flush=True)


main()
