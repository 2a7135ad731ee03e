"""A base model with an adapter merged into it, as tensors that are computed when they are read."""

from __future__ import annotations

from collections.abc import Collection
from math import prod

from tensorctl_engine.analysis.diff.loaded import OUTPUT, embedding_of, rebuilt_names
from tensorctl_engine.analysis.lora.adapter import Adapter, LowRank, read_adapter
from tensorctl_engine.analysis.rules.computed import computed
from tensorctl_engine.analysis.rules.operations import AddLowRank, SavedWhole
from tensorctl_engine.analysis.rules.views import reshaped
from tensorctl_engine.core.errors import UsageError, suggestion
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.formats.settings.config import model_config


def with_adapter(base: Checkpoint, adapter_files: Checkpoint, merged: Checkpoint) -> Checkpoint:
    """`base` as it should be once the adapter is merged. Only the names of `merged` are used."""
    in_merged = {saved.name or "" for saved in merged.tensors}
    tensors = {saved.name or "": saved for saved in base.tensors}
    adapter, tensors = _under_one_naming(read_adapter(adapter_files), tensors, in_merged)
    changes, replacements = adapter.changes, adapter.replacements
    notes = [*base.notes, *adapter_files.notes]
    if dropped := rebuilt_names(tensors, in_merged):
        tensors = {name: tensors[name] for name in tensors if name not in dropped}
        notes.append(f"not compared, since loaders compute them afresh: {some(dropped, 3)}")
    embedding = embedding_of(tensors)
    if embedding and (model_config(base) or {}).get("tie_word_embeddings") is not False:
        still_tied = OUTPUT not in in_merged
        if still_tied and adapter.keeps_weights_tied:
            changes.pop(OUTPUT, None)
            replacements.pop(OUTPUT, None)
        elif OUTPUT in changes:
            tensors[OUTPUT] = tensors[embedding]
        elif still_tied and embedding in changes and OUTPUT not in replacements:
            notes.append(
                f"{embedding} is also the output matrix, so merging changes the output matrix "
                "too, which the adapter by itself does not"
            )
    for name, saved in replacements.items():
        may_be_rounded = saved.tensor.dtype.kind == "float" and name not in changes
        content = computed(saved.tensor, SavedWhole()) if may_be_rounded else saved.tensor
        tensors[name] = saved._replace(content=content)
    for name in changes:
        if name not in tensors:
            raise UsageError(
                f"the adapter changes {name}, which the base model lacks; "
                f"{suggestion(name, tensors)}"
            )
    # peft goes by each layer's class, and saves the flag as the last layer left it.
    shown = (_shows_transposed(tensors[name].tensor, change) for name, change in changes.items())
    squares_transposed = adapter.fan_in_fan_out or any(shown)
    for name, change in changes.items():
        content = _changed(tensors[name], change, squares_transposed)
        tensors[name] = tensors[name]._replace(content=content, encoding=None)
    return base._replace(
        tensors=[saved._replace(name=name) for name, saved in tensors.items()],
        notes=notes,
        unread=[*base.unread, *adapter_files.unread],
    )


def _under_one_naming(
    adapter: Adapter, base: dict[str, SavedTensor], in_merged: Collection[str]
) -> tuple[Adapter, dict[str, SavedTensor]]:
    """The adapter and the base, both with the backbone's prefix if the merged model has it."""
    backbone = _backbone_left_out(adapter, base)
    if any(backbone + name in in_merged for name in base):
        return adapter, {n if n in in_merged else backbone + n: base[n] for n in base}
    changes = {n.removeprefix(backbone): each for n, each in adapter.changes.items()}
    replacements = {n.removeprefix(backbone): each for n, each in adapter.replacements.items()}
    return adapter._replace(changes=changes, replacements=replacements), base


def _backbone_left_out(adapter: Adapter, base: Collection[str]) -> str:
    """Such as "transformer.", where the base model was saved without a head and its prefix."""
    for weight in adapter.changes:
        first, _, rest = weight.partition(".")
        if weight not in base and rest in base:
            return f"{first}."
    return ""


def _shows_transposed(weight: Tensor, change: LowRank) -> bool:
    """Whether a linear layer is stored with its inputs first, as far as its shape shows."""
    outputs, inputs = change.up.tensor.shape[0], change.down.tensor.shape[1]
    return not change.is_embedding and outputs != inputs and weight.shape == (inputs, outputs)


def _changed(base: SavedTensor, change: LowRank, squares_transposed: bool) -> Tensor:
    shape = base.tensor.shape
    matrix, up, down = (_as_matrix(saved.tensor) for saved in (base, change.up, change.down))
    is_square = len(shape) == 2 and shape[0] == shape[1]
    transposed = squares_transposed if is_square else _shows_transposed(base.tensor, change)
    names = change.up.name or "up", change.down.name or "down"
    operation = AddLowRank(
        up=names[0],
        down=names[1],
        scale=change.scale,
        transposed=change.is_embedding or transposed,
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
