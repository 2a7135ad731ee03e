"""Reading a LoRA adapter, as peft or llama.cpp saves it."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from tensorctl_engine.core.errors import FileError, UsageError
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.io.validation import damaged, parse_json

_CONFIG = "adapter_config.json"
_MAX_CONFIG_BYTES = 16 << 20

# Any other key that is set makes a variant whose merge is not the plain sum.
_KNOWN_KEYS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("fan_in_fan_out", "init_lora_weights", "modules_to_save", "ensure_weight_tying"),
    # The tensors show these.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    # These describe the adapter, or matter only in training or under a key that is not known.
    *("task_type", "auto_mapping", "base_model_name_or_path", "revision", "peft_version"),
    *("inference_mode", "lora_dropout", "runtime_config", "eva_config", "merge_weights"),
    *("megatron_core", "qalora_group_size", "unsloth_fixed"),
}
# Other ways to start, such as PiSSA's, also change the base model.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")

_PEFT_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_GGUF_FACTOR = re.compile(r"(.+)\.lora_([ab])")
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save(\.default)?)\.")


class Role(Enum):
    DOWN = auto()  # A
    UP = auto()  # B
    WHOLE = auto()  # it takes the place of the base model's tensor


class Purpose(NamedTuple):
    role: Role
    weight: str  # the name in the base model
    is_embedding: bool = False


class LowRank(NamedTuple):
    up: SavedTensor
    down: SavedTensor
    scale: float
    is_embedding: bool


class Adapter(NamedTuple):
    """Its two mappings are by the names in the base model."""

    changes: dict[str, LowRank]
    replacements: dict[str, SavedTensor]
    fan_in_fan_out: bool
    keeps_weights_tied: bool  # whether what it has for the output matrix only repeats the embedding


def role_of(name: str) -> Purpose:
    """What the adapter's tensor of that name is for."""
    plain = _WRAPPERS.sub("", name)
    if found := _PEFT_FACTOR.fullmatch(plain):
        role = Role.DOWN if found[3] == "A" else Role.UP
        return Purpose(role, f"{found[1]}.weight", is_embedding=bool(found[2]))
    if found := _GGUF_FACTOR.fullmatch(plain):
        role = Role.DOWN if found[2] == "a" else Role.UP
        return Purpose(role, found[1], is_embedding=found[1] == "token_embd.weight")
    return Purpose(Role.WHOLE, plain)


def read_adapter(checkpoint: Checkpoint) -> Adapter:
    """Refuses one that is damaged, or of a variant whose merge is not known."""
    by_role: dict[Role, dict[str, SavedTensor]] = defaultdict(dict)
    for saved in checkpoint.tensors:
        role, weight, _ = role_of(saved.name or "")
        if by_role[role].setdefault(weight, saved) is not saved:
            raise UsageError(
                f"{saved.reference} and {by_role[role][weight].reference} are both for {weight}; "
                "name the folder of one adapter"
            )
    ups, downs, replacements = by_role[Role.UP], by_role[Role.DOWN], by_role[Role.WHOLE]
    config = _config_of(checkpoint)
    for saved in replacements.values():
        if "lora_" in (saved.name or ""):
            raise _unknown_variant(saved.file, f"it has the tensor {saved.name}")
    for weight in sorted(ups.keys() ^ downs.keys()):
        saved = ups.get(weight) or downs[weight]
        raise damaged(saved.file, f"{saved.name} lacks the other factor of its product")
    if not ups:
        raise UsageError(f"{config.file} is not that of a LoRA adapter: it has no lora_A or lora_B")
    changes = {w: _low_rank(w, ups[w], downs[w], config) for w in downs}
    _require_saved_modules(config, replacements)
    return Adapter(
        changes, replacements, config.flag("fan_in_fan_out"), config.flag("ensure_weight_tying")
    )


def alphas_for_gguf(checkpoint: Checkpoint) -> list[float]:
    """Each `adapter.lora.alpha` that some module of this peft adapter needs in a GGUF.

    llama.cpp divides one alpha by each module's rank. The list is empty if there is no config.
    """
    if _CONFIG not in checkpoint.side_files and _CONFIG not in checkpoint.beside:
        return []
    changes = read_adapter(checkpoint).changes.values()
    return sorted({float(f"{each.scale * each.down.tensor.shape[0]:.12g}") for each in changes})


