"""Telling formats apart by their first bytes, since names such as .bin say nothing."""

from __future__ import annotations

import re
from importlib import import_module

from tensorctl_engine.formats.raw import Raw, read_raw
from tensorctl_engine.formats.saved import SavedTensor
from tensorctl_engine.io.damage import UnknownFormatError
from tensorctl_engine.io.source import SourceFile

# Each value is a module here with a `read(source)`. The first match wins. A pattern must be too
# narrow for a raw dump to match by chance.
_SIGNATURES = {
    rb"\x93NUMPY": "npy",
    rb"PK\x03\x04|PK\x05\x06": "zipped",
    rb'.{4}\0{4}\s*\{\s*["}]|.{8}\{"[^"]*":\{"(dtype|format)"': "safetensors",
    rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19": "torch_legacy",
    # A pickle: a frame, or before protocol 4 some numbers and then a dict, list, class or string.
    rb"\x80[\4\5](\x95.{4}\0{4}|.\x94?\.\Z)": "paddle",
    rb"\x80[\2\3]([(N]|K.|M..|G.{8})*([]}]q[\0\1]|c[\w.]+\n\w|X..\0\0.*q[\0\1])": "paddle",
}
_FETCH = "download the file itself"
# What a failed download leaves in a tensor file's place. These are never raw dumps.
_STAND_INS = {
    rb"version https://git-lfs": f"a Git LFS pointer; run 'git lfs pull', or {_FETCH}",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)": f"an HTML or XML page; {_FETCH}",
}
_READABLE = "tensorctl reads .npy, .npz, safetensors, PyTorch and Paddle files, or dumps with --raw"
_OTHER_FORMATS = {
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh[1-9]": "compressed; unpack it, or pipe it in",
    rb".{257}ustar": "a tar archive; unpack it, or if torch.load reads it, save it again",
    rb"GGUF": f"a GGUF file; {_READABLE}",
    rb"\x89HDF": f"an HDF5 file; {_READABLE}",
    rb"[^\0-\x08\x0e-\x1f]+\Z": f"text; {_READABLE}",
}
_HEAD_BYTES = 512


def read_file(source: SourceFile, raw: Raw | None = None) -> list[SavedTensor]:
    """The tensors of one file, which may be none."""
    head = source.head(_HEAD_BYTES)
    if module := _first_match(_SIGNATURES, head):
        tensors: list[SavedTensor] = import_module(f"{__package__}.{module}").read(source)
        return tensors
    if not head:
        name = "standard input" if source.name == "-" else source.name
        raise UnknownFormatError(f"{name} is empty; check the step that wrote it")
    what = _first_match(_STAND_INS, head)
    if raw and not what:
        return [read_raw(source, *raw)]
    what = what or _first_match(_OTHER_FORMATS, head) or f"of no known format; {_READABLE}"
    raise UnknownFormatError(f"{source.name} is {what}")


def _first_match(table: dict[bytes, str], head: bytes) -> str | None:
    return next((table[start] for start in table if re.match(start, head, re.DOTALL)), None)
