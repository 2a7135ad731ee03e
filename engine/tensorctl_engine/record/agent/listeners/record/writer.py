"""Spooling what goes into a model's calls and what comes out, whatever the runtime."""

from __future__ import annotations

import threading
import time
import zlib
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from ... import frameworks
from ...events import Context
from ...frameworks import Values
from ...nests import dotted, leaves
from ...spool import Spool
from .choices import Choices, matched
from .nan import nonfinite_kinds
from .setup import made_with

_FINGERPRINT_PIECES = 16
_FINGERPRINT_PIECE_BYTES = 255
# The count of left-out calls is logged as it grows, in case the process is killed.
_CALLS_LOGGED_AT_ONCE = 16
_SECONDS_BETWEEN_COUNTS = 1


class ModelLike(Protocol):
    number: int
    label: str
    size: int  # how many modules or nodes it has
    calls: Counter[str]


class PlainModel:
    """A model of a runtime that the hooks on modules do not follow."""

    def __init__(self, number: int, label: str, size: int = 0) -> None:
        self.number, self.label, self.size = number, label, size
        self.calls: Counter[str] = Counter()


class Outermost(NamedTuple):
    """A call of a model, or of one of its modules from outside it."""

    model: ModelLike
    name: str  # empty for the model itself
    step: int  # counted from the first that is saved, and so negative before it
    saved: bool


