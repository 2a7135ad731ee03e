"""One call against dense float64 on the CPU. A failure's cause is found by one change at a time."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .calls import Call, mapped
from .inputs import CPU, HALVES, WIDEST, CannotCheckError, Input, Trial
from .misses import SINGLE, TF32, Miss, Reference, Results, least_precise

NOTHING_TO_COMPARE = "its tensors are dense already, and there is no wider kernel to compare with"
VARIES = "its results vary from run to run"
UNKNOWN_CAUSE = "not found: no one change of a layout, the place or the dtype mends it"
DOES_NOT_REPEAT = "not found: the same call on copies is right"
# An error of so many allowances, which a wider dtype mends, may be a long sum's.
IMPRECISE = 10
FEW_VALUES = 4
MAY_USE_TF32 = r"mm|matmul|linear|conv|attention|attn|rnn|lstm|gru|einsum|dist|dot"


class Verdict(NamedTuple):
    status: str
    reference: Trial
    miss: Miss | None = None
    cause: str | None = None
    reason: str | None = None  # why a miss is no defect


class Examination:
    """`framework` is its module in this package."""

    def __init__(self, framework: Any, call: Call) -> None:
        self._framework, self._call = framework, call

    def verdict(self, found: Results | None) -> Verdict:
        """On the results that the program got, or without them on those of a second call."""
        call = self._call
        found = self._run(call.as_made) if found is None else found
        reference = self._reference(found)
        passed = Verdict("pass", reference.trial)
        if not any(got and expected for got, expected in zip(found, reference.results)):
            raise CannotCheckError("it gives no tensor to compare")
        miss = reference.miss(found)
        if miss is None or self._compares_with_a_rounded_number(reference, found):
            return passed
        if reference.miss(self._run(reference.trial)):
            raise CannotCheckError(VARIES)
        if call.checks_gradients and self._slope_sides_with(found, reference, miss):
            return passed
        repeated = reference.miss(self._run(call.as_made))
        shown = repeated or miss
        if name := call.name_of_result(shown.result, len(found)):
            shown = shown._replace(
                got=f"{shown.got} of {name}", expected=f"{shown.expected} of {name}"
            )
        if repeated is None:
            may_overlap = any(each.is_written for each in call.inputs)
            reason = "what it writes may overlap what it reads" if may_overlap else None
            return Verdict(
                "warn" if reason else "fail", reference.trial, shown, DOES_NOT_REPEAT, reason
            )
        mending = (cause for cause, trial in self._changes() if self._is_right(reference, trial))
        reason = self._excuse(reference, found, miss)
        status = "warn" if reason else "fail"
        return Verdict(status, reference.trial, shown, next(mending, UNKNOWN_CAUSE), reason)

    def _run(self, trial: Trial) -> Results:
        results: Results = self._framework.replay(self._call, trial)
        return results

    def _reference(self, found: Results) -> Reference:
        call = self._call
        dtypes = [each.dtype for each in (*call.inputs, *found) if each]
        precision = least_precise(dtypes)
        off_cpu = any(each.place != CPU for each in call.inputs)
        if precision == SINGLE and off_cpu and re.search(MAY_USE_TF32, call.name):
            precision = TF32
        written = [each.array for each in call.inputs if each.is_written]
        before = dict(enumerate(written, len(found) - len(written)))
        problem = NOTHING_TO_COMPARE
        for trial in self._reference_trials(dtypes):
            try:
                return Reference(self._run, trial, precision, before, call.habits.has_ties)
            except Exception as error:
                if trial.dtype is None:
                    problem = f"it does not run on dense copies ({type(error).__name__})"
        raise CannotCheckError(problem)

    def _reference_trials(self, dtypes: list[str]) -> Iterator[Trial]:
        """The best first. One that is the very call that was made would agree with anything."""
        call, dense = self._call, self._call.as_made.dense()
        has_views = any(each.is_view for each in call.inputs)
        if not call.habits.keeps_dtype:
            wide = dense.moved_to_cpu().widened()
            if self._framework.has_frozen_inputs(call):
                yield wide.unfrozen()
            is_narrow = any(WIDEST.get(dtype, dtype) != dtype for dtype in dtypes)
            if has_views or is_narrow or self._framework.leaves_the_cpu(call):
                yield wide
        if has_views:
            yield dense

    def _is_right(self, reference: Reference, trial: Trial) -> bool:
        try:
            return reference.miss(self._run(trial)) is None
        except Exception:
            return False

    def _changes(self) -> Iterator[tuple[str, Trial]]:
        """Each with what it would show, were it to mend the call."""
        call, made = self._call, self._call.as_made
        views = [each for each in call.inputs if each.is_view]
        for view in views:
            yield f"the layout: right with {_copied(view)}", made.with_input(view, view.dense())
        if len(views) > 1:
            yield f"the layout: right with {' and '.join(map(_copied, views))}", made.dense()
        for frozen in filter(call.is_frozen, call.inputs):
            thawed = made.with_input(frozen, frozen._replace(learns=True))
            yield f"a frozen input: right with {frozen.name}.stop_gradient = False", thawed
        if self._framework.has_frozen_inputs(call):
            yield "a frozen input: right when every input gets a gradient", made.unfrozen()
        if call.habits.keeps_dtype:
            return
        if self._framework.leaves_the_cpu(call):
            yield "the place: right on the CPU", made.moved_to_cpu()
        if any(each.dtype in HALVES for each in call.inputs):
            yield "the dtype: right in float32", made.widened("float32")
        yield "the dtype: right in float64", made.widened()

    def _excuse(self, reference: Reference, found: Results, miss: Miss) -> str | None:
        call = self._call
        if call.habits.overwrites and self._writes_a_cell_twice(reference, found, miss):
            return "an index may occur twice, and then any of its values may be kept"
        in_half = any(each and each.dtype == "float16" for each in (*call.inputs, *found))
        overflows = miss.overflows and in_half
        # Ten allowances of bfloat16 are more than the whole result.
        excess = np.inf if miss.is_gross else miss.excess
        if call.habits.keeps_dtype:
            return "another layout may only round otherwise" if excess < IMPRECISE / 3 else None
        may_be_rounding = overflows or excess < IMPRECISE or _normalises_few_values(call)
        if may_be_rounding and self._is_right(reference, call.as_made.widened()):
            return "a step on the way overflows" if overflows else "it may only lose precision"
        return None

    def _writes_a_cell_twice(self, reference: Reference, found: Results, miss: Miss) -> bool:
        target, *others = self._call.inputs
        got, expected = found[miss.result], reference.results[miss.result]
        if not (got and expected and got.array.shape == target.array.shape):
            return False
        differ = ~np.isclose(got.array, expected.array, rtol=0.01, equal_nan=True)
        both_wrote = (got.array != target.array) & (expected.array != target.array)
        indices = [each.array for each in others if "int" in each.dtype]
        repeats = all(np.unique(each).size < each.size for each in indices)
        return bool(indices and repeats and both_wrote[differ].all())

    def _compares_with_a_rounded_number(self, reference: Reference, found: Results) -> bool:
        """`x == 0.1` is true of float32's 0.1: the number is rounded to the tensor's dtype."""
        call = self._call
        narrow = next((each.dtype for each in call.inputs if each.dtype in WIDEST), None)
        if not narrow or any(each and each.dtype != "bool" for each in found):
            return False

        def rounded(leaf: Any) -> Any:
            return self._framework.rounded(leaf, narrow) if type(leaf) is float else leaf

        def with_rounded_scalar(tensor: Input) -> Input:
            if tensor.array.ndim or tensor.array.dtype.kind != "f":
                return tensor
            return tensor._replace(array=np.array(rounded(float(tensor.array))))

        arguments = [(name, mapped(value, rounded)) for name, value in call.arguments]
        trial = reference.trial.each(with_rounded_scalar)
        results = self._framework.replay(call._replace(arguments=arguments), trial)
        return all(a and np.array_equal(a.array, b.array) for a, b in zip(found, results))

    def _slope_sides_with(self, found: Results, reference: Reference, miss: Miss) -> bool:
        """Either of two gradients may be the wrong one, so a finite difference decides."""
        got, expected = found[miss.result], reference.results[miss.result]
        if not (got and expected and miss.at is not None and reference.trial.dtype):
            return False
        learning = [at for at, each in enumerate(self._call.inputs) if each.learns]
        tensor = reference.trial.inputs[learning[miss.result]]
        step = 1e-6 * max(1, abs(tensor.array[miss.at]))

        def loss(change: float) -> float:
            array = tensor.array.astype(tensor.dtype)
            array[miss.at] += change
            trial = reference.trial.with_input(tensor, tensor._replace(array=array))
            return float(self._framework.loss(self._call, trial))

        slope = (loss(step) - loss(-step)) / (2 * step)
        return bool(abs(got.array[miss.at].real - slope) <= miss.allowed)


def _normalises_few_values(call: Call) -> bool:
    """Two close values give 1 and -1 however they are nudged, unless their mean is rounded."""
    array = call.inputs[0].array
    if "_norm" not in call.name or array.ndim < 2:
        return False
    count = array.size // array.shape[1] if "batch" in call.name else array.shape[-1]
    return bool(count <= FEW_VALUES)


def _copied(view: Input) -> str:
    return f"{view.name}.contiguous()" if view.strides else f"{view.name}.clone()"
