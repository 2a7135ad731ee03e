"""PyTorch tensors inside a pickle: the calls that would rebuild them, read as descriptions."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensorctl_engine.core.dtypes import DTYPES, DType
from tensorctl_engine.core.errors import LimitError, UsageError
from tensorctl_engine.core.layout import MAX_ELEMENTS, Layout
from tensorctl_engine.core.place import Place
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array
from tensorctl_engine.formats.checkpoint import SavedTensor, Undecodable
from tensorctl_engine.formats.pickle.numpy_arrays import as_array, decode_array, objects_in
from tensorctl_engine.formats.pickle.objects import Call, Global, Reference
from tensorctl_engine.formats.pickle.walk import Decoded
from tensorctl_engine.io.file_storage import FileStorage, packed_storage
from tensorctl_engine.io.validation import damaged, is_count, stated_shape

# The dtype that a storage class holds. Quantised ones are here for their item size.
_STORAGE_DTYPES = {
    f"{kind}Storage": DTYPES[dtype]
    for dtype, kinds in {
        "bool": ["Bool"],
        "uint8": ["Byte", "Untyped", "QUInt8", "QUInt4x2", "QUInt2x4"],
        "int8": ["Char", "QInt8"],
        "int16": ["Short"],
        "int32": ["Int", "QInt32"],
        "int64": ["Long"],
        "float16": ["Half"],
        "bfloat16": ["BFloat16"],
        "float32": ["Float"],
        "float64": ["Double"],
        "complex64": ["ComplexFloat"],
        "complex128": ["ComplexDouble"],
    }.items()
    for kind in kinds
}
_UNDECODABLE = {
    "_rebuild_sparse_tensor": "it is sparse; save .to_dense()",
    "_rebuild_qtensor": "it is quantised; save .dequantize()",
    "_rebuild_nested_tensor": "it is a nested tensor; save .unbind()",
    "_rebuild_meta_tensor_no_storage": "it is on the meta device, which has no values",
    "_rebuild_wrapper_subclass": "it is a tensor subclass that wraps others; save a plain tensor",
}


class StorageRecord(NamedTuple):
    """What a persistent id says about a storage."""

    key: str
    dtype: DType
    nbytes: int
    location: str
    offset: int  # in elements: before PyTorch 0.4 a storage could be a view of another


def storage_record(reference: Reference, file: str) -> StorageRecord:
    match reference.target:
        case ("storage", Global() as kind, str(key), str(location), count, *_) as fields:
            offset: object = 0
            match fields[5:6]:
                case [(_, offset, _)]:
                    pass
            dtype = _STORAGE_DTYPES.get(kind.name.rpartition(".")[2])
            if dtype and is_count(count) and is_count(offset):
                return StorageRecord(key, dtype, count * dtype.itemsize, location, offset)
    raise damaged(file, "it refers to something that is no known kind of PyTorch storage")


class TorchDecoder:
    """A decoder for `read_objects`. `locate` finds a storage's bytes, if the format has any."""

    def __init__(self, file: str, locate: Callable[[StorageRecord], FileStorage | None]) -> None:
        self._file = file
        self._locate = locate

    def __call__(self, node: Any) -> Decoded | None:
        if isinstance(node, Reference):
            reason = "it is a bare storage, or a tensor of an unknown class"
            return self._undecodable(reason, location=storage_record(node, self._file).location), []
        if isinstance(node, Call) and node.name.startswith("torch."):
            return self._rebuild(node.name, node.args)
        if (array := as_array(node)) and not objects_in(node):
            return decode_array(array, self._file), []
        return None

    def _rebuild(self, maker: str, args: tuple[Any, ...]) -> Decoded | None:
        # No rebuilder takes more, and many calls can share one enormous tuple.
        function, args = maker.rpartition(".")[2], args[:9]
        match function, args:
            case "_rebuild_tensor", (storage, offset, shape, strides):
                return self._view(storage, offset, shape, strides, None, []), []
            case "_rebuild_tensor_v2", (storage, offset, shape, strides, _, _, *flags):
                return self._view(storage, offset, shape, strides, None, flags), []
            case "_rebuild_tensor_v3", (storage, offset, shape, strides, _, _, dtype, *flags):
                return self._view(storage, offset, shape, strides, dtype, flags), []
            case "_rebuild_parameter" | "Parameter", (inner, *_):
                return self._wrapped(inner)
            case "_rebuild_parameter_with_state", (inner, _, _, attributes):
                return self._wrapped(inner, attributes)
            case "_rebuild_from_type" | "_rebuild_from_type_v2", (call, _, tuple(rest), attributes):
                return self._wrapped(Call(call, rest), attributes)
            case _, (inner, Global() as dtype, str(device), _) if "_rebuild_device_" in function:
                return self._host_copy(inner, dtype, device), []
        if function.startswith("_rebuild") or function == "_load_from_bytes":
            return self._unsupported(function, args), []
        return None

    def _wrapped(self, inner: object, *attributes: object) -> Decoded:
        try:
            decoded = self(inner)
        except RecursionError:
            raise damaged(self._file, "a tensor is wrapped without end") from None
        saved, holders = decoded or (self._undecodable("an unknown function rebuilds it"), [])
        return saved, [*holders, *attributes]

    def _host_copy(self, inner: object, dtype: Global, device: str) -> SavedTensor:
        """A device without storages, such as XLA, saves a copy, which may have been widened."""
        saved = self._wrapped(inner)[0]._replace(saved_place=_place(device))
        name = _dtype_name(dtype)
        if isinstance(saved.content, Tensor) and saved.content.dtype.name != name:
            return saved._replace(note=f"it was {name} on its device, and is read as it was saved")
        return saved

    def _view(
        self, storage: Any, offset: Any, shape: Any, strides: Any, named: Any, flags: list[Any]
    ) -> SavedTensor:
        file = self._file
        layout = self._layout(offset, shape, strides)
        record = storage_record(storage, file) if isinstance(storage, Reference) else None
        if not record or not (located := self._locate(record)):
            reason = "it was pickled without torch.save; save it with that"
            return self._undecodable(reason, None, layout.shape)
        name = _dtype_name(named)
        dtype = record.dtype if named is None else DTYPES.get(name or "")
        layout = layout._replace(offset=offset + record.offset)
        raised = _raised_flags(flags)
        content: Tensor | Undecodable
        if name == "float4_e2m1fn_x2" and not raised:
            content = self._unpacked(located, layout)
        elif not dtype:
            content = Undecodable.of_dtype(name, layout.shape)
        elif raised - {"conj", "neg"} or (raised and dtype.kind == "bool"):
            content = Undecodable("it has flags of unknown meaning", dtype.name, layout.shape)
        else:
            content = self._tensor(_FlaggedStorage(located, raised), layout, dtype)
        key = (file, id(located.source), located.start)
        return SavedTensor(file, None, content, _place(record.location), key)

    def _unpacked(self, located: FileStorage, pairs: Layout) -> Tensor | Undecodable:
        """PyTorch counts pairs of 4-bit floats. As in safetensors, the last axis counts each."""
        *outer, last = pairs.shape or (1,)
        if last > 1 and pairs.strides[-1] != 1:
            reason = "its pairs of 4-bit floats are strided; save .contiguous()"
            return Undecodable(reason, "float4_e2m1fn_x2", pairs.shape)
        strides = (*(2 * stride for stride in pairs.strides[:-1]), 1)
        cells = packed_storage(located.source, located.start, 2 * located.nbytes, 4)
        layout = Layout((*outer, 2 * last), strides, 2 * pairs.offset)
        return self._tensor(cells, layout, DTYPES["float4_e2m1fn"])

    def _tensor(self, cells: FileStorage, layout: Layout, dtype: DType) -> Tensor:
        try:
            return Tensor(cells, layout, dtype)
        except UsageError as error:
            raise damaged(self._file, str(error)) from None
        except LimitError as error:
            raise LimitError(f"{self._file}: {error}") from None

    def _layout(self, offset: Any, sizes: Any, strides: Any) -> Layout:
        shape = stated_shape(sizes, self._file, "a tensor")
        if isinstance(strides, tuple | list) and len(strides) == len(shape):
            numbers = (offset, *strides)
            if all(map(is_count, numbers)) and max(numbers) <= MAX_ELEMENTS:
                return Layout(shape, tuple(strides), offset)
        raise damaged(self._file, "the strides or the offset of a tensor make no sense")

    def _unsupported(self, function: str, args: tuple[Any, ...]) -> SavedTensor:
        """The row of a tensor that is not decoded, with what its arguments give away."""
        reason = _UNDECODABLE.get(function, f"PyTorch's {function} is not supported")
        dtype = sizes = None
        location = "unknown"
        match function, args:
            case "_rebuild_meta_tensor_no_storage", (dtype, sizes, *_):
                location = "meta"
            case "_rebuild_wrapper_subclass", (_, dtype, sizes, *_, Call(_, device), _):
                location = ":".join(str(part) for part in device[:2] if isinstance(part, str | int))
            case "_rebuild_qtensor", (Reference() as storage, _, sizes, *_):
                location = storage_record(storage, self._file).location
            case "_rebuild_sparse_tensor", (_, (indices, *_) as parts):
                location = str(self._wrapped(indices)[0].saved_place)
                for part in parts[1:4]:
                    match part:
                        case Call("torch.Size", (sizes,)):
                            pass
        shape = None if sizes is None else stated_shape(sizes, self._file, "a tensor")
        return self._undecodable(reason, _dtype_name(dtype), shape, location)

    def _undecodable(
        self,
        reason: str,
        dtype: str | None = None,
        shape: tuple[int, ...] | None = None,
        location: str = "unknown",
    ) -> SavedTensor:
        return SavedTensor(self._file, None, Undecodable(reason, dtype, shape), _place(location))


