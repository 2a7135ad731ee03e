"""Makes good.safetensors and bad.safetensors, two recordings. It needs PyTorch."""

from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

from tensorctl.testing import record

HERE = Path(__file__).parent


def block():
    parts = OrderedDict(norm=nn.LayerNorm(16), fc=nn.Linear(16, 16), act=nn.SiLU())
    return nn.Sequential(parts)


torch.manual_seed(0)
model = nn.Sequential(OrderedDict(layers=nn.Sequential(*(block() for _ in range(5)))))
x = torch.randn(2, 16)
with record(model, HERE / "good.safetensors"):
    model(x)
model.layers[3].act = nn.GELU()
with record(model.bfloat16(), HERE / "bad.safetensors"):
    model(x.bfloat16())
