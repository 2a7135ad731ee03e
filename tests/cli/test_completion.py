"""Tab in real shells, each on a terminal of its own."""

import os
import select
import shutil
import subprocess
import time

import numpy as np
import pytest

SHELLS = {
    "bash": (["--norc"], "source <(tensorctl completion bash)"),
    "zsh": (["-f"], "autoload compinit; compinit -uD; source <(tensorctl completion zsh)"),
    "fish": (["--no-config"], "tensorctl completion fish | source"),
}
TYPED_AND_COMPLETED = [
    ("mov\t", "moveaxis"),
    ("place req\t", "place require"),
    ("reduce --keep\t", "reduce --keepdims"),
    ("create --place gpu:\t", "create --place gpu:0"),
    ("copy --to=gpu_\t", "copy --to=gpu_pinned"),
    ("create --dtype bf\t", "create --dtype bfloat16"),
    ("create --layout chan\t", "create --layout channels-last"),
    ("reduce --op non\t", "reduce --op nonfinite"),
    ("diff --reinterpret uint16=bf\t", "diff --reinterpret uint16=bfloat16"),
    ("diff --sort rel\t", "diff --sort rel_l2"),
    ("check pad\t", "check paddle"),
    ("inspect mod\t", "inspect model.npz"),
    ("reduce model.npz::wt\t", "reduce model.npz::wte.weight"),
    ("reduce my\\ file.npz::wt\t", "reduce my file.npz::wte.weight"),
]


@pytest.mark.parametrize("name", SHELLS)
def test_tab_completes_commands_options_places_files_and_names(name, tmp_path, path_with_tensorctl):
    pty = pytest.importorskip("pty")
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    for file in ("model.npz", "my file.npz"):
        np.savez(tmp_path / file, **{"wte.weight": [1], "other": [2]})
    options, load = SHELLS[name]
    ours, theirs = pty.openpty()
    shell = subprocess.Popen(
        [name, *options, "-i"],
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        cwd=tmp_path,
        env=os.environ | {"PATH": path_with_tensorctl, "HOME": str(tmp_path), "TERM": "xterm"},
        preexec_fn=lambda: os.login_tty(os.dup(0)),
    )
    record = tmp_path / "typed"

    def enter(keys):
        """Type a line that writes to the record, and return what it wrote."""
        record.unlink(missing_ok=True)
        os.write(ours, keys.encode())
        deadline = time.monotonic() + 30
        while not (record.exists() and record.read_text()):
            assert time.monotonic() < deadline, keys
            if select.select([ours], [], [], 0.02)[0] and b"\x1b[0c" in os.read(ours, 65536):
                os.write(ours, b"\x1b[?1c")  # newer fish waits to hear what terminal this is
        return record.read_text().strip()

    try:
        enter(f"{load}; bindkey -e; echo ready > typed\r")
        for typed, completed in TYPED_AND_COMPLETED:
            # Ctrl-A goes to the start of the line, where `echo` keeps it from running.
            assert enter(f"tensorctl {typed} > typed\x01echo \r") == f"tensorctl {completed}"
    finally:
        shell.kill()
        shell.wait()
        os.close(ours)
        os.close(theirs)
