import ctypes

import pytest


@pytest.fixture
def driver():
    """The emulated driver. These tests mean nothing on a real one."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
        library.rig_pinned_bytes.restype = ctypes.c_size_t
    except (OSError, AttributeError):
        pytest.skip("needs the emulated driver: run .ci/rig")
    return library
