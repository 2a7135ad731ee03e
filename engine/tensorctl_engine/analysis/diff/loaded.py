"""What transformers makes of a model's folder, where that is not only what its files hold."""

from __future__ import annotations

import re
from collections.abc import Collection

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.checkpoint import Checkpoint, SavedTensor
from tensorctl_engine.formats.settings.config import Config, model_config

OUTPUT = "lm_head.weight"
_EMBEDDINGS = ("embed_tokens", "wte", "word_embeddings", "embeddings", "shared", "tok_embeddings")
# Older files hold these, and a model that is loaded and saved again does not.
_REBUILT = re.compile(
    r"(^|\.)((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq|embeddings\.position_ids)$"
)


def as_loaded(actual: Checkpoint, expected: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """Two models' folders, without the differences that loading them would remove."""
    ours, theirs = ({saved.name for saved in side.tensors} for side in (actual, expected))
    if ours == theirs or not (_config(actual) and _config(expected)):
        return actual, expected
    return (
        _with_tied_output(without_rebuilt(actual, theirs), theirs),
        _with_tied_output(without_rebuilt(expected, ours), ours),
    )


def without_rebuilt(side: Checkpoint, others: Collection[str | None]) -> Checkpoint:
    """Without the tensors that a loader computes afresh, unless they are among `others`."""
    dropped = {s.name or "": s for s in side.tensors if s.name not in others and _is_rebuilt(s)}
    if not dropped:
        return side
    note = f"not compared, since loaders compute them afresh: {some(list(dropped), 3)}"
    kept = [saved for saved in side.tensors if saved.name not in dropped]
    return side._replace(tensors=kept, notes=[*side.notes, note])


def embedding_of(side: Checkpoint) -> SavedTensor | None:
    """The embedding of tokens, where there is no output matrix, so that it may serve as that."""
    if any(saved.name == OUTPUT for saved in side.tensors):
        return None
    return next((s for s in side.tensors if str(s.name).split(".")[-2:][0] in _EMBEDDINGS), None)


def _config(side: Checkpoint) -> Config:
    try:
        config = model_config(side) if "config.json" in side.side_files else None
    except FileError:  # which the comparison of settings reports, unless they are skipped
        return {}
    return config if config and "model_type" in config else {}


def _is_rebuilt(saved: SavedTensor) -> bool:
    """A causal mask is named as a bias is, but is no vector."""
    name = saved.name or ""
    is_bias = name.endswith(".bias") and len(saved.content.shape or ()) == 1
    return bool(_REBUILT.search(name)) and not is_bias


def _with_tied_output(side: Checkpoint, others: Collection[str | None]) -> Checkpoint:
    embedding = embedding_of(side) if OUTPUT in others else None
    if not (embedding and _config(side).get("tie_word_embeddings")):
        return side
    note = f"{embedding.name} was also compared as {OUTPUT}, since its config ties them"
    tensors = [*side.tensors, embedding._replace(name=OUTPUT)]
    return side._replace(tensors=tensors, notes=[*side.notes, note])
