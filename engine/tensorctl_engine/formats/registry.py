"""The formats, one row each. First bytes tell them apart, since names such as .bin say nothing."""

from __future__ import annotations

import re
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from tensorctl_engine.core.errors import FileError, option
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.raw import Raw, read_raw
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.validation import UnknownFormatError, UnsupportedFormatError


class Format(NamedTuple):
    # A module of this package, imported when it is needed. It has `read(source) -> Checkpoint`,
    # and `read_zip(archive) -> Checkpoint` if the row has a `zip_member`.
    module: str
    # How its files' names end. In a folder, a file with such a name is taken to hold weights.
    suffixes: str
    # A pattern too narrow for a raw dump to match by chance.
    first_bytes: bytes | None = None
    # A pattern for the name of a member that marks a zip archive as this format.
    zip_member: str | None = None
    code_member: str = "(?!)"  # the same for those that hold the model's code
    # For a format with no magic number: the name decides, once no other row's first bytes match.
    by_suffix: bool = False
    # Whether a file with such a name that cannot be read is an error in a folder, not just unread.
    must_read: bool = False
    # How the names end of files that are several zip archives, and are read only by way of another.
    part_suffix: str | None = None

    @property
    def reader(self) -> ModuleType:
        return import_module(f"{__package__}.{self.module}")


# The first row that matches wins.
FORMATS = (
    Format(
        module="torch_zip",
        suffixes=".pt .pth .bin .ckpt .pt.tar .pth.tar",
        zip_member=r"[^/]*/data\.pkl",
        code_member=r"[^/]*/code/.*\.py",
        must_read=True,
    ),
    Format(
        module="numpy",
        suffixes=".npy .npz",
        first_bytes=rb"\x93NUMPY",
        zip_member=r".*\.npy",
        must_read=True,
    ),
    Format(module="gguf", suffixes=".gguf", first_bytes=rb"GGUF(.\0\0\0|\0\0\0.)"),
    Format(
        module="safetensors",
        suffixes=".safetensors",
        first_bytes=rb'.{4}\0{4}\s*\{\s*["}]|.{8}\{"[^"]*":\{"(dtype|format)"',
        must_read=True,
    ),
    Format(
        module="torch_legacy",
        suffixes="",
        first_bytes=rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19",
    ),
    Format(
        module="torch_distributed",
        suffixes=".metadata",
        first_bytes=rb"\x80.(\x95.{8})?(\x8c.|c)torch\.distributed\.checkpoint\.metadata"
        rb"(\x94\x8c\x08|\n)Metadata",
        part_suffix=".distcp",
    ),
    Format(
        module="onnx",
        suffixes=".onnx",
        # The version of the format, perhaps that of the producer, and the graph with a name in it.
        first_bytes=rb"\x08[\1-\x1f](\x12[\3-\x40][ -~]{3}[\0-\x7f]*)?\x3a[\x80-\xff]*[\1-\x7f]"
        rb"[\n\x12\x2a].{1,40}[ -~]{4}",
        by_suffix=True,
    ),
    Format(
        module="flax",
        suffixes=".msgpack",
        # A dict with a name, and somewhere an array's extension, shape and dtype.
        first_bytes=rb"([\x81-\x8f]|\xde..)[\xa1-\xbf][ -~].*(\xc7.|\xc8..|\xc9.{4}|\xd8)[\1\3]\x93"
        rb"[\x90-\x9f].{0,40}[\xa4-\xb2](b?float|u?int|bool|complex)",
        by_suffix=True,
    ),
    Format(
        module="hdf5",
        suffixes=".h5 .hdf5 .keras",
        first_bytes=rb"\x89HDF\r\n\x1a\n",
        zip_member=r"[^/]*\.weights\.h5",
        code_member=r"config\.json",
        by_suffix=True,  # the signature may come after a block of the user's own
    ),
    Format(
        module="paddle_inference",
        suffixes=".pdiparams",
        first_bytes=rb"\0{16}[\2-\x40]\0{3}\x08.\x10",
        by_suffix=True,
    ),
    Format(
        module="paddle",
        suffixes=".pdparams .pdopt .pdtensor .pkl",
        # A frame, or before protocol 4 some numbers and then a dict, list, class or string.
        first_bytes=rb"\x80[\4\5](\x95.{4}\0{4}|.\x94?\.\Z)|"
        rb"\x80[\2\3]([()N\x85-\x89]|K.|M..|J.{4}|G.{8}|\x8a(\x05.{5}|\x06.{6}|\x07.{7}|\x08.{8}))*"
        rb"([]}\x85-\x87t]q[\0\1]|c[\w.]+\n\w|(C.|[BX]..\0\0).*q[\0\1]|X..\0\0[\t\n -~]{200}|"
        rb"\.\Z)",
        must_read=True,
    ),
    Format(module="raw", suffixes=".raw", must_read=True),
)
_FETCH = "download the file itself"
# What a failed download leaves in a tensor file's place. These are never raw dumps.
_STAND_INS = {
    rb"version https://git-lfs": f"a Git LFS pointer; run 'git lfs pull', or {_FETCH}",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)": f"an HTML or XML page; {_FETCH}",
}
# Sound files, as far as we can tell, that we do not read.
_OTHER_FORMATS = {
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh[1-9]|\x04\x22\x4d\x18": (
        "compressed, which tensorctl does not read; unpack it, or pipe it in"
    ),
    rb"\x78[\1\x5e\x9c\xda]|\x5d\0\0.{2}\xff{8}|ZF0x": (
        "compressed, as by joblib, which tensorctl does not read; save it with numpy.savez"
    ),
    rb".{257}ustar": "a tar archive; unpack it, or if torch.load reads it, save it again",
    rb"7z\xbc\xaf|Rar!\x1a": "an archive; unpack it",
    rb".{4}TFL3": "a TensorFlow Lite model, which tensorctl does not read",
    rb"\(*(\([dl]p\d+\n|[]}]q[\0\1]|c[\w.]+\n\w+\n(p[01]|q[\0\1]))|L119547037146038801333356L": (
        "a pickle of protocol 0 or 1, which tensorctl does not read; save it with protocol 4"
    ),
}
HEAD_BYTES = 512
_ZIP_STARTS = (b"PK\3\4", b"PK\5\6")
_BY_SUFFIX = {suffix: row for row in FORMATS for suffix in row.suffixes.split()}


