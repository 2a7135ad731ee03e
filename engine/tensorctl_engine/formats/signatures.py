"""Telling formats apart by their first bytes, since names such as .bin say nothing."""

from __future__ import annotations

import re
from importlib import import_module

from tensorctl_engine.errors import FileError
from tensorctl_engine.formats.raw import Raw, read_raw
from tensorctl_engine.formats.saved import SavedTensor
from tensorctl_engine.formats.source import SourceFile

# Each key is a module here with a `read(source)`. The first match wins. A pattern must be too
# narrow for a raw dump to match by chance.
_SIGNATURES = {
    "npy": rb"\x93NUMPY",
    "safetensors": rb'.{4}\0{4}\s*\{\s*["}]',
}
_READABLE = ".npy, .npz, safetensors, PyTorch and Paddle files"


def format_of(source: SourceFile) -> str | None:
    head = source.read(0, 512)
    return next((name for name, start in _SIGNATURES.items() if re.match(start, head, re.S)), None)


def read_file(source: SourceFile, raw: Raw | None = None) -> list[SavedTensor]:
    if name := format_of(source):
        tensors: list[SavedTensor] = import_module(f"{__package__}.{name}").read(source)
        return tensors
    if not source.size:
        raise FileError(f"{source.name} is empty; check the step that wrote it")
    if raw:
        return [read_raw(source, *raw)]
    raise FileError(f"{source.name} is of no known format; tensorctl reads {_READABLE}")
