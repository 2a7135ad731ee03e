import pytest

from tensorctl_engine.backends.cuda.driver import card_count
from tests.conftest import usable


@pytest.fixture(params=[pytest.param("card", marks=pytest.mark.gpu)])
def card():
    """The last one, which shows more faults where it is not also the first."""
    return usable(f"gpu:{max(0, card_count() - 1)}")


@pytest.fixture
def cupy(card):
    """CuPy, with `card` as its current device."""
    import cupy

    with cupy.cuda.Device(card.number):
        yield cupy
