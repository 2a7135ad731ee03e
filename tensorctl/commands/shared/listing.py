"""--sort and --top, which change what is listed and never what is judged."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from tensorctl.options.declare import LISTING, Option
from tensorctl.output.fields import Field, Indices, Unknown
from tensorctl.output.report import Fields, Types
from tensorctl_engine.core.errors import UsageError


@dataclass
class Order:
    sort: Annotated[
        str | None,
        Option("--sort", metavar="FIELD", section=LISTING, help="List the largest first."),
    ] = None
    top: Annotated[
        int | None,
        Option("--top", metavar="N", min=1, section=LISTING, help="List only the first N."),
    ] = None

    def field(self, types: Types) -> Field | None:
        """Call it before the work, too, so that a misspelling costs no wait."""
        if self.sort is None:
            return None
        field = Field.named(self.sort.strip(), types, types)
        if isinstance(field.type, list | dict) or field.path == "values":
            raise UsageError(f"--sort needs one value for each row, and '{field.path}' has several")
        return field

    def sorted(self, positions: Iterable[int], rows: Sequence[Fields], types: Types) -> list[int]:
        """Numbers from the largest down, then words in their natural order, then nulls."""
        if (field := self.field(types)) is None:
            return list(positions)

        def rank(at: int) -> tuple[Any, ...]:
            value = field.value_in(rows[at], {})
            if value is None or isinstance(value, Unknown):
                return (3,)
            if field.path == "rel_l2" and value == math.inf:
                value = math.ulp(0)  # EXPECTED is all zeros, as a new bias is; that ranks nothing
            value = math.prod(value) if field.type is Indices else value
            if isinstance(value, int | float | complex):
                return (0,) if value != value else (1, -value.real)
            return 2, re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(value))

        return sorted(positions, key=rank)
