"""Which layers a quantization_config says are quantised, and whether the tensors bear it out.

A config names classes, such as Linear, which no file of weights records. So a plain layer is held
against it only where its name, or a quantised layer of the same name, shows what it is.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from tensorctl_engine.formats.encodings.config import Config, config_misfit

_CLASS = re.compile(r"[A-Z]\w*")
_LINEAR = re.compile(r"(^|\.)(([qkvo]|qkv|out|gate|up|gate_up|down)_proj|fc\d*|query|key|value)$")
_SKIP_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "llm_int8_skip_modules")
# These quantise every Linear that they are not told to skip.
_EVERY_LINEAR = ("compressed-tensors", "bitsandbytes")
# These record each weight's form with the weight, or quantise only one kind of layer.
_LAYER_BY_LAYER = ("mlx", "torchao", "mxfp4")

# Says whether a list of the config names a layer.
_Names = Callable[[str], bool]


class _Group(NamedTuple):
    """One of compressed-tensors' config_groups."""

    stated: Config
    names: _Names
    classes: list[str]
    takes_any_name: bool  # it targets a class, or does not say what it targets


class Targets:
    def __init__(self, config: Config, file: str) -> None:
        """`file` is one of weights beside the config, for messages."""
        self.config = config
        self._file = file
        self._method = config.get("quant_method")
        skipped = [each for key in _SKIP_LISTS for each in self._texts(config, key)]
        is_exact = self._method == "compressed-tensors"
        self._lists_as_skipped = self._exactly(skipped) if is_exact else self._by_ends(skipped)
        self._skipped_parts = {f".{each.removeprefix('model.')}." for each in skipped}
        groups = self._objects("config_groups").values()
        self._groups = [self._group(g) for g in groups if isinstance(g.get("weights"), dict)]
        self._overrides = [
            (self._compiled(key[2:] if key.startswith(("+:", "-:")) else key), key, overrides)
            for key, overrides in self._objects("dynamic").items()
        ]

    def groups_of(self, layer: str) -> list[Config]:
        """The config_groups that quantise this layer's weight: by its name, or else by a class."""
        if named := [group.stated for group in self._groups if group.names(layer)]:
            return named
        return [group.stated for group in self._groups if group.takes_any_name]

    def overrides_of(self, layer: str) -> Config | None:
        """What GPTQ's `dynamic` says of this layer, or None where it leaves the layer plain."""
        for pattern, key, overrides in self._overrides:
            if pattern.match(layer):
                return None if key.startswith("-:") else overrides
        return {}

    def require_fit(self, quantized: Collection[str], plain: Collection[str]) -> None:
        """Both are names of layers. `plain` are those whose weight is a matrix of floats."""
        if cause := next(self._misfits(quantized, plain), None):
            raise config_misfit(self._file, cause)

    def _misfits(self, quantized: Collection[str], plain: Collection[str]) -> Iterator[str]:
        for layer in quantized:
            if self._skips(layer):
                yield f"it leaves out '{layer}', which is quantised"
            if self.config.get("config_groups") is not None and not self.groups_of(layer):
                yield f"none of its targets is '{layer}', which is quantised"
        if self._method == "compressed-tensors" and not self._groups:
            return  # it quantises only activations or the cache
        kinds = set(map(_without_numbers, quantized))
        for layer in plain:
            if self._targets(layer, kinds) and not self._may_skip(layer):
                yield f"it targets '{layer}', which is not quantised"
        if not quantized and any(
            "lora_" not in each and not self._may_skip(each) for each in plain
        ):
            yield "no weight is quantised"

    def _targets(self, layer: str, quantized_kinds: Collection[str]) -> bool:
        if self._method in _LAYER_BY_LAYER:
            return False
        is_linear = self._method in _EVERY_LINEAR and bool(_LINEAR.search(layer))
        if self._groups:
            if any(group.names(layer) for group in self._groups):
                return True
            if not any("Linear" in group.classes for group in self._groups):
                return False
            is_linear |= layer == "lm_head"
        return is_linear or _without_numbers(layer) in quantized_kinds

    def _skips(self, layer: str) -> bool:
        """As the method's loader reads the config."""
        if self._method == "mlx":
            return self.config.get(layer) is False
        return self._lists_as_skipped(layer) or self.overrides_of(layer) is None

    def _may_skip(self, layer: str) -> bool:
        """Also by a looser reading, since a model in memory may nest its layers otherwise."""
        inner = f".{layer.removeprefix('model.')}."
        if self._skips(layer):
            return True
        return any(each in inner or each.endswith(inner) for each in self._skipped_parts)

    def _group(self, stated: Config) -> _Group:
        targets = self._texts(stated, "targets")
        classes = list(filter(_CLASS.fullmatch, targets))
        return _Group(stated, self._exactly(targets), classes, bool(classes or not targets))

    def _exactly(self, entries: list[str]) -> _Names:
        """compressed-tensors' reading: each is a whole name, or a pattern after `re:`."""
        names = set(entries)
        patterns = [self._compiled(each[3:]) for each in entries if each.startswith("re:")]
        return lambda layer: layer in names or any(each.match(layer) for each in patterns)

    def _by_ends(self, entries: list[str]) -> _Names:
        """transformers' reading: each ends a name, or is a pattern for its start up to a dot."""
        endings = tuple(entries)
        choices = "|".join(self._compiled(each).pattern for each in entries) or "(?!)"
        starts = self._compiled(rf"(?:{choices})(?:(?<=\.)|(?=\.|$))")
        return lambda layer: layer.endswith(endings) or bool(starts.match(layer))

    def _compiled(self, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except re.error as error:
            cause = f"'{pattern[:200]}' is not a pattern ({error})"
            raise config_misfit(self._file, cause) from None

    def _texts(self, holder: Config, key: str) -> list[str]:
        texts = holder.get(key) or []
        if not isinstance(texts, list) or not all(isinstance(each, str) for each in texts):
            raise config_misfit(self._file, f"its {key} is not a list of names")
        return texts

    def _objects(self, key: str) -> dict[str, Config]:
        objects = self.config.get(key) or {}
        if not isinstance(objects, dict) or not all(isinstance(o, dict) for o in objects.values()):
            raise config_misfit(self._file, f"its {key} make no sense")
        return objects


def _without_numbers(layer: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".N", layer)
