"""What a sweep finds that each framework's docs describe, or leave open."""

from tensorctl_engine.check.case import Status
from tensorctl_engine.check.framework import Difference


def ids(rule: str, operations: str, details: str = "*") -> str:
    """Globs for the cases of these operations, as functions and as methods."""
    forms = (
        form for name in operations.split() for form in (name, f"tensor_{name}", f"tensor_{name}_")
    )
    return " ".join(f"{rule}/{form}-{details}" for form in forms)


OWN_CALLS = [
    Difference(
        "gradient/*-dense-*",
        "its backward raises an error on ordinary tensors, so no gradient was checked",
        "^(?!ValueError: the result has no gradient)",
        Status.WARN,
    ),
]
# Each place has its own library for these.
FACTORISATIONS = Difference(
    ids(
        "across",
        "linalg_svd linalg_eig linalg_eigh linalg_eigvals linalg_qr svd qr eig eigvals geqrf",
    ),
    "the signs and the order of the factors are not unique",
)
UNUSUAL_DTYPE = Difference(
    ids(
        "degenerate",
        "bincount histogram histogramdd fft_fftn fft_ifftn fft_rfftn fft_irfftn "
        "lstsq linalg_lstsq eigvalsh linalg_eigvalsh",
    ),
    "the dtype is not the usual one, but the docs do not say which it is to be",
    status=Status.WARN,
    got="^dtype",
)
NUMPY = [
    Difference(
        ids("out", "dot linalg_multi_dot"), "out has to be C-contiguous", "(?i)C-Array|C-contiguous"
    ),
    UNUSUAL_DTYPE,
]
CUPY = [
    *NUMPY,
    FACTORISATIONS,
    Difference(
        ids("strided", "interp"),
        "it refuses an x that is not contiguous, which its docs do not say",
        "Non-C-contiguous x is currently not supported",
        Status.WARN,
    ),
]
JAX = [FACTORISATIONS, UNUSUAL_DTYPE]
PADDLE = [
    FACTORISATIONS,
    UNUSUAL_DTYPE,
    Difference(
        ids("*", "as_complex"),
        "it refuses a last axis that is not contiguous, which its docs do not say",
        "Expected the stride of last dimension",
        Status.WARN,
    ),
    Difference(
        ids("out", "acos acosh asin atanh sinh sqrt", "dense-*")
        + " "
        + ids("out", "diagonal linalg_diagonal index_put"),
        "out is accepted and not written, but the docs do not list it",
        status=Status.WARN,
    ),
    Difference(
        ids("out", "nonzero", "dense-*"),
        "out is not written with as_tuple, where the docs ask for one tensor",
        status=Status.WARN,
    ),
    Difference(
        ids("position", "logit rsqrt", "subnormal-*"),
        "a long tensor's subnormals are rounded away; the docs do not promise to keep them",
        status=Status.WARN,
    ),
    Difference(
        ids("degenerate", "linalg_cond", "empty-*"),
        "the dtype of an empty result differs for complex input, which the docs do not offer",
        status=Status.WARN,
        got="^dtype",
    ),
]
TORCH = [
    FACTORISATIONS,
    UNUSUAL_DTYPE,
    Difference(
        ids("out", "nn_functional_gelu nn_functional_avg_pool3d"),
        "out is written as if it were dense, but the docs do not list it",
        status=Status.WARN,
    ),
    Difference(
        ids("out", "nn_functional_linear"),
        "a transposed out is refused, but the docs do not list out",
        "must match the size of tensor",
        Status.WARN,
    ),
    Difference(
        ids("position", "fmod remainder", "subnormal-x1-*"),
        "the quotient overflows; the docs warn that a result may then overflow too",
        status=Status.WARN,
    ),
    Difference(
        ids("gradient", "median nanmedian", "broadcast-x0-*"),
        "the values tie, and the docs warn that any of them may then get the gradient",
        status=Status.WARN,
    ),
]