class _Config(NamedTuple):
    file: str
    keys: Mapping[str, Any]

    def flag(self, key: str) -> bool:
        if not isinstance(value := self.keys.get(key) or False, bool):
            raise damaged(self.file, f"{key} must be true or false, not {value!r}")
        return value

    def number_for(self, module: str, key: str, patterns_key: str) -> float:
        """The value of the first pattern that names the module, or else that of `key`."""
        patterns = self.keys.get(patterns_key) or {}
        if not isinstance(patterns, dict):
            raise damaged(self.file, f"{patterns_key} must map patterns to numbers")
        try:
            named = (n for each, n in patterns.items() if re.match(rf"(.*\.)?({each})$", module))
            number: Any = next(named, self.keys.get(key))
        except (re.error, RecursionError, OverflowError) as error:
            raise damaged(self.file, f"{patterns_key} has a faulty pattern ({error})") from None
        if type(number) not in (int, float) or not abs(number) < 1e30:
            raise damaged(self.file, f"{key} must be a number, not {number!r}")
        return float(number)


def _config_of(checkpoint: Checkpoint) -> _Config:
    file = checkpoint.tensors[0].file if checkpoint.tensors else "the adapter"
    if checkpoint.metadata.get("adapter.type") == "lora":
        return _Config(file, {"lora_alpha": checkpoint.metadata.get("adapter.lora.alpha")})
    source = checkpoint.side_files.get(_CONFIG) or checkpoint.beside.get(_CONFIG)
    if source is None:
        raise FileError(f"there is no {_CONFIG} beside {file}, so the adapter's scale is not known")
    if source.size > _MAX_CONFIG_BYTES:
        raise damaged(source.name, "it is larger than 16 MiB")
    keys = parse_json(source.read(0, source.size), source.name, "its text")
    if not isinstance(keys, dict):
        raise damaged(source.name, "it is not a JSON object")
    if (kind := keys.get("peft_type", "LORA")) != "LORA":
        raise _unknown_variant(source.name, f"its peft_type is {kind}")
    if (start := keys.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise _unknown_variant(source.name, f"init_lora_weights is {start}, which changes the base")
    for key, value in keys.items():
        if value and key not in _KNOWN_KEYS:
            raise _unknown_variant(source.name, f"it sets {key}")
    return _Config(source.name, {"r": None, **keys})


def _low_rank(weight: str, up: SavedTensor, down: SavedTensor, config: _Config) -> LowRank:
    is_embedding = role_of(down.name or "").is_embedding
    if is_embedding and down.format == "gguf" and len(down.tensor.shape) == 2:
        down = down._replace(content=down.tensor.permuted((1, 0)))
    shapes = up.tensor.shape, down.tensor.shape
    if min(map(len, shapes)) < 2 or shapes[0][1] != shapes[1][0] or not down.tensor.size:
        raise damaged(up.file, f"{up.name} and {down.name} cannot be multiplied")
    module, rank = weight.removesuffix(".weight"), shapes[1][0]
    if "r" in config.keys and (stated := config.number_for(module, "r", "rank_pattern")) != rank:
        raise damaged(config.file, f"it gives {module} the rank {stated:g}, and its tensors {rank}")
    alpha = config.number_for(module, "lora_alpha", "alpha_pattern")
    scale = alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)
    return LowRank(up, down, scale, is_embedding)


def _require_saved_modules(config: _Config, replacements: Mapping[str, SavedTensor]) -> None:
    """A merge of the rest would pass, though the adapter has lost what was trained."""
    saved = config.keys.get("modules_to_save") or []
    if not isinstance(saved, list):
        raise damaged(config.file, "modules_to_save must be a list of names")
    # peft lists several names for a classifier's head, of which a model has one.
    if saved and not any(f"{module}." in name for module in saved for name in replacements):
        raise damaged(config.file, f"its modules_to_save has {saved[0]}, and its tensors do not")


def _unknown_variant(file: str, sign: str) -> UsageError:
    return UsageError(
        f"there is no verdict, since {file} is not a plain LoRA adapter: {sign}; "
        "merge it with peft, and compare with the result"
    )
