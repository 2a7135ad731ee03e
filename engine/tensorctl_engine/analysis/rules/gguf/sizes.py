"""The sizes that an architecture's conventions need, such as the number of heads."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tensorctl_engine.core.errors import UsageError
from tensorctl_engine.core.side import Side


class _Stated(NamedTuple):
    """Where each side states a size. The first key that is there counts."""

    in_config: tuple[str, ...]
    in_gguf: tuple[str, ...]  # after the architecture's name


_STATED = {
    "head": _Stated(("num_attention_heads",), ("attention.head_count",)),
    "kv_head": _Stated(
        ("num_key_value_heads", "num_attention_heads"),
        ("attention.head_count_kv", "attention.head_count"),
    ),
    "value_length": _Stated(("v_head_dim",), ("attention.value_length_mla",)),
    "latent": _Stated(("kv_lora_rank",), ("attention.kv_lora_rank",)),
    "key_head": _Stated(("linear_num_key_heads",), ("ssm.group_count",)),
    "value_head": _Stated(("linear_num_value_heads",), ("ssm.time_step_rank",)),
    "key_length": _Stated(("linear_key_head_dim",), ("ssm.state_size",)),
}


def _first_position(sizes: Sizes) -> int:
    padding = sizes.config.get("pad_token_id")
    is_roberta = sizes.config.get("model_type") in ("roberta", "xlm-roberta", "camembert")
    return padding + 1 if is_roberta and type(padding) is int else 0


_DERIVED: dict[str, Callable[[Sizes], int]] = {
    "half": lambda _: 2,
    "group": lambda sizes: max(1, sizes["value_head"] // sizes["key_head"]),
    "query_and_key_rows": lambda sizes: 2 * sizes["key_head"] * sizes["key_length"],
    "first_position": _first_position,
}


class Sizes(dict[str, int]):
    """Each is looked up when it is first needed, in EXPECTED before the file under test.

    config: the original's config.json, or nothing
    gguf_keys: the GGUF's metadata
    """

    def __init__(
        self,
        architecture: str,
        config: Mapping[str, Any],
        gguf_keys: Mapping[str, Any],
        gguf_side: Side,
    ) -> None:
        self.architecture, self.config = architecture, config
        self._gguf_keys, self._gguf_side = gguf_keys, gguf_side
        self.taken_on_trust: list[str] = []  # the keys that only ACTUAL states

    def __missing__(self, name: str) -> int:
        self[name] = _DERIVED[name](self) if name in _DERIVED else self._stated(name)
        return self[name]

    def is_stated(self, name: str) -> bool:
        return any(stated.get(key) is not None for _, stated, key in self._places(name))

    def _places(self, name: str) -> list[tuple[Side, Mapping[str, Any], str]]:
        in_config, in_gguf = _STATED[name]
        places = [(self._gguf_side.other, self.config, key) for key in in_config]
        places += [(self._gguf_side, self._gguf_keys, f"{self.architecture}.{k}") for k in in_gguf]
        return sorted(places, key=lambda place: place[0] != Side.EXPECTED)

    def _stated(self, name: str) -> int:
        for side, stated, key in self._places(name):
            if (size := stated.get(key)) is None:
                continue
            if type(size) is not int or size < 1:
                raise UsageError(f"{side.name}'s {key} must be a whole number above 0, not {size}")
            if side == Side.ACTUAL:
                self.taken_on_trust.append(key)
            return size
        in_config, in_gguf = _STATED[name]
        raise UsageError(
            f"the tensors of a {self.architecture} GGUF cannot be paired without {in_config[0]}, "
            f"and there is neither a config.json with it nor {self.architecture}.{in_gguf[0]} in "
            "the GGUF; put the model's config.json beside the original's weights"
        )
