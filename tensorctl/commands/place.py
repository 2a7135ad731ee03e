"""List, compare and require places.

\b
Example:
  tensorctl place require gpu:0 && ./run-gpu-tests
"""

from collections.abc import Iterator, Sequence
from typing import Annotated

from tensorctl.commands.shared.tensor_view import reasons_unavailable
from tensorctl.options.declare import Argument
from tensorctl.output.report import Line, Report, Section, Table
from tensorctl.output.text import byte_size
from tensorctl_engine.core.errors import PlaceUnavailableError
from tensorctl_engine.core.place import Place
from tensorctl_engine.ops.probe import PlaceStatus, probe, probe_places

_PLACE_TYPES = {
    "place": Place,
    "available": bool,
    "reason": str,
    "name": str,
    "total_bytes": int,
    "free_bytes": int,
}


def list_places() -> Report:
    """List the places, each tried with a small calculation.

    \b
    Example:
      tensorctl place list --get place,available
    """
    return _report(probe_places(), {})


def compare(
    a: Annotated[str, Argument(metavar="PLACE", help="A place, as any framework spells it.")],
    b: Annotated[str, Argument(metavar="PLACE", help="The place to compare it with.")],
) -> Report:
    """Exit 0 if two spellings name one place, else 1. No hardware is needed.

    \b
    Example:
      tensorctl place compare 'CUDAPlace(0)' cuda:0
    """
    first, second = Place.parse(a), Place.parse(b)
    equal = first == second
    part = "kind" if first.kind != second.kind else "index"
    line = (
        Line(f"equal: both are {first}", "good")
        if equal
        else Line(f"not equal: {first} and {second} differ in {part}", "bad")
    )
    return Report(
        {"a": first, "b": second, "equal": equal},
        {"a": Place, "b": Place, "equal": bool},
        lambda: [line],
        verdicts={"equal": equal},
    )


def require(
    places: Annotated[list[str], Argument(metavar="PLACE", help="The places that must work.")],
) -> Report:
    """Exit 0 if these places work, 1 if there is no such card, 2 if it cannot be used.

    \b
    Example:
      tensorctl place require cpu sim:0
    """
    statuses = [probe(place) for place in [Place.parse(text) for text in places]]
    for status in statuses:
        if status.broken:
            raise PlaceUnavailableError(str(status.reason))
    return _report(statuses, {"available": all(status.available for status in statuses)})


SUBCOMMANDS = {"list": list_places, "compare": compare, "require": require}


def _report(statuses: Sequence[PlaceStatus], verdicts: dict[str, bool]) -> Report:
    rows = [{key: getattr(status, key) for key in _PLACE_TYPES} for status in statuses]
    return Report(
        {"places": rows},
        {"places": [_PLACE_TYPES]},
        lambda: _sections(statuses),
        "places",
        verdicts,
        row_name=lambda row: row["place"],
    )


def _sections(statuses: Sequence[PlaceStatus]) -> Iterator[Section]:
    rows = [
        [str(status.place), "yes" if status.available else "no", status.name or ""]
        + [byte_size(size) if size else "" for size in (status.free_bytes, status.total_bytes)]
        for status in statuses
    ]
    tones = [None if status.available else "warn" for status in statuses]
    yield Table(["place", "available", "name", "free", "total"], rows, ["free", "total"], tones)
    yield from map(Line, reasons_unavailable(statuses))
