"""A real MinIO on the loopback, and a small public model on the hub."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.formats import open_one
from tests.io.loopback import S3_KEY, S3_SECRET, use_s3

pytestmark = pytest.mark.real

PUBLIC_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WEIGHTS = {
    name: np.random.default_rng(seed).random(shape, np.float32)
    for seed, (name, shape) in enumerate({"a": (1500, 1000), "b": (300, 70), "c": (5,)}.items())
}


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    """Its endpoint."""
    if not shutil.which("minio"):
        pytest.skip("needs minio, which conda-forge has as minio-server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    home = tmp_path_factory.mktemp("minio")
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "MINIO_ROOT_USER": S3_KEY,
        "MINIO_ROOT_PASSWORD": S3_SECRET,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command = ["minio", "server", "--quiet", "--address", address, home / "data"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, env=environment) as process:
        try:
            for _ in range(600):
                try:
                    direct.open(f"http://{address}/minio/health/cluster", timeout=5).close()
                    break
                except OSError:
                    assert process.poll() is None
                    time.sleep(0.1)
            yield f"http://{address}"
        finally:
            process.kill()


@pytest.fixture
def bucket(minio, monkeypatch, tmp_path):
    """s3fs on a MinIO whose runs/whole and runs/sharded hold WEIGHTS, as tmp_path/whole does."""
    s3fs = pytest.importorskip("s3fs")
    use_s3(monkeypatch, minio)
    homes = {name: f"model-{n}-of-3.safetensors" for n, name in enumerate(WEIGHTS, 1)}
    for folder in ("whole", "sharded"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "config.json").write_text('{"model_type": "bert"}')
        (tmp_path / folder / "_SUCCESS").touch()
    save_file(WEIGHTS, tmp_path / "whole/model.safetensors")
    for name, shard in homes.items():
        save_file({name: WEIGHTS[name]}, tmp_path / "sharded" / shard)
    index = json.dumps({"weight_map": homes})
    (tmp_path / "sharded/model.safetensors.index.json").write_text(index)
    files = s3fs.S3FileSystem(skip_instance_cache=True)
    if files.exists("runs"):
        files.rm("runs", recursive=True)
    files.mkdir("runs")
    for path in tmp_path.glob("*/*"):
        files.pipe(f"runs/{path.parent.name}/{path.name}", path.read_bytes())
    return files


def test_diff_between_two_folders_of_a_bucket(cli, bucket, tmp_path):
    for expected in ("s3://runs/whole/", "s3://runs/whole", "whole"):
        assert cli("diff", "s3://runs/sharded/", expected, "--exact").code == 0
    wrong = WEIGHTS["a"].copy()
    wrong[1400, 7] = np.nan
    save_file({"a": wrong}, tmp_path / "wrong")
    bucket.pipe("runs/sharded/model-1-of-3.safetensors", (tmp_path / "wrong").read_bytes())
    found = cli("diff", "s3://runs/sharded/", "s3://runs/whole/")
    assert (found.code, "[1400,7]" in found.out) == (1, True)
    bucket.pipe("runs/whole/a b+c%/net.engine", b"\0\1")
    found = cli("inspect", "s3://runs/whole", "--expect", "finite")
    assert (found.code, "a b+c%/net.engine: it is of no known" in found.err) == (2, True)


def test_an_object_that_is_replaced_is_an_error(bucket, tmp_path):
    tensor = open_one("s3://runs/whole::a").tensor
    save_file({**WEIGHTS, "a": WEIGHTS["a"] + 1}, tmp_path / "later")
    bucket.pipe("runs/whole/model.safetensors", (tmp_path / "later").read_bytes())
    with pytest.raises(FileError, match="changed while"):
        tensor.numpy()


def test_what_is_absent_or_refused(cli, bucket, monkeypatch):
    for url, cause in (("s3://runs/absent", "nothing there"), ("s3://absent/a", "NoSuchBucket")):
        found = cli("inspect", url)
        assert (found.code, cause in found.err) == (2, True)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    found = cli("inspect", "s3://runs/whole/", "--debug")
    assert (found.code, "SignatureDoesNotMatch" in found.err) == (2, True)
    assert S3_KEY not in found.err
    assert "a-wrong-secret" not in found.err


def test_a_public_model_reads_as_its_download_does(cli):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.HfApi().model_info(PUBLIC_MODEL, timeout=20)
        path = hub.hf_hub_download(PUBLIC_MODEL, "model.safetensors")
    except Exception as error:  # which kind depends on the library's version
        pytest.skip(f"the hub cannot be reached ({type(error).__name__})")
    truth = load_file(path)
    rows = cli("inspect", f"hf://{PUBLIC_MODEL}", "--json").json["tensors"]
    assert {row["name"]: row["max"] for row in rows} == {n: v.max() for n, v in truth.items()}
    assert cli("diff", f"hf://{PUBLIC_MODEL}/model.safetensors", path, "--exact").code == 0
