"""The files of two folders that hold no tensors, and that no other comparison reads."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress

from tensorctl_engine.analysis.diff.settings.code import is_model_source
from tensorctl_engine.analysis.diff.settings.configs import READ_FILES
from tensorctl_engine.analysis.diff.settings.setting import (
    Doubt,
    Finding,
    Note,
    first_difference,
)
from tensorctl_engine.core.errors import FileError
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.opening.harmless import kind_by_name
from tensorctl_engine.formats.settings.config import read_config
from tensorctl_engine.formats.settings.files import Files, same_bytes
from tensorctl_engine.formats.settings.tokenizer import is_read

# These say how a model was trained or quantised, and not what it computes.
_OF_ITS_MAKING = re.compile(r"(?i).*(args|recipe|train|quant|ort_|ds_|deepspeed|pyproject|setup).*")
_RESULTS = re.compile(r"(?i).*(metrics|results|state|log)\.(csv|jsonl?)")


def compare_other_files(actual: Files, expected: Files) -> Iterator[Finding]:
    """One that a runtime may load must be the same. Of the others, a change is only noted."""
    changed = []
    for path in sorted(path for path in expected if path in actual):
        file = posixpath.basename(path)
        kind = kind_by_name(file)
        if file in READ_FILES or is_read(path) or is_model_source(path, expected):
            continue
        if kind in ("settings", "tokenizers") and not _OF_ITS_MAKING.fullmatch(file):
            if where := _difference(actual, expected, path):
                yield Doubt(
                    path, f"{path} differs in {where}, and tensorctl does not know the file"
                )
        elif _RESULTS.fullmatch(file) and not same_bytes(actual[path], expected[path]):
            changed.append(path)
    if changed:
        yield Note("logs", f"these differ, but are logs and do not count: {some(changed, 3)}")


def _difference(actual: Files, expected: Files, path: str) -> str | None:
    if same_bytes(actual[path], expected[path]):
        return None
    with suppress(FileError):
        return first_difference(read_config(actual, path), read_config(expected, path))
    return "its bytes"