def _dtype_name(dtype: object) -> str | None:
    return dtype.name.removeprefix("torch.") if isinstance(dtype, Global) else None


def _raised_flags(flags: list[Any]) -> set[str]:
    match flags:
        case [] | [None]:
            return set()
        case [Call() as table] if len(table.pairs) <= 2:
            return {flag for flag, value in table.fields().items() if value}
    return {"unknown"}


@lru_cache(maxsize=256)
def _place(location: str) -> Place:
    try:
        return Place.parse(location)
    except UsageError:
        # A backend that we have never heard of keeps its own name, and so equals no other place.
        match = re.fullmatch(r"(?!cpu|meta|gpu_)([a-z][a-z0-9_]*)(?::([0-9]{1,9}))?", location)
        return Place._make((match[1], int(match[2] or 0)) if match else ("unknown", 0))


class _FlaggedStorage(FileStorage):
    """PyTorch conjugates and negates lazily: it saves the bytes as they were, and a flag."""

    def __init__(self, located: FileStorage, flags: set[str]) -> None:
        super().__init__(located.source, located.start, located.nbytes, swapped=located.swapped)
        self._conjugated = "conj" in flags
        self._negated = "neg" in flags

    @property
    def decodes(self) -> bool:
        return self.swapped or self._conjugated or self._negated

    def decode(self, buffer: Array, dtype: DType) -> None:
        super().decode(buffer, dtype)
        if self._conjugated and dtype.kind == "complex":
            np.conjugate(values := buffer.view(dtype.numpy), out=values)
        if self._negated:
            np.negative(values := buffer.view(dtype.numpy), out=values)
