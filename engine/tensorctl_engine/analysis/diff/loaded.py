"""What transformers makes of a model's folder, where that is not only what its files hold."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.formats.settings.config import Config, model_config

OUTPUT = "lm_head.weight"
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|(word_|tok_)?embeddings|shared)\.weight$")
# Older files hold these, and a model that is loaded and saved again does not.
_REBUILT = re.compile(
    r"(^|\.)((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq|embeddings\.position_ids)$"
)


def as_loaded(side: Checkpoint, other: Checkpoint) -> tuple[Checkpoint, set[str]]:
    """`side` with a tied output matrix where `other` has one, and its names that need no partner.

    A GGUF's own rules see to both.
    """
    own, others = ({s.name or "": s for s in each.tensors} for each in (side, other))
    rebuilt = rebuilt_names(own, others)
    embedding = embedding_of(own) if OUTPUT in others else None
    if other.gguf_keys or not (rebuilt or embedding) or not (config := _config(side)):
        return side, set()
    notes = list(side.notes)
    if rebuilt:
        notes.append(f"these need no partner, as loaders compute them afresh: {some(rebuilt, 3)}")
    if not (embedding and embedding in others and config.get("tie_word_embeddings")):
        return side._replace(notes=notes), set(rebuilt)
    notes.append(f"{embedding} also stands for {OUTPUT}, since its config ties them")
    tensors = [*side.tensors, own[embedding]._replace(name=OUTPUT)]
    return side._replace(tensors=tensors, notes=notes), {*rebuilt, OUTPUT}


def embedding_of(names: Collection[str]) -> str | None:
    """The embedding of tokens, where there is no output matrix, so that it may serve as that."""
    if OUTPUT in names:
        return None
    return next(filter(_EMBEDDING.search, names), None)


def _config(side: Checkpoint) -> Config:
    try:
        config = model_config(side) if "config.json" in side.side_files else None
    except FileError:  # which the comparison of settings reports, unless they are skipped
        return {}
    return config if config and "model_type" in config else {}


def rebuilt_names(tensors: Mapping[str, SavedTensor], others: Collection[str]) -> list[str]:
    """Those of `tensors` that a loader computes afresh, and that `others` does not name."""
    return [name for name, saved in tensors.items() if name not in others and _is_rebuilt(saved)]


def _is_rebuilt(saved: SavedTensor) -> bool:
    """A causal mask is named as a bias is, but is no vector."""
    name = saved.name or ""
    is_bias = name.endswith(".bias") and len(saved.content.shape or ()) == 1
    return bool(_REBUILT.search(name)) and not is_bias
