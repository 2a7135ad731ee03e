"""python -m benchmarks [SUITE...]"""

import argparse
import compileall
import importlib
import tempfile
from pathlib import Path

from tabulate import tabulate

import tensorctl
import tensorctl_engine

# Every module that has `run(folder)`.
SUITES = [
    path.stem
    for path in sorted(Path(__file__).parent.glob("[!_]*.py"))
    if "\ndef run(folder" in path.read_text(encoding="utf-8")
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--folder", help="where to put up to 14 GB of temporary files")
    parser.add_argument("--side", type=int, help="for `gpu`: the length of a side of its tensors")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    # An installed wheel has its bytecode; a checkout may not.
    for package in (tensorctl, tensorctl_engine):
        compileall.compile_dir(package.__path__[0], quiet=1)
    for suite in arguments.suites or SUITES:
        module = importlib.import_module(f"benchmarks.{suite}")
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            sizes = {"side": arguments.side} if arguments.side and suite == "gpu" else {}
            rows = list(module.run(Path(folder), **sizes))
        print(f"\n{suite}\n\n{tabulate(rows, 'keys', 'pipe', disable_numparse=True)}", flush=True)


main()
