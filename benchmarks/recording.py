"""`record` beside forward hooks and `torch.save`. Run as a script, this is the program recorded."""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch

# The number of layers, and the shape of the input.
JOBS = {
    "60 MB": (12, 64, 4096),
    "1 GB": (48, 256, 4096),
    "4 GB": (192, 256, 4096),
    "20,000 tensors": (4000, 1, 16),
}


def run(folder: Path) -> Iterator[dict[str, str]]:
    from benchmarks.harness import tensorctl, time_process, versus
    from tensorctl.testing import assert_matches

    ours, theirs = folder / "run.safetensors", folder / "run.pt"
    for label, sizes in JOBS.items():
        program = [sys.executable, __file__, *sizes]
        recorded = time_process(tensorctl("record", "-o", ours, "--", *program), writes=ours)
        hooked = time_process([*program, theirs], writes=theirs)
        assert_matches(ours, theirs, exact=True, skip=["input", "output"])
        row = versus(f"record {label}", recorded, {"hooks and torch.save": hooked})
        yield row | {"unrecorded ms": f"{time_process(program).seconds * 1000:.4g}"}


def infer(layers: int, rows: int, width: int, save_to: str | None) -> None:
    """Layers that cost little, so that the cost of recording shows."""
    nn, saved = torch.nn, {}
    blocks = (
        nn.Sequential(nn.LayerNorm(width), nn.GELU(), nn.Dropout(), nn.ReLU(inplace=True))
        for _ in range(layers)
    )
    model = nn.Sequential(*blocks).eval()
    for name, module in list(model.named_modules())[1:] if save_to else ():
        module.register_forward_hook(lambda _, x, y, name=name: saved.update({name: y.clone()}))
    torch.manual_seed(0)
    with torch.no_grad():
        model(torch.randn(rows, width))
    if save_to:
        torch.save(saved, save_to)


if __name__ == "__main__":
    infer(*map(int, sys.argv[1:4]), *sys.argv[4:] or [None])
