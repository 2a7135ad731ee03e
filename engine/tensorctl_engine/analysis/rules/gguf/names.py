"""Where in a GGUF each tensor of the original goes."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

import gguf

from tensorctl_engine.analysis.rules.gguf.architectures import ARCHITECTURES, RESPELLED_EVERYWHERE

_LAYER = re.compile(r"(?<![^.])[0-9]{1,6}(?=\.)")
_EXPERT = re.compile(r"(?<=\.experts\.)([0-9]{1,6})\.")
# What a model has before the names of its bare backbone.
_BACKBONES = ("", "model.", "transformer.")


class Destination(NamedTuple):
    respelled: str  # the original's name, as the architecture's patterns know it
    name: str | None  # in the GGUF, where the table of names has it
    layer: int | None
    expert: int | None


def destination(architecture: str, original: str, layers: int | None = None) -> Destination:
    """For the tensor named `original`, in a model of that many `layers` where that is known."""
    name = original
    for old, new in (*RESPELLED_EVERYWHERE, *ARCHITECTURES[architecture].respellings):
        name = re.sub(old, new, name)
    if layers is not None:
        name = _with_prediction_block(name, layers)
    expert, layer = _EXPERT.search(name), _LAYER.search(name)
    in_layer_0 = _LAYER.sub("0", _EXPERT.sub("", name), count=1)
    table = _table_of_names(architecture)
    spellings = (table.get_name(stem + in_layer_0, (".weight", ".bias")) for stem in _BACKBONES)
    mapped = next(filter(None, spellings), None)
    if mapped and layer:
        mapped = _LAYER.sub(layer[0], mapped, count=1)
    return Destination(name, mapped, layer and int(layer[0]), expert and int(expert[1]))


def _with_prediction_block(name: str, layers: int) -> str:
    """Qwen's blocks that predict further tokens follow its layers."""
    if found := re.fullmatch(r"(?:model\.)?mtp\.(?:layers\.([0-9]{1,6})\.)?(.*)", name):
        number, rest = found.groups()
        return f"model.layers.{layers + int(number or 0)}.{'' if number else 'mtp_'}{rest}"
    return name


@cache
def _table_of_names(architecture: str) -> gguf.TensorNameMap:
    by_name = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.TensorNameMap(by_name[architecture], 1)
