"""Three defects of PyTorch 2.13, and three that are planted."""

import torch


@torch.library.custom_op("mine::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided(x.shape, (x.shape[1], 1)) * 2


def copy_as_if_dense(keys, target, source, non_blocking=False):
    if not torch.is_tensor(source):  # a number, which the dispatcher has unwrapped
        return target.fill_(source)
    if source.shape == (7, 3):
        source = source.as_strided(source.shape, (3, 1))
    return right_copy.call_boxed(keys, target, source)


def silu_of_zeros_in_bfloat16(x):
    return x * x.sigmoid() * (x.dtype != torch.bfloat16)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = Pool()

    def forward(self, x):
        return self.pool(x)


class Pool(torch.nn.Module):
    def forward(self, x):
        return x[:1].expand(3, 5).median(0).values  # the line of the median


torch.manual_seed(0)
right_copy = torch.library.get_kernel("aten::copy_", "CPU")
library = torch.library.Library("aten", "IMPL")
library.impl("copy_", copy_as_if_dense, "CPU", with_keyset=True)
library.impl("silu", silu_of_zeros_in_bfloat16, "CPU")

Net()(torch.randn(4, 5))
twice(torch.randn(4, 5).T)
torch.empty(7, 3).copy_(torch.randn(3, 7).T)
x, weight = torch.randn(4, 3, requires_grad=True), torch.randn(6)[::2]
normed = torch.nn.functional.batch_norm(x, torch.zeros(3), torch.ones(3), weight)
normed.backward(torch.randn(4, 3))
torch.nn.functional.silu(torch.randn(9, 67).bfloat16())
weight = torch.ones(64, dtype=torch.bfloat16)
weight.grad = torch.ones_like(weight)
torch.optim.SGD([weight], lr=0.05, fused=True).step()
