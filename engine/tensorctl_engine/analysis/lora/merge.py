"""A base model with an adapter merged into it, as tensors that are computed when they are read."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from math import prod
from typing import Any

from tensorctl_engine.analysis.lora.adapter import Adapter, LowRank, read_adapter
from tensorctl_engine.analysis.rules.computed import computed
from tensorctl_engine.analysis.rules.operations import AddLowRank, SavedWhole
from tensorctl_engine.analysis.rules.views import reshaped
from tensorctl_engine.core.errors import UsageError, suggestion
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.formats.settings.config import model_config

_OUTPUT = "lm_head.weight"
_EMBEDDINGS = ("embed_tokens", "wte", "word_embeddings", "embeddings", "shared", "tok_embeddings")


def with_adapter(base: Checkpoint, adapter_files: Checkpoint, merged: Checkpoint) -> Checkpoint:
    """`base` as it should be once the adapter is merged. Only the names of `merged` are used."""
    adapter = read_adapter(adapter_files)
    in_merged = {saved.name or "" for saved in merged.tensors}
    tensors = {saved.name or "": saved for saved in base.tensors}
    backbone = _backbone_left_out(adapter, tensors)
    if any(backbone + name in in_merged for name in tensors):
        tensors = {_as_saved(name, backbone, in_merged): saved for name, saved in tensors.items()}
        backbone = ""
    notes = [*base.notes, *adapter_files.notes]
    embedding = _tied_embedding(tensors, model_config(base) or {})
    if embedding and adapter.keeps_weights_tied and _OUTPUT not in in_merged:
        adapter.changes.pop(_OUTPUT, None)
        adapter.replacements.pop(_OUTPUT, None)
    if embedding and _OUTPUT in adapter.changes:
        tensors.setdefault(_OUTPUT, tensors[embedding])
    for weight, saved in adapter.replacements.items():
        name = weight.removeprefix(backbone)
        is_float = saved.tensor.dtype.kind == "float" and weight not in adapter.changes
        content = computed(saved.tensor, SavedWhole()) if is_float else saved.tensor
        tensors[name] = saved._replace(content=content)
    for weight, change in adapter.changes.items():
        name = weight.removeprefix(backbone)
        if name not in tensors:
            raise UsageError(
                f"the adapter changes {weight}, which the base model lacks; "
                f"{suggestion(name, tensors)}"
            )
        saved = tensors[name]
        tensors[name] = saved._replace(
            content=_changed(saved, change, adapter.fan_in_fan_out), encoding=None
        )
    changed = {weight.removeprefix(backbone) for weight in adapter.changes}
    still_tied = _OUTPUT not in tensors and _OUTPUT not in in_merged
    if embedding in changed and still_tied and not adapter.keeps_weights_tied:
        notes.append(
            f"{embedding} is also the output matrix, so merging changes the output matrix too, "
            "which the adapter by itself does not"
        )
    return base._replace(
        tensors=[saved._replace(name=name) for name, saved in tensors.items()],
        notes=notes,
        unread=[*base.unread, *adapter_files.unread],
    )


def _backbone_left_out(adapter: Adapter, base: Collection[str]) -> str:
    """Such as "transformer.", where the base model was saved without a head and its prefix."""
    for weight in adapter.changes:
        first, _, rest = weight.partition(".")
        if weight not in base and rest in base:
            return f"{first}."
    return ""


def _as_saved(name: str, backbone: str, in_merged: Collection[str]) -> str:
    return name if name in in_merged else backbone + name


def _tied_embedding(tensors: Collection[str], config: Mapping[str, Any]) -> str | None:
    """The name of the embedding that also serves as the output matrix, if one does."""
    if _OUTPUT in tensors or config.get("tie_word_embeddings") is False:
        return None
    return next((name for name in tensors if name.split(".")[-2:][0] in _EMBEDDINGS), None)


def _changed(base: SavedTensor, change: LowRank, fan_in_fan_out: bool) -> Tensor:
    shape = base.tensor.shape
    up, down = _as_matrix(change.up.tensor), _as_matrix(change.down.tensor)
    matrix = _as_matrix(base.tensor)
    product = up.shape[0], down.shape[1]
    # peft goes by each layer's class, whatever the flag says. Only for a square must we trust it.
    transposed = fan_in_fan_out if product[0] == product[1] else matrix.shape != product
    names = change.up.name or "up", change.down.name or "down"
    operation = AddLowRank(
        up=names[0],
        down=names[1],
        scale=change.scale,
        transposed=change.is_embedding or (transposed and len(shape) == 2),
    )
    try:
        merged = computed(matrix, operation, {names[0]: up, names[1]: down})
    except UsageError as error:
        raise UsageError(f"the adapter does not fit {base.reference}: {error}") from None
    return merged if len(shape) == 2 else reshaped(merged, shape)


def _as_matrix(tensor: Tensor) -> Tensor:
    """A convolution's inputs and window are one axis here."""
    if len(tensor.shape) <= 2:
        return tensor
    return reshaped(tensor, (tensor.shape[0], prod(tensor.shape[1:])))
