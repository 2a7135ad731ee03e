"""A GGUF's keys and computed tables against a folder's config."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorctl_engine.analysis.diff.settings.gguf.architectures import (
    ARCHITECTURES,
    USUAL_ROWS,
    Architecture,
    Row,
)
from tensorctl_engine.analysis.diff.settings.gguf.runtime import Keys, model_defaults, under
from tensorctl_engine.analysis.diff.settings.setting import (
    Doubt,
    Finding,
    Note,
    Setting,
    Words,
    by_parts,
    compared,
    name_of,
    same,
)
from tensorctl_engine.analysis.lora.adapter import alphas_for_gguf
from tensorctl_engine.core.errors import FileError
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.settings.assembly import pooling
from tensorctl_engine.formats.settings.config import (
    Config,
    read_config,
    text_model,
    with_fitting_defaults,
)
from tensorctl_engine.formats.settings.files import Files
from tensorctl_engine.formats.settings.numbers import plain_number

TABLES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# The converter computes a table in float32, which costs it up to 5e-7.
TABLE_TOLERANCE = 2e-5
_LONGEST_TABLE = 1 << 16
# The tensors show these, so that a config which leaves one out is not held to its default.
_SIZES = ("hidden_size", "num_hidden_layers", "intermediate_size", "vocab_size")
# Other keys are computed from these, or the folder's other files say what they must be.
_COMPARED_ELSEWHERE = {
    *("nextn_predict_layers", "full_attention_interval", "rope.scale_linear", "pooling_type"),
}
_POOLING = {0: "none", 1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}


def against_config(gguf: Checkpoint, prefix: str, folder: Checkpoint) -> Iterator[Finding]:
    """The GGUF is taken for ACTUAL. `prefix` starts the names of its tensors."""
    keys = gguf.gguf_keys[prefix]
    if keys.get("general.type") == "adapter":
        yield from _adapter(keys, folder)
        return
    wanted = {prefix + table: table for table in TABLES}
    tables = {wanted[saved.name]: saved.tensor for saved in gguf.tensors if saved.name in wanted}
    if not (whole := read_config(folder.side_files)):
        yield from _unverified(tables)
        if "config.json" in folder.beside:
            yield Note("config", "to compare the GGUF's settings too, name the model's folder")
        return
    name, config = str(keys.get("general.architecture")), text_model(whole)
    try:
        yield from _architecture(name, config)
        stated = under(keys, f"{name}.")
        if architecture := ARCHITECTURES.get(name):
            yield from _known(name, architecture, stated, config)
            yield from _tables(tables, with_fitting_defaults(config))
            yield from _heads_on_top(name, stated, config, folder.side_files)
        else:
            both = (row for row in USUAL_ROWS if row.key in stated and config.get(row.source))
            yield from (_setting(name, row, stated[row.key], config[row.source]) for row in both)
            yield from _unverified(tables)
            yield Note("config", f"only the usual settings were compared, as {name} is not known")
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise FileError(
            f"a setting of the GGUF or of {folder.side_files['config.json'].name} is of the "
            f"wrong type or size ({error}); mend it"
        ) from None


def _adapter(keys: Keys, folder: Checkpoint) -> Iterator[Setting]:
    """llama.cpp scales every module by one alpha over its rank."""
    if "adapter_config.json" in folder.side_files and (needed := alphas_for_gguf(folder)):
        alpha = keys.get("adapter.lora.alpha")
        agrees = all(same(alpha, float(each)) for each in needed)
        shown = needed[0] if len(needed) == 1 else needed
        yield Setting("lora alpha", alpha, shown, agrees, ("adapter.lora.alpha", "lora_alpha"))


def _architecture(name: str, config: Config) -> Iterator[Setting]:
    for known, architecture in ARCHITECTURES.items():
        if config.get("model_type") in architecture.model_types.split():
            yield compared("architecture", name, known, "general.architecture", "model_type")


def _known(
    name: str, architecture: Architecture, stated: Keys, config: Config
) -> Iterator[Finding]:
    keys, filled = model_defaults(name, stated), with_fitting_defaults(config)
    for row in architecture.rows:
        in_gguf, in_config = row.key in stated, row.source in config
        needed = _if_stated(row.needs, filled) if row.needs else filled.get(row.source)
        value = _if_stated(row.means, keys) if row.means else keys.get(row.key)
        if needed is None or (row.source in _SIZES and not in_config):
            continue
        if value in (None, []) and (row.optional or not in_config):
            continue
        setting = _setting(name, row, value, needed)
        if in_gguf or in_config or not setting.agrees:
            yield setting if in_gguf else setting._replace(unstated_in=Side.ACTUAL)
    yield from _strays(name, architecture, stated, filled)
    for source, values in architecture.builtins:
        accepted, needed = _if_stated(values, keys), filled.get(source)
        if accepted is None or needed is None:
            continue
        if needed not in accepted:
            yield compared(source, accepted[0], needed)._replace(unstated_in=Side.ACTUAL)
        elif source in config:
            yield compared(source, needed, needed)
    window = filled.get("use_sliding_window", True) and filled.get("sliding_window")
    if architecture.ignores_window and window and window < filled.get("max_position_embeddings", 0):
        text = f"llama.cpp runs {name} with no sliding window, so it differs past {window:,} tokens"
        yield Doubt("sliding window", text)


def _strays(
    name: str, architecture: Architecture, stated: Keys, config: Config
) -> Iterator[Setting]:
    """Keys that this architecture has no use for must be at their defaults, or as in the config."""
    own = {row.key for row in architecture.rows} | _COMPARED_ELSEWHERE
    defaults = model_defaults(name, {key: stated[key] for key in stated if key in own})
    for key in stated:
        if key in own or key not in defaults or same(stated[key], defaults[key]):
            continue
        rows = [row for each in ARCHITECTURES.values() for row in each.rows if row.key == key]
        if not any(same(stated[key], config.get(row.source)) for row in rows):
            row = compared(key, stated[key], defaults[key], f"{name}.{key}")
            yield row._replace(unstated_in=Side.EXPECTED)


def _if_stated(compute: Callable[[Any], Any], settings: Keys) -> Any:
    """None where that needs a setting which is neither stated nor has a known default."""
    try:
        return compute(settings)
    except KeyError:
        return None


def _setting(architecture: str, row: Row, value: Any, needed: Any) -> Setting:
    if isinstance(value, list) and not isinstance(needed, list) and len(set(value)) == 1:
        value = value[0]  # one for each layer
    name = name_of(row.source)
    if name == row.source and (row.needs or row.key.endswith("_length")):
        name = row.key  # as the value is the key's, and several keys may come from one setting
    return compared(name, value, needed, f"{architecture}.{row.key}", row.source)


def _tables(tables: dict[str, Tensor], config: Config) -> Iterator[Setting]:
    kind = config["rope_scaling.rope_type"]
    needed = {
        "rope_freqs.weight": llama3_factors(config) if kind == "llama3" else None,
        "rope_factors_long.weight": config.get("rope_scaling.long_factor"),
        "rope_factors_short.weight": config.get("rope_scaling.short_factor"),
    }
    for name, factors in needed.items():
        if name in tables:
            ours = _factors(tables[name])
            theirs = [1.0] * len(ours) if factors is None else [float(each) for each in factors]
            if len(ours) != len(theirs):
                yield Setting(name, len(ours), len(theirs), False, ("rope_scaling",), part="length")
                continue
            wrong = np.flatnonzero(~np.isclose(ours, theirs, rtol=TABLE_TOLERANCE, atol=0))
            differing = [(int(at), ours[at], plain_number(np.float32(theirs[at]))) for at in wrong]
            yield by_parts(name, differing, len(ours), "rope_scaling")
        elif factors is not None and set(factors) != {1}:
            lost = Setting(
                name, None, Words(f"the factors of {kind} rope scaling"), False, ("rope_scaling",)
            )
            yield lost._replace(unstated_in=Side.ACTUAL)


def _factors(table: Tensor) -> list[float]:
    if table.size > _LONGEST_TABLE:
        raise ValueError(f"a table of rope factors has {table.size:,} of them")
    return [plain_number(each) for each in table.numpy().astype(np.float32).reshape(-1)]


def llama3_factors(config: Config) -> list[float]:
    """By how much each frequency is slowed: not at all for short waves, fully for long ones."""
    size, factor = min(config["head_dim"], _LONGEST_TABLE), config.get("rope_scaling.factor", 8.0)
    low = config.get("rope_scaling.low_freq_factor", 1.0)
    high = config.get("rope_scaling.high_freq_factor", 4.0)
    wavelengths = 2 * np.pi * float(config["rope_theta"]) ** (np.arange(0, size, 2) / size)
    turns = config.get("original_max_position_embeddings", 8192) / wavelengths
    kept = np.clip((turns - low) / (high - low), 0, 1) if high != low else turns > low
    factors: list[float] = (1 / ((1 - kept) / factor + kept)).tolist()
    return factors


def _unverified(tables: dict[str, Tensor]) -> Iterator[Finding]:
    for name, table in tables.items():
        factors = _factors(table)
        unsound = [
            (at, f, Words("a positive number"))
            for at, f in enumerate(factors)
            if not 0 < f < np.inf
        ]
        if unsound:
            yield by_parts(name, unsound, len(factors))
        else:
            yield Note(name, f"{name} was not compared, as no config says what it should hold")


def _heads_on_top(name: str, stated: Keys, config: Config, files: Files) -> Iterator[Setting]:
    """How an embedding model pools its tokens, and what a classifier calls its classes."""
    if mode := pooling(files):
        value = _POOLING.get(stated.get("pooling_type", 0), "unknown")
        yield compared("pooling", value, mode, f"{name}.pooling_type")
    if (labels := stated.get("classifier.output_labels")) and (named := config.get("id2label")):
        needed = [named[key] for key in sorted(named, key=int)]
        yield compared("id2label", labels, needed, f"{name}.classifier.output_labels")
