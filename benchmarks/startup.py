"""Short commands, against importing NumPy."""

import sys
from collections.abc import Iterator
from pathlib import Path

from safetensors.numpy import save_file

from benchmarks.data import noise
from benchmarks.harness import Row, tensorctl, time_process, versus

COMMANDS = (
    "--version",
    "--help",
    "reduce --help",
    "__complete reduce --place gpu:",
    "place compare cuda gpu:0",
    "create --shape 2,3",
    "reduce --shape 2,0,4 --axis 1",
    "reduce --shape 4,6 --place sim:0 --json",
)


def run(folder: Path) -> Iterator[Row]:
    small = folder / "small.safetensors"
    save_file({"w": noise((64, 64), "bfloat16")}, small)
    for command in (*COMMANDS, f"inspect {small}", f"diff {small} {small}"):
        numpy = time_process([sys.executable, "-c", "import numpy"])
        yield versus(
            command.replace(f"{folder}/", ""),
            time_process(tensorctl(*command.split())),
            {"import numpy": numpy},
        )
