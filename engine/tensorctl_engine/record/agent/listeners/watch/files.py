"""What a watched process leaves in the shared folder. Each file appears whole or not at all."""

from __future__ import annotations

import json
import os
from typing import Any

# What one process has seen so far.
STATE = ".state"
# What its state is renamed to once it stops watching. That needs no room on a full disk.
ABANDONED = ".abandoned"
# The harm that it found. The value came from another rank if the file is a SYMPTOM.
FINDING, SYMPTOM = ".finding", ".symptom"
# The bytes of the tensors that its finding lists.
TENSORS = ".tensors"
# The checksums of one rank's replicated parameters after one step.
CHECKSUMS = ".checksums"


def put(path: str, body: Any) -> None:
    partial = f"{path}.{os.urandom(4).hex()}"
    with open(partial, "w", encoding="ascii") as file:
        json.dump(body, file)
    os.replace(partial, path)
