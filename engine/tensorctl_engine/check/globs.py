"""Choosing cases by globs over their ids."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase


def matches(case_id: str, glob: str) -> bool:
    """A family's bare name stands for all of its cases."""
    glob = glob.strip().lower()
    return fnmatchcase(case_id, glob) or case_id.startswith(f"{glob}/")


def may_match(globs: Sequence[str], family: str, operation: str = "") -> bool:
    """Whether a glob might match an id of this family and operation. It spares the others."""

    def fits(glob: str, start: str) -> bool:
        literal = re.split(r"[*?[]", glob)[0]
        return start.startswith(literal) or literal.startswith(start)

    name = f"{operation}-" if operation else ""
    halves = (glob.strip().lower().partition("/") for glob in globs)
    return not globs or any(
        fits(start, f"{family}/") and fits(rest, name) for start, _, rest in halves
    )
