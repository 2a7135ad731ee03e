"""Treating many small tensors as the rows of one array, so that one NumPy call serves them all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from tensorctl_engine.analysis.schedule import run_jobs
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.workspace import Array, Workspace
from tensorctl_engine.runtime.parallel import batched

Result = TypeVar("Result")

_LARGEST_ROW = 1 << 14
_STACK_ELEMENTS = 1 << 17


def run_stacked(
    work: Callable[[list[int]], Sequence[Result]],
    jobs: Sequence[Sequence[Tensor]],
    kind_of: Callable[[int], Hashable],
    label: str,
) -> list[Result]:
    """`run_jobs`, with `work` given a list of jobs: one, or several small ones that are alike.

    Jobs are alike when their tensors have the same dtypes and shapes, and `kind_of` agrees.
    """
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for at, job in enumerate(jobs):
        alike[kind_of(at), *[(tensor.dtype.name, tensor.layout.shape) for tensor in job]].append(at)
    groups: list[list[int]] = []
    for members in alike.values():
        size = max((tensor.size for tensor in jobs[members[0]]), default=0)
        groups += batched(members, _STACK_ELEMENTS // size if 0 < size <= _LARGEST_ROW else 1)
    tensors = [[tensor for at in group for tensor in jobs[at]] for group in groups]
    results: dict[int, Result] = {}
    outcomes = run_jobs(lambda at: work(groups[at]), tensors, label)
    for group, found in zip(groups, outcomes, strict=True):
        results.update(zip(group, found, strict=True))
    return [results[at] for at in range(len(jobs))]


def read_stack(tensors: Sequence[Tensor], workspace: Workspace) -> Array:
    """The tensors along a new first axis."""
    stack = workspace.take((len(tensors), *tensors[0].shape), tensors[0].dtype.numpy)
    for at, tensor in enumerate(tensors):
        with workspace:
            stack[at] = tensor.read(None, workspace)
    return stack