def row_by_suffix(path: str) -> Format | None:
    endings = path.lower().split(".")[1:]
    last, last_two = ".".join(endings[-1:]), ".".join(endings[-2:])
    return _BY_SUFFIX.get(f".{last}") or _BY_SUFFIX.get(f".{last_two}")


def must_read(path: str) -> bool:
    """Whether a file of this name that cannot be read is an error in a folder."""
    return bool((row := row_by_suffix(path)) and row.must_read)


def is_recognised(head: bytes) -> bool:
    """Whether these first bytes are those of a format, read or not, or of a failed download."""
    return head.startswith(_ZIP_STARTS) or bool(
        _row_by_head(head) or _first_match(_OTHER_FORMATS | _STAND_INS, head)
    )


def read_file(source: ByteSource, raw: Raw | None = None) -> Checkpoint:
    """One file, which may hold no tensors. `raw` says how to read one of no known format."""
    head = source.head(HEAD_BYTES)
    if not head:
        name = "standard input" if source.name == "-" else source.name
        raise UnknownFormatError(f"{name} is empty; check the step that wrote it")
    if what := _first_match(_STAND_INS, head):
        raise UnknownFormatError(f"{source.name} is {what}")
    if head.startswith(_ZIP_STARTS):
        return _read_zip(source)
    if row := _row_by_head(head):
        return _labelled(row.reader.read(source), row)
    is_text = not re.search(rb"[\0-\x08\x0e-\x1f]", head)
    if (row := row_by_suffix(source.name)) and row.by_suffix:
        try:
            return _labelled(row.reader.read(source), row)
        except FileError:
            # Only its name spoke for the format, so it may be a sound file of another.
            if not (is_text and head.isascii()) and not _first_match(_OTHER_FORMATS, head):
                raise
    elif raw:
        return Checkpoint([read_raw(source, *raw)])
    if what := _first_match(_OTHER_FORMATS, head):
        raise UnsupportedFormatError(f"{source.name} is {what}")
    what = "text" if is_text else "of no known format"
    raise UnknownFormatError(
        f"{source.name} is {what}; tensorctl reads .npy, .npz, safetensors, PyTorch, Paddle, GGUF, "
        f"ONNX, HDF5 and Flax files, or dumps with {option('raw')}"
    )


def _read_zip(source: ByteSource) -> Checkpoint:
    from tensorctl_engine.io.archive import Archive

    if any(row.part_suffix and source.name.endswith(row.part_suffix) for row in FORMATS):
        raise UnsupportedFormatError(
            f"{source.name} is one part of a distributed checkpoint; "
            "name its folder, which must also hold its hidden files"
        )
    archive = Archive(source)
    for row in FORMATS:
        if row.zip_member and any(
            re.fullmatch(row.zip_member, name, re.S) for name in archive.members
        ):
            names = (name for name in archive.members if re.fullmatch(row.code_member, name))
            code = {name: archive.open(name, verify=False) for name in names}  # the reader does
            return _labelled(row.reader.read_zip(archive), row)._replace(code=code)
    if not archive.members:
        return Checkpoint([])
    raise UnsupportedFormatError(
        f"{source.name} is a zip archive, but not one from numpy.savez or torch.save, so tensorctl "
        "does not read it; unpack the tensor files in it, or save its tensors with one of those"
    )


def _labelled(checkpoint: Checkpoint, row: Format) -> Checkpoint:
    return checkpoint._replace(tensors=[s._replace(format=row.module) for s in checkpoint.tensors])


def _row_by_head(head: bytes) -> Format | None:
    rows = (row for row in FORMATS if row.first_bytes and re.match(row.first_bytes, head, re.S))
    return next(rows, None)


def _first_match(table: dict[bytes, str], head: bytes) -> str | None:
    return next((table[start] for start in table if re.match(start, head, re.DOTALL)), None)
