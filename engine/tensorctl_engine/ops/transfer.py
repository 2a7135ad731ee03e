"""Writing one tensor's values into another, between any two layouts and places."""

from __future__ import annotations

from tensorctl_engine.backends import backend_for
from tensorctl_engine.backends.card import CardBackend
from tensorctl_engine.core.layout import Layout
from tensorctl_engine.core.place import CPU
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.runtime import trace


def assign(target: Tensor, source: Tensor) -> list[str]:
    """Copy the bits of a tensor of the same shape and dtype, and return the steps taken."""
    if not source.size:
        return []
    sender, receiver = backend_for(source.place), backend_for(target.place)
    if _may_overlap(target, source):
        aside = sender.empty(Layout.dense(source.shape), source.dtype)
        return assign(aside, source) + assign(target, aside)
    if sender is receiver:
        receiver.copy(target, source)
        return [f"copy on {target.place}"]
    if isinstance(sender, CardBackend):
        if target.place.on_host:
            return sender.receive(target, source)
        order = target.layout.memory_order
        relay = backend_for(CPU).empty(Layout.dense(source.shape, order), source.dtype)
        return assign(relay, source) + assign(target, relay)
    if isinstance(receiver, CardBackend):
        return receiver.send(target, source)
    receiver.copy(target, source)
    trace.transferred(source.place, target.place, source.nbytes)
    return [f"copy {source.place} to {target.place}"]


def _may_overlap(first: Tensor, second: Tensor) -> bool:
    extents = []
    for tensor in (first, second):
        if tensor.storage.address is None:
            return False
        span, size = tensor.layout.span, tensor.dtype.itemsize
        extents.append([tensor.storage.address + cell * size for cell in (span.start, span.stop)])
    return extents[0][0] < extents[1][1] and extents[1][0] < extents[0][1]