class Writer:
    """A tensor that is saved gets a number, by which later ones name it as their source."""

    def __init__(self, context: Context) -> None:
        self.choices = Choices(**context.settings)
        self.spool = Spool(context.folder, context.framework, context.depth)
        self._context = context
        self._lock = threading.RLock()
        self._notes: set[str] = set()
        self._unsaved_dtypes: set[object] = set()
        self._count = 0
        self._numbers: dict[Hashable, int] = {}  # by fingerprint
        self._outermost_calls: Counter[tuple[int, str]] = Counter()
        self._left_out: Counter[int] = Counter()  # by model
        self._counted_at = 0.0
        self._described = False
        self._kept_kinds: set[str] = set()

    @cached_property
    def _framework(self) -> Any:
        return frameworks.load(self._context.framework)

    def close(self) -> None:
        if self._left_out:
            self._log_left_out()
        self.spool.close()

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self.spool.log(note=text)

    def begin(self, model: ModelLike, name: str = "") -> Outermost | None:
        """Count an outermost call. None if this process is not the one to record."""
        if not self.spool.open or self._is_bystander():
            return None
        with self._lock:
            step = self._outermost_calls[model.number, name] - self.choices.first_step
            self._outermost_calls[model.number, name] += 1
            call = Outermost(model, name, step, 0 <= step < self.choices.steps)
            if call.saved:
                self._describe_setup()
                self.describe(model, began=name)
            elif step > 0:
                self._count_left_out(model)
            elif step == -self.choices.first_step:
                self.spool.log(too_early=True)
        return call

    def _is_bystander(self) -> bool:
        framework, rank = self._framework, self.choices.rank
        if rank is not None:
            return bool(framework.loads_data() or (framework.rank() or 0) != rank)
        supervised = self._context.depth > 0
        return supervised and framework.bystander()

    def describe(self, model: ModelLike, **facts: Any) -> None:
        self.spool.log(model=model.number, label=model.label, size=model.size, **facts)

    def _describe_setup(self) -> None:
        if not self._described:
            self._described = True
            self.spool.log(rank=self._framework.rank())
            self.spool.log(made_with=made_with(self._context.framework))

    def _count_left_out(self, model: ModelLike) -> None:
        self._left_out[model.number] += 1
        is_due = time.monotonic() > self._counted_at + _SECONDS_BETWEEN_COUNTS
        if is_due or self._left_out[model.number] <= _CALLS_LOGGED_AT_ONCE:
            self._log_left_out()

    def _log_left_out(self) -> None:
        self._counted_at = time.monotonic()
        self.spool.log(left_out=list(self._left_out.items()))

    def tensors_in(self, nest: Any, name: str) -> list[tuple[str, Any]]:
        if isinstance(nest, self._framework.Tensor):
            return [(name, nest)]
        return [each for each in leaves(nest, name) if isinstance(each[1], self._framework.Tensor)]

    def wants(self, model: ModelLike, *names: str) -> bool:
        if not (self.choices.only or self.choices.skip):
            return True
        return self.choices.wants(*names, *(dotted(model.label, name) for name in names))

    def save_inputs(
        self, call: Outermost, args: Sequence[Any], kwargs: dict[str, Any], names: Sequence[str]
    ) -> None:
        """`names` are those of the first positional parameters."""
        base = dotted(call.name, "input")
        for at, value in enumerate(args):
            own = base if len(args) == 1 else f"{base}.{at}"
            for name, tensor in self.tensors_in(value, own):
                argument = names[at] if at < len(names) and name == own else None
                self.save(call.model, base, name, tensor, role="input", argument=argument)
        for name, tensor in self.tensors_in(kwargs, base):
            self.save(call.model, base, name, tensor, role="input")

    def save_source(self, model: ModelLike, module: str, tensor: Any) -> list[int]:
        """The number of what a module takes, which is saved unless it has been."""
        if not self.wants(model, module):
            return []
        try:
            values = self._framework.values(tensor)
        except Exception:  # the module's output is what matters, and gets the note
            return []
        known = self._numbers.get(_fingerprint(values))
        return [known or self._log(model, module, f"{module}:input", values, role="layer input")]

    def source_number(self, tensor: Any) -> list[int]:
        """The number of a saved tensor that holds these values, if there is one."""
        try:
            known = self._numbers.get(_fingerprint(self._framework.values(tensor)))
        except Exception:  # saving it gives the reason
            return []
        return [known] if known else []

    def save(
        self, model: ModelLike, module: str, name: str, tensor: Any, **facts: Any
    ) -> int | None:
        """Its number, unless the user left it out."""
        if self.spool.open and self.wants(model, module, name):
            return self.save_unasked(model, module, name, tensor, **facts)
        if (dtype := tensor.dtype) not in self._unsaved_dtypes:
            # Its rounding reaches the tensors that are saved after it.
            self._unsaved_dtypes.add(dtype)
            self.spool.log(unsaved=str(dtype))
        return None

    def save_unasked(
        self, model: ModelLike, module: str, name: str, tensor: Any, **facts: Any
    ) -> int:
        try:
            values = self._framework.values(tensor)
        except Exception as error:
            reason = str(error).partition("\n")[0][:200]
            return self._log(model, module, name, None, reason=reason, **facts)
        return self._log(model, module, name, values, **facts)

    def keep_if_nonfinite(self, call: Outermost, result: Any) -> None:
        """For a call after the saved ones. A mask of -inf must not hide a later overflow."""
        if "NaN" in self._kept_kinds or call.step < 0:
            return
        module = call.name or "output"
        for name, tensor in self.tensors_in(result, module):
            if matched(self.choices.skip, [module, name]):
                continue
            if kinds := nonfinite_kinds(self._context.framework, tensor) - self._kept_kinds:
                self._kept_kinds |= kinds
                numbered = f"{name}#{call.step + 1}"
                facts = {"role": "late nan", "step": call.step}
                self.save_unasked(call.model, module, numbered, tensor, **facts)

    def _log(
        self, model: ModelLike, module: str, name: str, values: Values | None, **facts: Any
    ) -> int:
        with self._lock:
            number = self._count = self._count + 1
        facts = {key: value for key, value in facts.items() if value not in (None, [])}
        facts.update(tensor=name, module=module, of=model.number, number=number)
        if values is None:
            self.spool.log(**facts)
            return number
        if facts.get("role") not in ("operation", "gradient"):
            self._numbers[_fingerprint(values)] = number
        self.spool.log(
            values.data,
            dtype=values.dtype,
            shape=list(values.shape),
            place=values.place,
            strides=list(values.strides),
            **facts,
        )
        return number


def _fingerprint(values: Values) -> Hashable:
    """Identity would miss a change in place, and a copy."""
    data, checksum = values.data, 0
    # An odd step falls in step with no axis.
    step = max(data.nbytes // _FINGERPRINT_PIECES, _FINGERPRINT_PIECE_BYTES) | 1
    for start in range(0, data.nbytes, step):
        checksum = zlib.crc32(data[start : start + _FINGERPRINT_PIECE_BYTES], checksum)
    return values.dtype, tuple(values.shape), checksum
