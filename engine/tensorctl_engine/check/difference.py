"""Results that are no defects: a framework's docs describe them, or leave them open."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tensorctl_engine.check.case import Status


@dataclass(frozen=True)
class Difference:
    """A behaviour that the framework documents, or a clean refusal. It never excuses a crash."""

    cases: str
    """Globs over case ids, separated by spaces."""
    reason: str
    error: str | None = None
    """A pattern in the error that is excused. Without one, a wrong result is excused instead."""
    status: Status = Status.UNSUPPORTED
    got: str = ""
    """A pattern in the wrong result that is excused, where not just any is."""

    def covers(self, case_id: str, error: str | None, got: str = "") -> bool:
        """Whether it excuses this case, which raised `error`, or else gave the result `got`."""
        if not any(fnmatchcase(case_id, glob) for glob in self.cases.split()):
            return False
        if self.error is None or error is None:
            return self.error is None and error is None and re.search(self.got, got) is not None
        return re.search(self.error, error) is not None


def ids(families: str, operations: str, details: str = "*") -> str:
    """Globs for the cases of listed calls, as functions and as methods.

    `families` and `operations` are names between spaces. `details` is a glob for the rest of an id.
    """
    return " ".join(
        f"{family}/{form}-{details}"
        for family in families.split()
        for name in operations.split()
        for form in (name, f"tensor_{name}", f"tensor_{name}_")
    )


# What every framework's docs leave open about the shipped calls.
LEFT_OPEN_BY_ALL = (
    Difference(
        ids(
            "across precision",
            "linalg_svd linalg_eig linalg_eigh linalg_eigvals linalg_qr svd qr eig eigvals geqrf",
        ),
        "the signs and the order of the factors are not unique",
    ),
    Difference(ids("derivative", "linalg_svd svd"), "the phases of complex factors are not unique"),
    Difference(
        ids("derivative", "cholesky_solve linalg_cholesky_solve cholesky_inverse"),
        "the gradient is for a triangular factor, and this one is full",
    ),
    Difference(
        ids("precision", "group_norm nn_functional_group_norm", "listed-backward-*"),
        "the variance of a group of two loses digits; the docs promise no precision",
        status=Status.WARN,
    ),
    Difference(
        ids("precision", "prod", "listed-backward-*"),
        "the product underflows in float16, and takes its gradient with it",
        status=Status.WARN,
        got="^-?0.0 at",
    ),
    Difference(ids("precision", "spacing"), "its result is a property of the dtype"),
    Difference(
        ids("degenerate", "bincount unique_consecutive", "shape-*"),
        "a length follows the values, and only seems to be constant",
    ),
    Difference(
        ids(
            "degenerate",
            "bincount histogram histogramdd fft_fftn fft_ifftn fft_rfftn fft_irfftn "
            "lstsq linalg_lstsq eigvalsh linalg_eigvalsh",
        ),
        "the dtype is not the usual one, but the docs do not say which it is to be",
        status=Status.WARN,
        got="^dtype",
    ),
)
