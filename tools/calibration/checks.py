"""The shares by which `audit` and the value families of `check` let a result be off. Needs torch.

For each dtype, healthy kernels are held against float64, and so are faulty ones. A share has to
lie above the first and below the second. This is before the second look at a large error, which
only ever excuses.
"""

from collections.abc import Callable
from typing import Any

import torch
from tabulate import tabulate
from torch.nn import functional

from tensorctl_engine.check.calls.scripts import TOLERANCES
from tensorctl_engine.record.agent.listeners.audit.misses import PRECISIONS

Kernel = Callable[[Any], Any]
SHAPES = [(4, 17), (33, 64), (8, 1025), (4, 4099)]
HEALTHY: list[Kernel] = [
    lambda x: x @ x.T,
    lambda x: x.sum(-1),
    lambda x: x.abs().mean(0),
    lambda x: x.cumsum(-1),
    lambda x: x.var(-1),
    lambda x: x.softmax(-1),
    lambda x: x.logsumexp(-1),
    lambda x: functional.layer_norm(x, x.shape[-1:]),
    lambda x: functional.gelu(x),
    lambda x: functional.scaled_dot_product_attention(*[x.T[None, None, :64]] * 3),
]
# Each is given a right result, and spoils it.
FAULTS: list[Kernel] = [
    lambda y: y.flatten().roll(1).reshape(y.shape),
    lambda y: y * 0.9,
    lambda y: y * (torch.arange(y.numel()).reshape(y.shape) < y.numel() * 7 // 8),
]


def share_off(got: Any, expected: Any) -> float:
    return float((got.double() - expected).abs().max() / expected.abs().max())


def main() -> None:
    torch.manual_seed(0)
    rows = []
    for dtype in ("float32", "float16", "bfloat16"):
        inputs = [torch.randn(shape).to(getattr(torch, dtype)) for shape in SHAPES * 5]
        pairs = [(kernel(x), kernel(x.double())) for kernel in HEALTHY for x in inputs]
        healthy = [share_off(*pair) for pair in pairs]
        faulty = [share_off(fault(got), expected) for got, expected in pairs for fault in FAULTS]
        for command, limit in (("audit", PRECISIONS[dtype].share), ("check", TOLERANCES[dtype])):
            rows.append(
                {
                    "limit": f"{command}, {dtype}",
                    "share": limit,
                    "worst healthy": f"{max(healthy):.1e}",
                    "false alarms": f"{sum(each > limit for each in healthy)} of {len(healthy)}",
                    "misses": f"{sum(each <= limit for each in faulty)} of {len(faulty)}",
                }
            )
    print(tabulate(rows, "keys"))
