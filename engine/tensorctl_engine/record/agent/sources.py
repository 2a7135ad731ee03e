"""Finding the line of the program that is running, beneath the framework's own code."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import NamedTuple


class Source(NamedTuple):
    file: str
    line: int


# The frameworks, and wrappers that stand between them and a program.
_PACKAGES = ("torch", "paddle", "decorator", "tqdm")
_STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen ")
_AGENT = os.path.dirname(__file__)
# The functions of `operations/` from which a framework's backward pass is called.
_STARTS_BACKWARD = "run_backward"
_is_program: dict[str, bool] = {}  # by file


def running_line(within_backward: bool = False) -> Source | None:
    """The innermost line that is the program's own, or a library's such as transformers.

    `within_backward` looks no further out than the start of the backward pass.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        is_program = _is_program.get(file)
        if is_program is None:
            is_program = _is_program[file] = _is_the_programs(frame)
        if is_program:
            return Source(file, frame.f_lineno)
        if within_backward and frame.f_code.co_name == _STARTS_BACKWARD:
            break
        frame = frame.f_back
    return None


def running_frame() -> FrameType | None:
    """That of the innermost function that is the program's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _is_the_programs(frame):
        frame = frame.f_back
    return frame


def _is_the_programs(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    file = frame.f_code.co_filename
    is_standard = file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file
    return not (is_standard or file.startswith(_AGENT) or package in _PACKAGES)
