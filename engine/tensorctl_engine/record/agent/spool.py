"""Where one process puts its tensors as they come, for `record` to make a file of them.

Nothing is buffered, and a tensor is logged only once its bytes are written. So whatever the journal
lists is whole, however the process ends.
"""

from __future__ import annotations

import json
import os
import threading
import time
from contextlib import suppress
from typing import Any, BinaryIO

JOURNAL = "journal"
# Tensors of a whole number of 8-byte words. This file can become the recording: it starts with room
# for a header.
WORDS = "words"
# The other tensors. They go last in the recording, so that every tensor is aligned.
REST = "rest"
HEADER_ROOM = 1 << 20
# What the journal is renamed to, after the number of the error, when a write fails.
FAILED = "failed"


class Spool:
    def __init__(self, folder: str, framework: str, depth: int = 0) -> None:
        self._pid = os.getpid()
        self._prefix = os.path.join(folder, f"{self._pid}-{os.urandom(4).hex()}.")
        self._origin = {"pid": self._pid, "depth": depth, "framework": framework}
        self._files: dict[str, BinaryIO] = {}
        self._lock = threading.RLock()
        self._closed = False

    @property
    def open(self) -> bool:
        return not self._closed and os.getpid() == self._pid

    def log(self, data: memoryview | None = None, **event: Any) -> None:
        """Add an event to the journal, with a tensor's bytes. The program never sees a failure."""
        if not self.open:
            return
        with self._lock:
            if self._closed:  # by another thread, while this one waited
                return
            try:
                if JOURNAL not in self._files:
                    self._journal({**self._origin, "began": time.time()})
                if data is not None:
                    part = REST if data.nbytes % 8 else WORDS
                    event.update(part=part, start=self._append(part, data), nbytes=data.nbytes)
                self._journal(event)
            except OSError as error:
                self._give_up(error)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for file in self._files.values():
                with suppress(OSError):
                    file.close()

    def _journal(self, event: dict[str, Any]) -> None:
        self._append(JOURNAL, memoryview(json.dumps(event).encode() + b"\n"))

    def _append(self, part: str, data: memoryview) -> int:
        if part not in self._files:
            self._files[part] = open(self._prefix + part, "xb", buffering=0)  # noqa: SIM115
            self._files[part].seek(HEADER_ROOM if part == WORDS else 0)
        file = self._files[part]
        start = file.tell()
        while data:
            data = data[file.write(data) :]
        return start

    def _give_up(self, error: OSError) -> None:
        """Give the disk back to the program, and leave a mark that takes no room."""
        self.close()
        for part in (WORDS, REST):
            with suppress(OSError):
                os.unlink(self._prefix + part)
        with suppress(OSError):
            os.rename(self._prefix + JOURNAL, f"{self._prefix}{error.errno or 0}.{FAILED}")
