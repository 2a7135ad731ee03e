"""Tensor files. Every format yields the same lazy `SavedTensor`, and none can run code."""

from tensorctl_engine.formats.references import files_behind, load, open_one, open_tensors
from tensorctl_engine.formats.saved import SavedTensor, Undecodable

__all__ = ["SavedTensor", "Undecodable", "files_behind", "load", "open_one", "open_tensors"]
