"""What every family has in common, as it writes the cases of one listed call."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorctl_engine.check.calls.scripts import (
    Form,
    Writer,
    agreement,
    fill_new_memory,
    one_agrees,
)
from tensorctl_engine.check.calls.survey import Backward, Subject
from tensorctl_engine.check.case import Case, Question, case_id

NOT_APPLIED = "not_applied"


@dataclass(frozen=True)
class CaseMaker:
    """Makes the cases of one family for one call."""

    family: str
    writer: Writer
    subject: Subject

    def case(
        self,
        question: Question,
        details: Sequence[object],
        form: Form,
        premise: Sequence[str],
        steps: Sequence[str] = (),
        **other_forms: Form,
    ) -> Case:
        """A case whose script defines `form` as `call`, and each other form under its keyword.

        `details` go into its id. The `premise` and the `steps` leave `wanted` and `found`.
        """
        call = self.subject.call
        return Case(
            case_id(self.family, call.operation, *details, call.digest),
            _shared(steps),
            self.verdict(form),
            _shared(self.writer.preamble(form, **other_forms)),
            premise=_shared([fill_new_memory(), form.data, *premise]),
            may_be_slow=form.elements > self.subject.form.elements,
            call=call.text,
            question=question,
            tried=form.described,
        )

    def not_applied(self, reason: str, *details: str) -> Case:
        call = self.subject.call
        name = case_id(self.family, call.operation, NOT_APPLIED, *details, call.digest)
        return Case(name, call=call.text, not_applied=reason)

    def on_other_values(self) -> "CaseMaker":
        """The floor was measured on ordinary ones. Equal rows, for one, may cancel."""
        floor = max(self.subject.floor, self.subject.size)
        return replace(self, subject=replace(self.subject, floor=floor))

    def verdict(self, form: Form) -> tuple[str, ...]:
        subject = self.subject
        if self.writer.simple and not (form.written or form.is_backward):
            rtol = subject.rtol if subject.results[0].inexact else 0
            return one_agrees(rtol, subject.floor, subject.masks)
        return agreement(subject.rtol, subject.floor, subject.masks)

    def run(self, form: Form, function: str = "call", **given: str) -> str:
        """Source for the results of `function` as ndarrays. See `Writer.tensors` for `given`."""
        return f"read({function}({self.writer.tensors(form, **given)}))"

    def gradients(self, backward: Backward, of: Form | None = None, upstream: bool = True) -> Form:
        """The backward pass `of` a form, or of the listed call. Without `upstream`, from ones."""
        gradient = self.subject.results[backward.output] if upstream else None
        output = None if self.writer.simple else backward.output
        return (of or self.subject.form).backward(output, backward.inputs, gradient)


def _shared(lines: Sequence[str]) -> tuple[str, ...]:
    """Tens of thousands of cases are held at once, and most of their lines are alike."""
    return tuple(map(sys.intern, lines))
