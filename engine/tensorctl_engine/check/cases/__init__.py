"""The families of cases. Each module writes its cases for a target, as products of its tables."""

from collections.abc import Collection, Iterator

from tensorctl_engine.check.case import Case
from tensorctl_engine.check.cases import (
    copy,
    create,
    dlpack,
    empty,
    moveaxis,
    place,
    process,
    reduce,
    view,
)
from tensorctl_engine.check.cases.adapter_keys import check_adapter
from tensorctl_engine.check.framework import Target

FAMILIES = {
    "place": place.cases,
    "create": create.cases,
    "process": process.cases,
    "empty": empty.cases,
    "reduce": reduce.cases,
    "moveaxis": moveaxis.cases,
    "view": view.cases,
    "copy": copy.cases,
    "dlpack": dlpack.cases,
}


def all_cases(target: Target, families: Collection[str] = FAMILIES) -> Iterator[Case]:
    """Those of the `families` with these names."""
    check_adapter(target.framework)
    own = list(target.framework.own_cases(target))
    for family in families:
        yield from FAMILIES[family](target)
        yield from (case for case in own if case.id.startswith(f"{family}/"))
