"""Trains a transformer layer with dropout and a data loader, and prints all that came of it."""

import hashlib
import importlib
import sys

import numpy as np

fw = importlib.import_module(sys.argv[1])
data = list(np.random.default_rng(0).normal(size=(8, 5, 16)).astype("float32"))
if sys.argv[1] == "torch":
    fw.manual_seed(0)
    model = fw.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    optimizer = fw.optim.AdamW(model.parameters())
    loader = fw.utils.data.DataLoader(data, 2, shuffle=True, num_workers=1)
    clear = optimizer.zero_grad
else:
    fw.seed(1)
    model = fw.nn.TransformerEncoderLayer(16, 2, 32)
    optimizer = fw.optimizer.AdamW(parameters=model.parameters())
    loader = fw.to_tensor(np.array(data)).split(4)
    clear = optimizer.clear_grad

for batch in loader:
    clear()
    turned = model(batch).mT if sys.argv[1] == "torch" else model(batch).transpose([0, 2, 1])
    print(turned.is_contiguous())
    loss = (turned[:, 1:] ** 2).mean()
    loss.backward()
    optimizer.step()
    print(loss.item(), file=sys.stderr)
model.eval()
with fw.no_grad():
    results = [model(batch), *model.parameters(), fw.rand([3])]
print(hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in results)).hexdigest())
