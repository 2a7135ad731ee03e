"""Tensor files. Every format yields the same lazy `Checkpoint`, and none can run code."""

from tensorctl_engine.formats.checkpoint import Blob, Checkpoint, SavedTensor, Undecodable, Unread
from tensorctl_engine.formats.opening.references import (
    ReadOptions,
    files_behind,
    load,
    open_checkpoint,
    open_one,
    open_tensors,
)

__all__ = [
    "Blob",
    "Checkpoint",
    "ReadOptions",
    "SavedTensor",
    "Undecodable",
    "Unread",
    "files_behind",
    "load",
    "open_checkpoint",
    "open_one",
    "open_tensors",
]
