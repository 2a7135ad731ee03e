"""Set TENSORCTL_FUZZ_ROUNDS, and TENSORCTL_FUZZ_SEED, for a longer or another run."""

import os
import subprocess
import sys

from tests.formats.samples import FIXTURES, TRUTH


def test_every_mutant_reads_or_is_refused():
    rounds = os.environ.get("TENSORCTL_FUZZ_ROUNDS", "80")
    seed = os.environ.get("TENSORCTL_FUZZ_SEED", "0")
    command = [sys.executable, "-m", "tests.formats.mutate", rounds, seed]
    result = subprocess.run(command, cwd=FIXTURES.parent.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    read, refused = map(int, result.stdout.split()[::2])
    assert min(read, refused) > 0
    assert read + refused == int(rounds) * len(TRUTH)
