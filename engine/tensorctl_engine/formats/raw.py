"""A dump with no header, whose dtype and shape the user gives."""

from __future__ import annotations

from tensorctl_engine.core.dtypes import DType
from tensorctl_engine.core.errors import FileError, option
from tensorctl_engine.core.layout import Layout, Shape, checked_shape
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import SavedTensor
from tensorctl_engine.io.file_storage import FileStorage
from tensorctl_engine.io.sources import ByteSource

Raw = tuple[DType, Shape | None]


def read_raw(source: ByteSource, dtype: DType, shape: Shape | None) -> SavedTensor:
    """All of `source` in C order; as one axis where `shape` is None."""
    sizes = [source.size // dtype.itemsize] if shape is None else shape
    layout = Layout.dense(checked_shape(sizes))
    if (needed := layout.size * dtype.itemsize) != source.size:
        fault = (
            f"which is no whole number of {dtype} elements"
            if shape is None
            else f"but {dtype} of shape {list(shape)} takes {needed:,}"
        )
        raise FileError(f"{source.name} has {source.size:,} bytes, {fault}; check {option('raw')}")
    return SavedTensor(source.name, None, Tensor(FileStorage(source, 0, needed), layout, dtype))
