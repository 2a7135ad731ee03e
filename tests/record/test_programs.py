"""`tensorctl record` around whole processes, with a stand-in for the framework."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from tensorctl_engine.formats import open_checkpoint

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses sh, fork and signals")

STAND_IN = Path(__file__).with_name("stand_in")
PRELUDE = """
import os, signal, subprocess, sys
import numpy as np
from paddle import Apply, Chain, Tensor
x = Tensor(np.arange(-3, 3, dtype=np.float32).reshape(2, 3))
relu = Apply(lambda a: np.maximum(a, 0, out=a))
model = Chain(double=Apply(lambda a: a * 2), block=Chain(relu=relu, turn=Apply(np.transpose)))
"""
OLD = (Path(__file__).parents[1] / "fixtures/recording/version1.safetensors").read_bytes()
NAMES = ["input", "double", "block.relu", "block.turn", "block", "output"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}{os.pathsep}{STAND_IN}")


def write(body):
    Path("program.py").write_text(PRELUDE + dedent(body))


@pytest.fixture
def record(cli):
    def run(body, *options, command=(sys.executable, "program.py")):
        write(body)
        return cli("record", "-o", "run.safetensors", *options, "--", *command)

    return run


def recorded():
    return {saved.name: saved for saved in open_checkpoint("run.safetensors").tensors}


def as_a_process(body, *options, **settings):
    write(body)
    command = [sys.executable, "-m", "tensorctl", "record", "-o", "run.safetensors", *options]
    command += ["--", sys.executable, "program.py"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes, **settings)


def test_values_are_taken_at_once_with_their_order_place_and_strides(record):
    assert record("x.place = 'Place(gpu:1)'; model(x)").code == 0
    saved, values = recorded(), load_file("run.safetensors")
    assert list(saved) == NAMES
    assert values["double"].tolist() == [[-6, -4, -2], [0, 2, 4]]
    assert values["output"].tolist() == [[0, 0], [0, 2], [0, 4]]
    assert [str(saved[name].saved_place) for name in ("input", "double")] == ["gpu:1", "cpu"]
    assert [saved[name].saved_strides for name in ("double", "output")] == [(3, 1), (1, 3)]
    assert sorted(os.listdir()) == ["program.py", "run.safetensors"]


def test_the_program_sees_and_prints_what_it_would_alone():
    body = """
        print(sys.path, sys.argv, input(), os.getenv("OPENBLAS_NUM_THREADS"), model(x).array)
        print("careful", file=sys.stderr)
        Chain(broken=Apply(lambda a: 1 / 0))(x)
    """
    program = as_a_process(body, "--json")
    out, err = program.communicate("typed\n")
    alone = subprocess.run(
        [sys.executable, "program.py"], input="typed\n", capture_output=True, text=True
    )
    assert "ZeroDivisionError" in alone.stderr
    assert (out, err[: len(alone.stderr)]) == (alone.stdout, alone.stderr)
    report = json.loads(err[len(alone.stderr) :])
    assert (program.returncode, report["status"]) == (1, 1)
    assert "broken raised ZeroDivisionError" in report["notes"]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ([], NAMES),
        (
            ["--steps", "2", "--only", "double", "--only", "out*"],
            ["double", "output", "double#2", "output#2"],
        ),
        (["--skip", "block*"], ["input", "double", "output"]),
    ],
)
def test_steps_and_modules_are_chosen(record, options, names):
    assert record("for _ in range(3): model(x)", *options).code == 0
    assert list(recorded()) == names


def test_nests_repeats_and_clashing_names(record):
    body = """
        nest = Apply(lambda a: (None, {"k": x, "n": 3}, [x]))
        class Odd(Chain):
            def forward(self, a, b, mask):
                relu(a), relu(a), nest(a), Apply(np.abs)(a)
                return self.sublayers["output"](a)
        Odd(relu=relu, nest=nest, output=Apply(np.abs), spare=Apply(np.abs))(x, x, mask=x)
    """
    done = record(body)
    inputs = ["input.0", "input.1", "input.mask"]
    rest = ["relu", "relu#2", "nest.1.k", "nest.2.0", "Apply", "output", "output#2"]
    assert list(recorded()) == inputs + rest
    assert "never called (unused, or fused into a parent): spare" in done.err


def test_the_largest_model_keeps_its_names_and_a_loss_made_at_each_step_is_one_module(record):
    record("prepare = Apply(np.abs)\nfor _ in range(5): Chain()(model(prepare(x)))")
    assert list(recorded()) == [
        "Apply.input",
        "Apply.output",
        *NAMES,
        "Chain.input",
        "Chain.output",
    ]


def test_a_method_that_calls_submodules_keeps_the_models_names(record):
    record("model.forward(x)", "--skip", "*input")
    assert list(recorded()) == NAMES[1:-1]


@pytest.mark.parametrize("size", [3, 5_000_001])
def test_tensors_of_any_size_and_dtype_are_aligned_and_whole(record, size):
    dtypes = ["bool", "float32", "int8", "float64", "float16", "int64"]
    body = f"""
        numbers = np.arange({size}) % 100
        arrays = [*map(numbers.astype, {dtypes}), np.ones((0, 2))]
        Apply(lambda a: list(map(Tensor, arrays)))(x)
        Chain(c=Apply(lambda a: (a + 1j).astype(np.complex128)))(x)
    """
    assert record(body).code == 0
    values, saved = load_file("run.safetensors"), recorded()
    with open("run.safetensors", "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    for at, dtype in enumerate(dtypes):
        name = f"Apply.output.{at}"
        assert np.array_equal(values[name], (np.arange(size) % 100).astype(dtype))
        assert (length + header[name]["data_offsets"][0]) % values[name].itemsize == 0
    assert values["Apply.output.6"].shape == (0, 2)
    assert saved["c"].tensor.tolist()[1] == [1j, 1 + 1j, 2 + 1j]


@pytest.mark.parametrize(
    "command",
    [
        (sys.executable, "-m", "program"),
        ("sh", "-c", f"mkdir -p far; cd far && '{sys.executable}' ../program.py"),
        (
            sys.executable,
            "-c",
            "import subprocess, sys; subprocess.run([sys.executable, 'program.py'])",
        ),
    ],
)
def test_wrappers_are_seen_through(record, command):
    assert record("model(x)", command=command).code == 0
    assert list(recorded()) == NAMES


def test_the_programs_own_sitecustomize_still_runs(record, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import paddle\nANSWER = 42")
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}{os.pathsep}site")
    assert record("assert sys.modules['sitecustomize'].ANSWER == 42; model(x)").code == 0
    assert list(recorded()) == NAMES


def test_forks_and_subprocesses_do_not_mix_into_the_file(record):
    body = """
        def fork(a):
            if not os.fork():
                model(Tensor(np.ones((9, 9))))
                return a + 100
            os.wait()
            return a
        if sys.argv[1:]:
            model(Tensor(np.ones((7, 7))))
        else:
            subprocess.run([sys.executable, __file__, "child"])
            Chain(fork=Apply(fork))(x)
    """
    done = record(body)
    values = load_file("run.safetensors")
    assert sorted(values) == ["fork", "input", "output"]
    assert all(array.tolist() == [[-3, -2, -1], [0, 1, 2]] for array in values.values())
    assert "12 tensors of 2 more are left out" in done.err


def test_threads_keep_their_calls_apart(record):
    body = """
        import threading
        meet = threading.Barrier(2)
        other = Chain(wait=Apply(lambda a: (meet.wait(), a + 1)[1]))
        thread = threading.Thread(target=other, args=[x])
        thread.start()
        Chain(wait=Apply(lambda a: (meet.wait(), a)[1]), abs=Apply(np.abs))(x)
    """
    record(body)
    values = load_file("run.safetensors")
    assert (values["Chain.wait"][0, 0], values["wait"][0, 0], len(values)) == (-2, -3, 7)


@pytest.mark.parametrize(
    ("end", "said"),
    [("os._exit(3)", "exited with status 3"), ("os.kill(os.getpid(), 9)", "died of SIGKILL")],
)
def test_what_ran_before_a_death_is_written(record, end, said):
    done = record(f"Chain(model=model, end=Apply(lambda a: {end}))(x)")
    assert (done.code, list(recorded())[-1]) == (1, "model")
    assert said in done.err


@pytest.mark.parametrize(
    ("body", "options", "said"),
    [
        ("pass", [], "no call of a module"),
        ("sys.exit(4)", [], "status 4"),
        ("model(x)", ["--only", "relu"], "whole name"),
        ("model(x)", ["--steps", "0"], "1 or more"),
        ("model(x)", ["-o", "run.npz"], ".safetensors"),
        ("model(x)", ["-o", "nowhere/run.safetensors"], "cannot write"),
        (
            """
            import resource
            resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, 2 << 20))
            model(Tensor(np.ones((300, 300))))
            """,
            [],
            "cannot write run.safetensors: File too large",
        ),
    ],
)
def test_no_answer_leaves_the_old_file(record, body, options, said):
    Path("run.safetensors").write_bytes(OLD)
    done = record(body, *options)
    assert (done.code, Path("run.safetensors").read_bytes()) == (2, OLD)
    assert said in done.err
    assert sorted(os.listdir()) == ["program.py", "run.safetensors"]


def test_a_python_that_ignores_the_recorder_and_a_missing_program_are_named(record):
    assert "PYTHONPATH" in record("", command=[sys.executable, "-I", "-c", "pass"]).err
    assert "cannot run ./absent" in record("", command=["./absent"]).err


def test_a_file_that_the_program_is_given_is_not_overwritten(record):
    Path("run.safetensors").write_text("weights")
    done = record("model(x)", command=[sys.executable, "program.py", "--model=run.safetensors"])
    assert (done.code, Path("run.safetensors").read_text()) == (2, "weights")


WAITS = "model(x); print('ready', flush=True); input()"


@pytest.mark.parametrize("kill", ["SIGTERM", "SIGKILL"])
def test_a_kill_leaves_the_old_file(kill):
    Path("run.safetensors").write_bytes(OLD)
    with as_a_process(WAITS) as process:
        assert process.stdout.readline() == "ready\n"
        # Python sleeps through a signal that comes just as it enters a blocking call.
        while psutil.Process(process.pid).status() != psutil.STATUS_SLEEPING:
            time.sleep(0.01)
        process.send_signal(getattr(signal, kill))
        process.wait()
    assert Path("run.safetensors").read_bytes() == OLD
    assert kill == "SIGKILL" or len(os.listdir()) == 2


@pytest.mark.parametrize(("presses", "answer", "code"), [(1, "raise", 1), (3, "sys.exit(0)", 0)])
def test_control_c_is_the_programs_to_answer_and_what_it_ran_is_kept(presses, answer, code):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    # Short sleeps, since Python misses a signal that comes just before a call that blocks.
    body = f"""
    import time
    model(x)
    for left in reversed(range({presses})):
        try:
            print("ready", flush=True)
            while True:
                time.sleep(0.01)
        except KeyboardInterrupt:
            time.sleep(0.3)  # as if to save a checkpoint
            if not left:
                {answer}
    """
    with as_a_process(body, start_new_session=True, preexec_fn=as_in_a_terminal) as process:
        for _ in range(presses):
            assert process.stdout.readline() == "ready\n"
            os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == code
    assert list(recorded()) == NAMES


def test_control_c_is_the_programs_from_the_moment_that_it_starts(record, monkeypatch):
    class Interrupted(subprocess.Popen):
        def __init__(self, *arguments, **settings):
            super().__init__(*arguments, **settings)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(subprocess, "Popen", Interrupted)
    assert record("model(x)").code == 0
    assert list(recorded()) == NAMES


@pytest.mark.parametrize("chosen_by", ["record", "diff"])
@pytest.mark.parametrize(("factor", "expected"), [(1, "null"), (1.2, "wide")])
def test_first_allows_for_half_floats_in_modules_that_are_left_out(
    record, cli, chosen_by, factor, expected
):
    only = ["--only", "wide"]
    for dtype, scale in (("float32", 1), ("float16", factor)):
        body = f"""
        Chain(
            narrow=Apply(lambda a: a.astype("{dtype}")),
            wide=Apply(lambda a: a.astype("float32") * {scale}),
        )(Tensor(np.random.default_rng(0).random(64, "float32")))
        """
        record(body, *only * (chosen_by == "record"))
        os.rename("run.safetensors", f"{dtype}.safetensors")
    files = "float16.safetensors", "float32.safetensors"
    result = cli("diff", *files, "--first", "--get", "divergence.name", *only)
    assert result.out.strip() == expected


def facts():
    return open_checkpoint("run.safetensors").recording


@pytest.mark.parametrize("when", ["before", "meanwhile"])
def test_only_a_recording_is_replaced(record, when):
    weights = (
        "from safetensors.numpy import save_file; save_file({'w': x.array}, 'run.safetensors')"
    )
    if when == "before":
        write(weights)
        subprocess.run([sys.executable, "program.py"], check=True)
    done = record("model(x); " + (weights if when == "meanwhile" else "open('ran', 'w')"))
    assert (done.code, list(load_file("run.safetensors"))) == (2, ["w"])
    assert "is not a recording" in done.err
    assert not os.path.exists("ran")


@pytest.mark.parametrize("old", [b"", OLD], ids=["empty", "recording"])
def test_an_empty_file_and_an_old_recording_are_replaced(record, old):
    Path("run.safetensors").write_bytes(old)
    assert (record("model(x)").code, list(recorded())) == (0, NAMES)


STEPS = "for n in [0, 1, 2, 3, np.nan, np.nan]: model(Tensor(np.full((2, 2), float(n))))"


def test_a_range_of_steps_counts_the_later_calls_and_keeps_the_first_later_nan(record, cli):
    done = record(STEPS, "--steps", "1:3", "--only", "double")
    values = load_file("run.safetensors")
    assert list(recorded()) == ["double", "double#2", "output#4"]
    assert [values["double"][0, 0], values["double#2"][0, 0]] == [2, 4]
    assert (facts().first_step, facts().calls_left_out) == (1, 3)
    assert [facts().tensors[name].step for name in recorded()] == [0, 1, 3]
    assert "3 later calls are not saved" in done.err
    assert cli("inspect", "run.safetensors", "--expect", "finite").code == 1
    assert "ended before step 9" in record(STEPS, "--steps", "9:10").err


def test_a_run_that_raised_has_ended_early_even_if_the_program_went_on(record, cli):
    record("model(x)")
    os.rename("run.safetensors", "good.safetensors")
    record("relu.function = lambda a: 1 / 0\ntry: model(x)\nexcept ZeroDivisionError: pass")
    done = cli("diff", "run.safetensors", "good.safetensors", "--first")
    assert (done.code, done.out.splitlines()[0]) == (1, "the runs part at block.relu")
    assert "ACTUAL's program stopped when Chain raised ZeroDivisionError" in done.out


def test_what_bare_code_gives_a_module_is_kept_out_of_the_list(record):
    body = """
        class Net(Chain):
            def forward(self, a):
                return self.sublayers["last"](Tensor(self.sublayers["first"](a).array + 1))
        Net(first=Apply(np.abs), last=Apply(np.sqrt))(x)
    """
    record(body)
    assert list(recorded()) == ["input", "first", "last", "output"]
    sources = [facts().tensors[name].sources for name in recorded()]
    assert sources == [[], ["input"], ["last:input"], ["last"]]
    assert facts().layer_inputs["last:input"].tolist() == [[4, 3, 2], [1, 2, 3]]


def test_a_rank_is_chosen_and_named(record):
    body = """
        if "PADDLE_TRAINER_ID" in os.environ:
            model(Tensor(np.full((2, 2), float(os.environ["PADDLE_TRAINER_ID"]))))
        else:
            for rank in "01":
                ranks = {"PADDLE_TRAINER_ID": rank, "PADDLE_LOCAL_RANK": rank}
                subprocess.run([sys.executable, __file__], env=os.environ | ranks)
    """
    for options, rank in (([], 0), (["--rank", "1"], 1)):
        assert f"of rank {rank}" in record(body, *options).err
        assert facts().rank == load_file("run.safetensors")["input"][0, 0] == rank


def test_a_recording_says_what_made_it_and_keeps_no_secret(record, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    command = [sys.executable, os.path.abspath("program.py"), "--key=hunter2"]
    done = record("model(x)", "--report", "report.json", "--json", command=command)
    assert (facts().made_with["script"], facts().made_with["numpy"]) == (
        "program.py",
        np.__version__,
    )
    stored = Path("run.safetensors").read_bytes()
    assert b"hunter2" not in stored
    assert os.getcwd().encode() not in stored
    assert (done.err, json.loads(Path("report.json").read_text())["status"]) == ("", 0)
