"""A short training run for `.ci/gpu` to record, watch and audit: gpu_program.py cpu|gpu [nan]

Where PyTorch has no GPU, as beside the emulated driver, `gpu` runs on the CPU too.
"""

import sys

import torch
from torch import nn

device = "cuda" if sys.argv[1] == "gpu" and torch.cuda.is_available() else "cpu"
print("on", device)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 8)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(4):
    batch, labels = torch.randn(32, 16).to(device).T, torch.randint(8, (16,)).to(device)
    loss = nn.functional.cross_entropy(model(batch), labels)
    if step == 2 and "nan" in sys.argv:
        loss = torch.log(-loss)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
