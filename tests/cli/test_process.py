"""What only a real process shows: pipes, signals, terminals, memory, and what gets imported."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests import oracles

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's terminals and limits")

COMMAND = [sys.executable, "-m", "tensorctl"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shell(script, **environment):
    prelude = f'set -o pipefail; tensorctl() {{ "{sys.executable}" -m tensorctl "$@"; }}; '
    return subprocess.run(
        ["bash", "-c", prelude + script],
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        env=os.environ | environment,
        timeout=60,
    )


def on_terminal(*arguments, **environment):
    import pty
    import termios

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, 80))
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | environment
    with subprocess.Popen([*COMMAND, *arguments], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        printed = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 65536):
                printed += chunk
    os.close(ours)
    return printed.decode()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_travel_through_pipes(dtype):
    done = shell(
        f"tensorctl create --shape 2,3 --dtype {dtype} --place sim -o - "
        "| tensorctl moveaxis - --source 0 --destination 1 -o - "
        "| tensorctl reduce - --op sum --axis 1 --against sim --get dtype,values"
    )
    assert (done.returncode, done.stdout) == (0, f"{dtype}\t3.0,5.0,7.0\n")


def test_a_failure_upstream_is_no_answer_downstream():
    done = shell("set +o pipefail; tensorctl create --expect shape=1 -o - | tensorctl inspect -")
    assert (done.returncode, "empty" in done.stderr) == (2, True)
    cut = shell("tensorctl create --shape 99 -o - | head -c 200 | tensorctl reduce - --json")
    assert "cut off" in json.loads(cut.stdout)["error"]["message"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [("place compare cpu cpu", 0), ("place compare cpu gpu", 1), ("create --shape 9 -o -", 141)],
)
def test_a_closed_pipe_ends_the_run_quietly(arguments, code):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, *arguments.split()], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (code, b"")


@pytest.mark.parametrize("arguments", ["place compare cpu cpu", "completion bash", "--version"])
def test_a_report_that_cannot_be_written_is_no_answer(arguments):
    assert shell(f"tensorctl {arguments} > /dev/full").returncode == 2


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("output", ["-o -", "--json"])
def test_output_that_is_cut_short_is_no_answer(unbuffered, output):
    line = f"ulimit -f 1; tensorctl create --shape 999 {output} > cut"
    assert shell(line, PYTHONUNBUFFERED=unbuffered).returncode == 2


def test_the_overview_says_what_the_tool_is_for(cli):
    assert "Exit codes" in cli("--help").out


def test_closed_streams_give_no_false_verdict():
    assert shell("tensorctl create >&-").returncode == 2
    assert json.loads(shell("tensorctl create --json 2>&-").stdout)["ok"]


def test_no_answer_leaves_no_file():
    done = shell("tensorctl create --shape 9 -o x.npy > /dev/full")
    assert (done.returncode, "cannot write the report" in done.stderr) == (2, True)
    assert os.listdir() == []


def test_a_full_disk_leaves_the_old_file_whole(tmp_path):
    np.save("x.npy", [1])
    done = shell("ulimit -f 64; tensorctl create --shape 100000 -o x.npy")
    assert (done.returncode, "cannot write x.npy" in done.stderr) == (2, True)
    assert (np.load("x.npy").tolist(), os.listdir()) == ([1], ["x.npy"])


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129), (9, -9)]
)
def test_a_signal_during_a_write_leaves_the_old_file_whole(number, code):
    np.save("x.npy", [1])
    huge = ["create", "--shape", "500000,1000", "--layout", "broadcast", "-o", "x.npy"]
    process = subprocess.Popen(
        [*COMMAND, *huge],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: [
            signal.signal(n, signal.SIG_DFL) for n in (signal.SIGINT, signal.SIGHUP)
        ],
    )
    while len(os.listdir()) == 1 and process.poll() is None:
        time.sleep(0.001)
    process.send_signal(number)
    assert (process.communicate()[1], process.returncode) == (b"", code)
    assert np.load("x.npy").tolist() == [1]
    assert code < 0 or os.listdir() == ["x.npy"]


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        *[(line, "numpy") for line in ("--version", "--help")],
        ("copy --shape 2 --to sim:0", "cupy|cuda.backend|torch$|tqdm|psutil|ml_dtypes"),
        ("reduce FIXTURES/numpy/bfloat16.npy --op std -o std.safetensors", "ml_dtypes"),
        ("inspect FIXTURES/torch/module.pt FIXTURES/paddle/adam.pdopt", "^(torch|paddle)"),
    ],
)
def test_nothing_heavy_is_imported_without_need(arguments, unwanted, request):
    words = arguments.replace("FIXTURES", str(request.config.rootpath / "tests/fixtures")).split()
    script = (
        "import sys; from tensorctl.main import run; "
        "assert run(sys.argv[1:]) == 0; print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, check=True)
    assert [name for name in done.stderr.decode().split() if re.search(unwanted, name)] == []


@pytest.mark.parametrize("moved_to", [1.125, 1.0703125])
def test_a_fine_tune_in_bfloat16_is_explained_without_ml_dtypes(moved_to):
    """Its worst elements could have been rounded through bfloat16 or float8, but not the rest."""
    base = oracles.ordinary((64, 64), "float32", 0) / 100
    tuned = base + oracles.ordinary((64, 64), "float32", 1) / 10_000
    base[0, :3], tuned[0, :3] = 1.09375, moved_to
    for name, weights in (("base", base), ("tuned", tuned)):
        save_file({"w": weights.astype(oracles.numpy_dtype("bfloat16"))}, f"{name}.safetensors")
    script = (
        "import sys; from tensorctl.main import run; "
        "print(run(['diff', 'tuned.safetensors', 'base.safetensors']), 'ml_dtypes' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert done.stdout.splitlines()[-1] == b"1 False"


@pytest.mark.parametrize("style", ["table", "json", "csv", "markdown"])
def test_names_in_any_script_survive_an_ascii_locale(style):
    save_file({"权重": np.arange(9.0)}, "模型 1.safetensors")
    ascii_only = {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    line = f"tensorctl inspect '模型 1.safetensors::权重' --only 权重 --hist --format {style}"
    done = shell(line, **ascii_only)
    assert (done.returncode, done.stderr) == (0, "")
    assert "权重" in done.stdout or "\\u6743\\u91cd" in done.stdout


def test_a_model_fits_80_columns_with_every_name_whole():
    parts = ("self_attn.q_proj.weight", "post_attention_layernorm.weight", "mlp.down_proj.bias")
    model = {
        f"model.layers.{layer}.{part}": oracles.ordinary((64, 48), "float32", layer) / 1000
        for layer in range(100)
        for part in parts
    }
    save_file(model, "a.safetensors")
    save_file({name: array * 2 for name, array in model.items()}, "b.safetensors")
    for line in (
        *(
            "inspect a.safetensors",
            "inspect a.safetensors --hist",
            "inspect a.safetensors --no-stats",
        ),
        "inspect a.safetensors --summary",
        "inspect a.safetensors --fits fp16 --sort absmax",
        *("inspect a.safetensors --only *.7.*", "diff a.safetensors b.safetensors"),
        *(
            "copy --matrix",
            "place list",
            "create --shape 64,64,64,9 --dtype complex128 --fill random",
        ),
    ):
        printed = on_terminal(*line.split(), NO_COLOR="1")
        lines = [text.rpartition("\r")[2] for text in printed.split("\r\n")]
        assert max(map(len, lines)) <= 80, line
        assert "\x1b" not in printed
        assert "a.safetensors" not in line or "post_attention_layernorm.weight" in printed
    assert "\x1b[31m" in on_terminal("place", "compare", "cpu", "gpu")
    assert "binary data" in on_terminal("create", "-o", "-")


def test_inspect_and_diff_stay_within_150_mib_on_files_that_are_larger():
    square = np.resize(oracles.ordinary((100_003,), "float32", 0), (7000, 7000))
    np.save("c.npy", square)
    np.save("f.npy", square.T)
    np.savez_compressed("z.npz", np.zeros_like(square))
    for name, factor in (("masked.npy", 1), ("doubled.npy", 2)):
        np.save(name, np.where(np.tri(4000, dtype=bool), square[:4000, :4000] * factor, -1e9))
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    for line, answer in (
        ("inspect c.npy f.npy z.npz --get finite", ["true"] * 3),
        ("diff f.npy c.npy --get why.kind", ["transposed"]),
        ("diff z.npz f.npy --get why.kind", ["scaled"]),
        ("diff doubled.npy masked.npy --first --get divergence.kind", ["jump"]),
    ):
        printed = subprocess.check_output([sys.executable, "-c", measure, *COMMAND, *line.split()])
        *found, kibibytes = printed.decode().split()
        assert found == answer
        assert int(kibibytes) < 150 * 1024, line
    for name in os.listdir():
        os.unlink(name)
