"""A small network in either framework: python network.py torch|paddle [WORD...]

`bf16` and `noisy` add rounding noise, `wrong=N` and `overflow=N` plant a fault in one block, and
`train`, `loader`, `compiled` and `scripted` change how it runs.
"""

import importlib
import sys

import numpy as np

name, *words = sys.argv[1:]
options = dict(word.partition("=")[::2] for word in words)
framework = importlib.import_module(name)
nn, is_torch = framework.nn, name == "torch"
Module = nn.Module if is_torch else nn.Layer
tensor = framework.tensor if is_torch else framework.to_tensor
random = np.random.default_rng(0)


def convolution(inputs, offset=0.0):
    layer = (nn.Conv2d if is_torch else nn.Conv2D)(inputs, 8, 3, padding=1)
    for parameter in (layer.weight, layer.bias):
        values = tensor((random.normal(size=parameter.shape) / 8 + offset).astype("float32"))
        parameter.data.copy_(values) if is_torch else parameter.set_value(values)
    return layer


class Block(Module):
    def __init__(self, number):
        super().__init__()
        self.conv = convolution(8, 3e38 if options.get("overflow") == str(number) else 0)
        relu = nn.ReLU(inplace=True) if is_torch else nn.ReLU()
        self.act = nn.GELU() if options.get("wrong") == str(number) else relu

    def forward(self, x):
        return self.act(self.conv(x))


class Network(Module):
    def __init__(self):
        super().__init__()
        self.stem = convolution(3)
        self.blocks = nn.Sequential(*map(Block, range(6)))

    def forward(self, x):
        return self.blocks(self.stem(x)).transpose(*([2, 3] if is_torch else [[0, 1, 3, 2]]))


class Images((framework.utils.data if is_torch else framework.io).Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return nn.Tanh()(tensor(images[index])).numpy()


images = random.normal(size=(2, 3, 12, 12)).astype("float32")
model, x = Network(), tensor(np.nextafter(images, 9) if "noisy" in options else images)
(framework.manual_seed if is_torch else framework.seed)(0)
if "loader" in options:
    loader = (framework.utils.data if is_torch else framework.io).DataLoader
    (x,) = list(loader(Images(), batch_size=2, num_workers=1))
if "bf16" in options and is_torch:
    model, x = model.bfloat16(), x.bfloat16()
elif "bf16" in options:  # Paddle has no such kernels on a CPU, so each layer's result is rounded
    for layer in (each for each in model.sublayers() if not each.sublayers()):
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0].astype("float32"))
        layer.register_forward_post_hook(lambda _, inputs, result: result.astype("bfloat16"))
if "compiled" in options and is_torch:
    model.blocks = framework.compile(model.blocks, backend="eager")
elif "compiled" in options:
    model.blocks = framework.jit.to_static(model.blocks)
if "scripted" in options:
    model.blocks = framework.jit.script(model.blocks)
if __name__ == "__main__":
    y = model(x)
    y = y.float() if is_torch else y.astype("float32")
    if "train" in options:
        (y * y).sum().backward()
    print(y.sum().item(), framework.rand([1]).item())
