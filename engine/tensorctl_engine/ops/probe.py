"""Finding out which places work, by running a small calculation on each."""

from __future__ import annotations

from typing import NamedTuple

from tensorctl_engine.backends import backend_for
from tensorctl_engine.backends.cuda.driver import card_count, first_line
from tensorctl_engine.core.errors import PlaceUnavailableError
from tensorctl_engine.core.place import CPU, PINNED, Place
from tensorctl_engine.ops.creation import new_tensor
from tensorctl_engine.ops.reduce import reduce


class PlaceStatus(NamedTuple):
    place: Place
    available: bool
    reason: str | None = None
    name: str | None = None
    free_bytes: int | None = None
    total_bytes: int | None = None
    # Unavailable for a reason other than missing hardware, which a script must not skip over.
    broken: bool = False


def probe(place: object) -> PlaceStatus:
    where = Place.parse(place)
    try:
        means = reduce(new_tensor([[1.0, 2.0], [3.0, 6.0]], place=where), "mean", 0).tolist()
        description = backend_for(where).describe()
    except PlaceUnavailableError as error:
        return PlaceStatus(where, False, str(error), broken=not error.hardware_missing)
    except Exception as error:
        reason = f"{where} is not available: a small calculation failed ({first_line(error)})"
        return PlaceStatus(where, False, reason, broken=True)
    if means != [2.0, 4.0]:
        reason = f"{where} is not available: a small mean gave {means}, not [2.0, 4.0]"
        return PlaceStatus(where, False, reason, broken=True)
    return PlaceStatus(where, True, None, *description)


def probe_places() -> list[PlaceStatus]:
    """The host, each card, and two simulated ones. This starts CUDA where there is a driver."""
    cards = [probe(Place("gpu", number)) for number in range(max(1, card_count()))]
    return [probe(CPU), probe(PINNED), *cards, probe("sim:0"), probe("sim:1")]
