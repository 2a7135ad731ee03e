"""A training step under `watch`, beside `detect_anomaly` and transformers' debugger.

The plain step and each other one take turns in one process, so that all meet the same machine.
Run as a script, this is the long program whose memory is measured.
"""

import contextlib
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

_TURNS = 15
_LONG_RUN = 10_000


def _jobs() -> dict[str, Callable[[], tuple[Any, dict[str, Any]]]]:
    """Each makes a model with random weights, and a batch."""
    import transformers as hf

    def text(model: Any, rows: int = 8) -> tuple[Any, dict[str, Any]]:
        tokens = torch.randint(4096, (rows, 128))
        return model, {"input_ids": tokens, "labels": tokens}

    def images(model: Any) -> tuple[Any, dict[str, Any]]:
        return model, {"pixel_values": torch.randn(8, 3, 112, 112), "labels": torch.arange(8) % 2}

    sizes = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 1024}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 4}
    gpt2 = hf.GPT2Config(vocab_size=4096, n_embd=256, n_layer=4, n_head=4)
    resnet = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    return {
        "a narrow GPT-2": lambda: text(hf.GPT2LMHeadModel(gpt2)),
        "DistilGPT-2": lambda: text(hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6)), rows=2),
        "a narrow Llama": lambda: text(hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))),
        "ResNet-18": lambda: images(hf.ResNetForImageClassification(resnet)),
    }


@contextlib.contextmanager
def _debugger(model: Any) -> Iterator[None]:
    from transformers.debug_utils import DebugUnderflowOverflow

    DebugUnderflowOverflow(model)
    yield
    for module in model.modules():  # it has no way to be removed
        module._forward_hooks.clear()


def ratios(
    model: Any, batch: dict[str, Any], clock: Callable[[], float] = time.perf_counter
) -> dict[str, str]:
    from tensorctl.testing import watch

    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4)

    def step() -> float:
        started = clock()
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
        return clock() - started

    ways: dict[str, Callable[[], Any]] = {
        "plain": contextlib.nullcontext,
        "watch": watch,
        "detect_anomaly": torch.autograd.detect_anomaly,
        "DebugUnderflowOverflow": lambda: _debugger(model),
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(_TURNS):
        for name, way in ways.items():
            with warnings.catch_warnings(action="ignore"), way():
                step()  # the first one also looks at the weights
                seconds[name].append(step())
    plain = min(seconds.pop("plain"))
    row = {"plain ms": f"{plain * 1000:.0f}"}
    for name, times in seconds.items():
        row[f"{name} / plain"] = f"{min(times) / plain:.2f}"
    return row


def run(folder: Path) -> Iterator[dict[str, str]]:
    from benchmarks.harness import tensorctl

    for label, make in _jobs().items():
        yield {"job": f"watch a step of {label}", **ratios(*make())}
    command = [str(word) for word in tensorctl("watch", "--", sys.executable, __file__)]
    early, late = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    yield {"job": f"watch {_LONG_RUN:,} steps", "MiB at 2,000": early, "MiB at the end": late}


def train_for_long() -> None:
    """With a mask, a dropped NaN and a new module at each step."""
    nn = torch.nn
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(1, _LONG_RUN + 1):
        x = torch.randn(8, 8)
        scores = model(torch.where(x > 0, x.log(), x)).masked_fill(torch.eye(8) > 0, -torch.inf)
        optimizer.zero_grad()
        nn.MSELoss()(scores.softmax(-1), x).backward()
        optimizer.step()
        if step in (2000, _LONG_RUN):
            print(f"{psutil.Process().memory_info().rss / 2**20:.1f}")


if __name__ == "__main__":
    train_for_long()
