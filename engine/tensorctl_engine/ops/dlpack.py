"""Taking in another library's memory through DLPack. `Tensor.__dlpack__` is the way out."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tensorctl_engine.backends import backend_for
from tensorctl_engine.core.dtypes import DTYPES, DType
from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.place import CPU, PINNED, Place
from tensorctl_engine.core.tensor import Tensor, can_share, share_array

if TYPE_CHECKING:
    from tensorctl_engine.backends.cuda.backend import CudaBackend

# DLDeviceType
_HOST_PLACES = {1: CPU, 3: PINNED}
_CUDA, _CUDA_MANAGED = 2, 13

# DLDataTypeCode
_UINT = 1
_UNKNOWN_TO_NUMPY = {
    4: "bfloat16",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
# Where that code lies in a DLManagedTensor and in a DLManagedTensorVersioned.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def from_dlpack(producer: Any) -> Tensor:
    """A tensor that shares the producer's memory, on its place and with its strides."""
    if isinstance(producer, Tensor):
        return producer.view(producer.layout)
    # NumPy would refuse the types of ml_dtypes, and its older releases make the rest read-only.
    if isinstance(producer, np.ndarray) and can_share(producer):
        return share_array(np.asarray(producer))
    if not hasattr(producer, "__dlpack_device__"):
        raise UsageError(f"a {type(producer).__name__} does not offer DLPack")
    try:
        if hasattr(producer, "is_neg"):
            _check_pytorchs(producer)
        device_type, number = producer.__dlpack_device__()
        if device_type in _HOST_PLACES:
            return _share_on_host(producer, _HOST_PLACES[device_type])
        if device_type in (_CUDA, _CUDA_MANAGED):
            return cast("CudaBackend", backend_for(Place("gpu", number))).share(producer)
    except UsageError:
        raise
    except (BufferError, RuntimeError, ValueError) as error:
        raise UsageError(f"cannot import this tensor through DLPack: {error}") from error
    raise UsageError(f"DLPack device type {int(device_type)} is neither the host nor CUDA")


def _check_pytorchs(tensor: Any) -> None:
    """PyTorch exports these as if their memory held their values."""
    if tensor.is_neg():
        raise UsageError("this tensor's memory holds its negation; call resolve_neg() first")
    if tensor.numel() and tensor.data_ptr() == tensor.storage_offset() * tensor.element_size():
        raise UsageError(
            f"this {type(tensor).__name__} has no memory of its own; give a plain tensor that "
            "holds its values, such as a DTensor's full_tensor()"
        )


def _share_on_host(producer: Any, place: Place) -> Tensor:
    disguised = _AsIntegers(producer)
    shared = share_array(np.from_dlpack(disguised), place)
    return shared.view(shared.layout, disguised.dtype)


class _AsIntegers:
    """Hands NumPy the floats that it would refuse as unsigned integers of the same width."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.dtype: DType | None = None

    def __dlpack__(self, /, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])
        if code.value in _UNKNOWN_TO_NUMPY:
            self.dtype, code.value = DTYPES[_UNKNOWN_TO_NUMPY[code.value]], _UINT
        return capsule
