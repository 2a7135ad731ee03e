"""`diff` and `inspect` on URLs with 50 ms of latency, against downloading first."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.data import noise
from benchmarks.harness import Row, Timing, tensorctl, time_process, versus
from tests.io.loopback import s3_environment
from tests.io.server import serving

LATENCY_SECONDS = 0.05
COMMIT = "a" * 40  # also the name of the folder, and of the bucket
WIDTH, LAYERS, SHARDS = 1024, 32, 2
LAYER = {
    **dict.fromkeys(["q", "k", "v", "o"], (WIDTH, WIDTH)),
    **dict.fromkeys(["gate", "up", "down"], (3 * WIDTH, WIDTH)),
    **dict.fromkeys(["norm1", "norm2"], (WIDTH,)),
}
# Each store's own client, which is given the server's URL and the folder to fill.
DOWNLOADS = {
    "hf://org/name": "import huggingface_hub as h; h.snapshot_download('org/name', local_dir=to)",
    f"s3://{COMMIT}/": f"import s3fs; s3fs.S3FileSystem().get('{COMMIT}/*', to + '/')",
    f"{{url}}/{COMMIT}/": "import subprocess; subprocess.run(['curl', '-sfZ', '--create-dirs', "
    f"url + '/{COMMIT}/model-0000[1-{SHARDS}]-of-{SHARDS:05}.safetensors', "
    "'-o', to + '/#1.safetensors'])",
}


def save_model(folder: Path) -> None:
    """About 1 GB."""
    folder.mkdir()
    for shard in range(SHARDS):
        shapes = {f"embedding{shard}": (32_000, WIDTH)}
        for layer in range(shard, LAYERS, SHARDS):
            shapes |= {f"layers.{layer}.{name}": shape for name, shape in LAYER.items()}
        tensors = {
            name: np.asarray(noise(shape, seed=seed), ml_dtypes.bfloat16)
            for seed, (name, shape) in enumerate(shapes.items())
        }
        save_file(tensors, folder / f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors")


def run(folder: Path) -> Iterator[Row]:
    save_model(model := folder / COMMIT)
    size = sum(path.stat().st_size for path in model.iterdir())
    copy = folder / "copy"
    local = time_process(tensorctl("diff", model, model))
    with serving(folder) as server:
        server.latency = LATENCY_SECONDS
        os.environ |= s3_environment(server.url)
        os.environ |= {"HF_ENDPOINT": server.url, "HF_HOME": str(folder / "hub"), "HF_TOKEN": ""}
        for pattern, download in DOWNLOADS.items():
            url = pattern.format(url=server.url)
            scheme = url.partition(":")[0]
            server.revisions = {"main": COMMIT} if scheme == "hf" else {}

            def forget() -> None:
                shutil.rmtree(copy, ignore_errors=True)
                server.requests.clear()
                server.sent.clear()

            def traffic() -> Row:
                fetched = f"{sum(server.sent) / size:.3f}"
                return {"requests": str(len(server.requests)), "bytes / size": fetched}

            script = f"import sys; url, to = sys.argv[1:]; {download}"
            peer = time_process([sys.executable, "-c", script, server.url, copy], before=forget)
            if sum(path.stat().st_size for path in copy.glob("*.safetensors")) != size:
                raise RuntimeError(f"{download} did not fetch the model")
            both = Timing(peer.seconds + local.seconds, max(peer.mebibytes, local.mebibytes))
            ours = time_process(tensorctl("diff", url, model), before=forget)
            yield versus(f"diff {scheme}://", ours, {"download, then diff": both}) | traffic()
            ours = time_process(tensorctl("inspect", url, "--no-stats"), before=forget)
            yield versus(f"inspect --no-stats {scheme}://", ours, {"download": peer}) | traffic()
