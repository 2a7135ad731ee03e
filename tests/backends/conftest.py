import pytest

from tests.conftest import usable


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu:0", "gpu:1")])
def card(request):
    return usable(request.param)


@pytest.fixture
def cupy(card):
    """CuPy, with `card` as its current device."""
    import cupy

    with cupy.cuda.Device(card.number):
        yield cupy
