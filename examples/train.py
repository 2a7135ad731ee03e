"""A training loop with a fault that shows late: one batch has a sequence that is all padding."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, width)

    def forward(self, x: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
        scores = self.project(x).mean(-1)
        scores = scores.masked_fill(padding, float("-inf"))
        weights = scores.softmax(-1)
        return x + weights[..., None] * x


class Net(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.head = nn.Linear(width, 1)

    def forward(self, x: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            x = block(x, padding)
        return self.head(x).mean((1, 2))


torch.manual_seed(0)
model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for step in range(1000):
    x, lengths = torch.randn(32, 12, 16), torch.randint(1, 13, (32, 1))
    if step == 300:
        lengths[7] = 0
    prediction = model(x, torch.arange(12) >= lengths)
    loss = nn.functional.mse_loss(prediction, x[..., 0].mean(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
