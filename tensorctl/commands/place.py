"""tensorctl place: list, compare and require places."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from tensorctl.output.report import Line, Report, Section, Table
from tensorctl.output.text import byte_size
from tensorctl.wiring import command, new_app
from tensorctl_engine.core.errors import PlaceUnavailableError
from tensorctl_engine.core.place import Place

if TYPE_CHECKING:
    from tensorctl_engine.ops.probe import PlaceStatus

app = new_app(
    """List, compare and require places.

    \b
    Example:
      tensorctl place require gpu:0 && ./run-gpu-tests
    """
)


@command(app, "list")
def list_places() -> Report:
    """List the places, each tried with a small calculation.

    \b
    Example:
      tensorctl place list --get place,available
    """
    from tensorctl_engine.ops.probe import probe_places

    return _report(probe_places(), {})


@command(app, "compare")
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
        {"a": first, "b": second, "equal": equal}, lambda: [line], verdicts={"equal": equal}
    )


@command(app, "require")
def require(
    places: Annotated[list[str], Argument(metavar="PLACE...", help="The places that must work.")],
) -> Report:
    """Exit 0 if these places work, 1 if there is no such card, 2 if it cannot be used.

    \b
    Example:
      tensorctl place require cpu sim:0
    """
    from tensorctl_engine.ops.probe import probe

    statuses = [probe(place) for place in [Place.parse(text) for text in places]]
    for status in statuses:
        if status.broken:
            raise PlaceUnavailableError(str(status.reason))
    return _report(statuses, {"available": all(status.available for status in statuses)})


def _report(statuses: "Sequence[PlaceStatus]", verdicts: dict[str, bool]) -> Report:
    keys = ("place", "available", "reason", "name", "total_bytes", "free_bytes")
    rows = [{key: getattr(status, key) for key in keys} for status in statuses]
    return Report({"places": rows}, lambda: _sections(statuses), "places", verdicts)


def _sections(statuses: "Sequence[PlaceStatus]") -> Iterator[Section]:
    rows = [
        [str(status.place), "yes" if status.available else "no", status.name or ""]
        + [byte_size(size) if size else "" for size in (status.free_bytes, status.total_bytes)]
        for status in statuses
    ]
    tones = [None if status.available else "warn" for status in statuses]
    yield Table(["place", "available", "name", "free", "total"], rows, ["free", "total"], tones)
    yield from (Line(status.reason) for status in statuses if status.reason)
