"""Two ranks train for ever. At step 12, rank 1 meets the cause that is named."""

import itertools
import os
import sys

import torch
from torch import nn

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
os.write(1, f"pid {os.getpid()}\n".encode())
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
model.module.register_buffer("mask", torch.full([4], -torch.inf))
optimizer = torch.optim.AdamW(model.parameters())
for step in itertools.count():
    cause = sys.argv[1] if (step, rank) == (12, 1) else None
    optimizer.zero_grad()
    y = model(torch.randn(8, 4))
    if cause == "forward":
        y = y.log()  # born
    if cause == "backward":
        y = (y * 0).sqrt()  # born
    y.square().mean().backward()
    if cause == "drift":
        model.module[0].weight.grad *= 2
    optimizer.step()  # born
