"""The options that commands share."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from tensorctl.options.declare import JUDGING, OUTPUT, PAIRING, READING, Option
from tensorctl.options.parsing import parse_raw, parse_reinterpretation
from tensorctl_engine.core.errors import FileError
from tensorctl_engine.formats import ReadOptions
from tensorctl_engine.io.atomic import refuse_overwriting

Only = Annotated[
    list[str] | None,
    Option(
        "--only",
        metavar="GLOB",
        section=PAIRING,
        help="Take only the names that match. Repeatable.",
    ),
]
Skip = Annotated[
    list[str] | None,
    Option(
        "--skip",
        metavar="GLOB",
        section=PAIRING,
        help="Leave out the names that match. Repeatable.",
    ),
]
ReportFile = Annotated[
    str | None,
    Option(
        "--report",
        metavar="FILE",
        section=OUTPUT,
        help="Write the report there, not to standard error.",
    ),
]
Rtol = Annotated[
    str | None,
    Option("--rtol", metavar="NUMBER", section=JUDGING, help="The relative tolerance for floats."),
]
Atol = Annotated[
    str | None,
    Option("--atol", metavar="NUMBER", section=JUDGING, help="The absolute tolerance for floats."),
]


@dataclass
class Reading:
    raw: Annotated[
        str | None,
        Option(
            "--raw",
            metavar="DTYPE[:SHAPE]",
            section=READING,
            help="Read a headerless dump, as in float32:2x3.",
        ),
    ] = None
    reinterpret: Annotated[
        list[str] | None,
        Option(
            "--reinterpret",
            metavar="DTYPE=DTYPE",
            section=READING,
            help="Read one dtype's bits as another, as in uint16=bfloat16. Repeatable.",
        ),
    ] = None
    dequantize: Annotated[
        bool,
        Option(
            "--dequantize",
            section=READING,
            help="Join quantised weights and their scales into floats.",
        ),
    ] = False

    def parsed(self, skip: Skip = None) -> ReadOptions:
        pairs = [parse_reinterpretation(text) for text in self.reinterpret or ()]
        return ReadOptions(parse_raw(self.raw), pairs, self.dequantize, skip or ())


def check_report_file(path: str | None, command: Sequence[str]) -> None:
    """Refuse, before a long run, a --report that would replace its input or cannot be written."""
    if path is None:
        return
    refuse_overwriting(path, [word.rpartition("=")[2] for word in command if word != "-"])
    if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
        raise FileError(f"cannot write {path}; name a file in a folder that exists")
