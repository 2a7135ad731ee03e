"""Ties, cancellation, masks, odd layouts and random numbers. It prints a digest of all results."""

import hashlib

import torch
from torch import nn
from torch.nn import functional


def elementary(x):
    zeros, small = x.relu(), torch.randint(4, x.shape)
    for tied in (zeros, zeros.T, small.T, zeros.masked_fill(small == 0, -torch.inf)):
        yield from (tied.argmax(0), *tied.topk(5, largest=False), *tied.sort(), *tied.median(0))
    yield from ((x - x.mean(1, keepdim=True)).sum(1), x.clone().fill_(0.1) == 0.1, (x * 7).floor())
    yield from (x % 0.3, (x * 100).sin(), (x * 50).exp(), x.log(), 1 / zeros, x.cumsum(1), x[:0])
    yield from (x.clone().scatter_(1, small, x * 2), torch.empty_like(x).T.copy_(x.T), x.unique())
    yield torch.where(x > 0, x, torch.finfo(x.dtype).min).softmax(1)


def convolutions(dtype, layout):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2)),
        *(nn.GroupNorm(2, 8).requires_grad_(False), nn.Upsample(scale_factor=1.7), nn.Dropout()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(8), nn.LayerNorm(8)),
    ).to(dtype, memory_format=layout)
    images = torch.randn(2, 3, 12, 12).to(dtype, memory_format=layout)
    functional.cross_entropy(model(images), torch.tensor([0, 1])).backward()
    torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-4).step()
    with torch.inference_mode():
        yield model.eval()(images)
    yield from model.state_dict().values()


torch.manual_seed(0)
digest = hashlib.sha256()
for dtype in (torch.float32, torch.bfloat16, torch.float16):
    results = [*elementary(torch.randn(33, 70).to(dtype)), torch.rand(3)]
    for layout in (torch.contiguous_format, torch.channels_last):
        results += convolutions(dtype, layout)
    digest.update(str([each.tolist() for each in results]).encode())
print(digest.hexdigest())
