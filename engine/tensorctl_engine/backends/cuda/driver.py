"""Importing CuPy and finding a card, with the reason and the fix where that fails."""

from __future__ import annotations

import ctypes
import os
from typing import Any

from tensorctl_engine.core.errors import PlaceUnavailableError
from tensorctl_engine.core.place import Place

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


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
    found = f"only {count} card{'s' * (count > 1)} can be seen" if count else "no card can be seen"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        fix = f"CUDA_VISIBLE_DEVICES='{visible}' hides any others, so change or unset it"
    else:
        fix = (
            f"use gpu:0 to gpu:{count - 1}, or sim:{place.number}" if count else "use cpu or sim:0"
        )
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
            "or a machine with a card and CuPy (the cuda12 or cuda13 extra)"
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
        raise _unusable(
            place, f"CuPy {state}; install the cuda12 or cuda13 extra, to match the driver"
        ) from error
    return cupy


def first_line(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if any(map(str.isalpha, line))]
    return lines[0] if lines else type(error).__name__
