"""Classic faults of a kernel. Each is its own right twin when `bug` is false."""

import torch


def ignores_strides(x, bug):
    is_misread = bug and 0 not in x.stride()
    return (x.as_strided(x.shape, torch.empty(x.shape).stride()) if is_misread else x) * 2


def ignores_offset(x, bug):
    return (x.as_strided(x.shape, x.stride(), 0) if bug else x) * 2


def never_zeroes(x, bug):
    return (torch.empty if bug else torch.zeros)(x.shape[1:], dtype=x.dtype) + x.sum(0)


def spoils_input(x, bug):
    return (x.detach() if bug else x.clone()).mul_(2)


def skips_tail(x, bug):
    done = x.numel() // 64 * 64 if bug else x.numel()
    flat = x.reshape(-1)
    return torch.cat([flat[:done].tanh(), flat[done:]]).reshape(x.shape)


def adds_in_bfloat16(x, bug):
    total = torch.zeros(x.shape[:-1], dtype=x.dtype if bug else torch.float64)
    for block in x.split(4, -1):
        total = total + block.sum(-1)
    return total.to(x.dtype)


def online_softmax(x, bug):
    largest, total = x[..., :1], 0
    for tile in x.split(1024, -1):
        before, largest = largest, torch.maximum(largest, tile.amax(-1, keepdim=True))
        total = total if bug else total * (before - largest).exp()
        total = total + (tile - largest).exp().sum(-1, keepdim=True)
    return (x - largest).exp() / total


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(context, x, bug):
        gate = x.float().sigmoid()
        context.slope = gate if bug else gate + x * gate * (1 - gate)
        return (x.float() * gate).to(x.dtype)

    @staticmethod
    def backward(context, upstream):
        return (upstream * context.slope).to(upstream.dtype), None


class FusedAdd(torch.autograd.Function):
    """Its second result is the residual stream."""

    @staticmethod
    def forward(context, x, y, bug):
        context.bug = bug
        return (x + y) * 2, x + y

    @staticmethod
    def backward(context, first, second):
        both = first * 2 + (0 if context.bug else second)
        return both, both, None


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(context, x, bug):
        context.bug = bug
        return x * 2

    @staticmethod
    def backward(context, upstream):
        return (upstream if context.bug else upstream.clone()).mul_(2), None


class NoBackward(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 2)
    backward = staticmethod(lambda context, upstream: None)
