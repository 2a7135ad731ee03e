"""Starting CuPy on a card, and the reason and the fix for each way in which that can fail."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tensorctl_engine.core.errors import OutOfMemoryError, PlaceUnavailableError
from tensorctl_engine.core.place import Place
from tensorctl_engine.runtime.parallel import owns_thread

# Statuses that the driver and the runtime share.
_OUT_OF_MEMORY, _NOT_INITIALIZED, _NO_DEVICE = 2, 3, 100
_INSTALL = "install tensorctl's cuda12 or cuda13 extra, to match the driver"

_used_cards: set[int] = set()


def _ask_driver() -> tuple[int | None, int]:
    """The driver's status, or None where there is no driver, and the number of cards."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None, 0
    count = ctypes.c_int(0)
    return driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)), count.value


def card_count() -> int:
    return _ask_driver()[1]


def _no_card(place: Place, count: int) -> PlaceUnavailableError:
    found = f"only {count} GPU{'s' * (count > 1)} can be seen" if count else "no GPU can be seen"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        fix = f"CUDA_VISIBLE_DEVICES='{visible}' hides any others, so change or unset it"
    elif count:
        fix = f"use gpu:0{f' to gpu:{count - 1}' * (count > 1)}, or sim:{place.number}"
    else:
        fix = "use cpu or sim:0"
    return PlaceUnavailableError(f"{place} is not available: {found}; {fix}")


def _unusable(place: Place, reason: str) -> PlaceUnavailableError:
    return PlaceUnavailableError(f"{place} is not available: {reason}", hardware_missing=False)


def load_cupy(place: Place) -> Any:
    """CuPy, once the card that `place` needs is known to be there. This starts CUDA."""
    # The driver is asked first, so that "no card" and "no CuPy" are told apart without CuPy.
    status, count = _ask_driver()
    if status is None:
        raise PlaceUnavailableError(
            f"{place} is not available: this machine has no NVIDIA driver; use cpu or sim:0, "
            "or a machine with a GPU and CuPy (the cuda12 or cuda13 extra)"
        )
    if status not in (0, _NO_DEVICE):
        raise _unusable(
            place,
            f"the NVIDIA driver does not start (CUDA error {status}); check nvidia-smi, "
            "and do not fork after CUDA has started",
        )
    if place.number >= count:
        raise _no_card(place, count)
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        state = "is not installed" if missing else f"does not start ({first_line(error)})"
        raise _unusable(place, f"CuPy {state}; {_INSTALL}") from error
    return cupy


@contextmanager
def on_card(cupy: Any, place: Place) -> Iterator[None]:
    """A context in which the card is current.

    Leaving it makes the former card current, which starts CUDA there. A new thread's is card 0,
    which may be full or someone else's, so a thread of ours does not go back to an unused card.
    """
    card = cupy.cuda.Device(place.number)
    if owns_thread() and cupy.cuda.runtime.getDevice() not in _used_cards:
        card.use()
    with card:
        _used_cards.add(place.number)
        yield


def require_kernels(cupy: Any, place: Place) -> None:
    """CuPy imports without NVRTC or CUDA's headers, and would fail only at its first kernel."""
    try:
        with on_card(cupy, place):
            cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing").compile()
    except (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
        fix = "see in nvidia-smi whether it is full or taken, or the driver is older than CuPy"
        raise _unusable(place, f"it runs no kernel ({first_line(error)}); {fix}") from error
    except Exception as error:
        fix = f"{_INSTALL}: it brings NVRTC and CUDA's headers"
        raise _unusable(place, f"CuPy cannot compile ({first_line(error)}); {fix}") from error


@contextmanager
def clear_errors(cupy: Any, place: Place, out_of_memory: Callable[[], str]) -> Iterator[None]:
    """Turns the failures that a working card can have into errors of ours."""
    try:
        yield
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise OutOfMemoryError(f"{place} {out_of_memory()}") from error
    except (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
        if error.status == _OUT_OF_MEMORY:
            raise OutOfMemoryError(f"{place} {out_of_memory()}") from error
        if error.status == _NOT_INITIALIZED:
            reason = "this process was forked after CUDA had started; use the spawn start method"
            raise _unusable(place, reason) from error
        raise


def first_line(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if any(map(str.isalpha, line))]
    return lines[0] if lines else type(error).__name__
