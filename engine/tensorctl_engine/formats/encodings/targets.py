"""Which layers a quantization_config says are quantised, and whether the tensors bear it out.

A config names classes, such as Linear, which no file of weights records. So a plain layer is held
against it only where its name, or a quantised layer of the same name, shows what it is.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from tensorctl_engine.formats.encodings.config import Config, config_misfit

_CLASS = re.compile(r"[A-Z]\w*")
_LINEAR = re.compile(r"(^|\.)(([qkvo]|qkv|out|gate|up|gate_up|down)_proj|fc\d*|query|key|value)$")
_SKIP_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "llm_int8_skip_modules")
# These quantise every Linear that they are not told to skip.
_EVERY_LINEAR = ("compressed-tensors", "bitsandbytes")
# These record each weight's form with the weight, or quantise only one kind of layer.
_LAYER_BY_LAYER = ("mlx", "torchao", "mxfp4")


class Targets:
    def __init__(self, config: Config, file: str) -> None:
        """`file` is one of weights beside the config, for messages."""
        self.config = config
        self._file = file
        self._method = config.get("quant_method")
        self._skipped = [each for key in _SKIP_LISTS for each in self._texts(config, key)]
        self._skipped_names = {each.removeprefix("model.") for each in self._skipped}

    def groups_of(self, layer: str) -> list[Config]:
        """The config_groups that quantise this layer's weight: by its name, or else by a class."""
        groups = self._weight_groups()
        if named := [group for group in groups if self._names(group, layer)]:
            return named
        return [group for group in groups if self._targets_a_class(group)]

    def overrides_of(self, layer: str) -> Config | None:
        """What GPTQ's `dynamic` says of this layer, or None where it leaves the layer plain."""
        for pattern, overrides in self._objects(self.config, "dynamic").items():
            if self._matches(pattern.removeprefix("+:").removeprefix("-:"), layer):
                return None if pattern.startswith("-:") else overrides
        return {}

    def require_fit(self, quantized: Collection[str], plain: Collection[str]) -> None:
        """Both are names of layers. `plain` are those whose weight is a matrix of floats."""
        if cause := next(self._misfits(quantized, plain), None):
            raise config_misfit(self._file, cause)

    def _misfits(self, quantized: Collection[str], plain: Collection[str]) -> Iterator[str]:
        has_groups = bool(self._weight_groups())
        for layer in quantized:
            if self._skips(layer):
                yield f"it leaves out '{layer}', which is quantised"
            if has_groups and not self.groups_of(layer):
                yield f"none of its targets is '{layer}', which is quantised"
        if self._method == "compressed-tensors" and not has_groups:
            return  # it quantises only activations or the cache
        kinds = set(map(_without_numbers, quantized))
        unexcused = [layer for layer in plain if not self._may_skip(layer)]
        for layer in unexcused:
            if self._targets(layer, kinds):
                yield f"it targets '{layer}', which is not quantised"
        if not quantized and any("lora_" not in layer for layer in unexcused):
            yield "no weight is quantised"

    def _targets(self, layer: str, quantized_kinds: Collection[str]) -> bool:
        if self._method in _LAYER_BY_LAYER:
            return False
        is_linear = self._method in _EVERY_LINEAR and bool(_LINEAR.search(layer))
        if groups := self._weight_groups():
            if any(self._names(group, layer) for group in groups):
                return True
            if not any("Linear" in self._texts(group, "targets") for group in groups):
                return False
            is_linear |= layer == "lm_head"
        return is_linear or _without_numbers(layer) in quantized_kinds

    def _skips(self, layer: str) -> bool:
        """As the method's loader reads its lists."""
        if self._method == "mlx":
            return self.config.get(layer) is False
        if self._method == "compressed-tensors":
            return any(self._is_named(each, layer) for each in self._skipped)
        return self.overrides_of(layer) is None or any(
            layer.endswith(each) or self._matches(rf"(?:{each})(?:(?<=\.)|(?=\.|$))", layer)
            for each in self._skipped
        )

    def _may_skip(self, layer: str) -> bool:
        """Also by a looser reading, since a model in memory may nest its layers otherwise."""
        inner = layer.removeprefix("model.")
        if inner in self._skipped_names or self._skips(layer):
            return True
        return any(
            f".{each}." in f".{inner}." or each.endswith(f".{inner}")
            for each in self._skipped_names
        )

    def _weight_groups(self) -> list[Config]:
        groups = self._objects(self.config, "config_groups").values()
        return [group for group in groups if isinstance(group.get("weights"), dict)]

    def _targets_a_class(self, group: Config) -> bool:
        targets = self._texts(group, "targets")
        return not targets or any(map(_CLASS.fullmatch, targets))

    def _names(self, group: Config, layer: str) -> bool:
        return any(self._is_named(target, layer) for target in self._texts(group, "targets"))

    def _is_named(self, target: str, layer: str) -> bool:
        return self._matches(target[3:], layer) if target.startswith("re:") else target == layer

    def _matches(self, pattern: str, layer: str) -> bool:
        try:
            return re.match(pattern, layer) is not None
        except re.error as error:
            raise config_misfit(self._file, f"'{pattern}' is not a pattern ({error})") from None

    def _texts(self, holder: Config, key: str) -> list[str]:
        texts = holder.get(key) or []
        if not isinstance(texts, list) or not all(isinstance(each, str) for each in texts):
            raise config_misfit(self._file, f"its {key} is not a list of names")
        return texts

    def _objects(self, holder: Config, key: str) -> dict[str, Config]:
        objects = holder.get(key) or {}
        if not isinstance(objects, dict) or not all(isinstance(o, dict) for o in objects.values()):
            raise config_misfit(self._file, f"its {key} make no sense")
        return objects


def _without_numbers(layer: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".N", layer)
