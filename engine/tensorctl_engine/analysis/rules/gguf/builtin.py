"""The built-in rules between a GGUF of a known architecture and its original."""

from __future__ import annotations

import glob
from collections.abc import Iterator, Sequence
from functools import partial

from tensorctl_engine.analysis.diff.pairing import Named
from tensorctl_engine.analysis.rules.gguf.adapters import adapter_source, infer_heads
from tensorctl_engine.analysis.rules.gguf.architectures import ARCHITECTURES
from tensorctl_engine.analysis.rules.gguf.conversion import Conversion, Source
from tensorctl_engine.analysis.rules.gguf.sizes import Sizes
from tensorctl_engine.analysis.rules.rule import Rules, escaped
from tensorctl_engine.core.side import Side
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.settings.config import model_config
from tensorctl_engine.formats.settings.tokenizer import token_count


def rules_of_architecture(
    architecture: str,
    gguf_side: Side,
    checkpoints: tuple[Checkpoint, Checkpoint],
    tensors: tuple[Named, Named],
) -> Rules:
    """Empty where they join no two tensors. Both pairs hold ACTUAL's, and then EXPECTED's."""
    original = checkpoints[gguf_side.other]
    in_gguf, in_original = tensors[gguf_side], tensors[gguf_side.other]
    config = model_config(original)
    sizes = Sizes(architecture, config or {}, checkpoints[gguf_side].metadata, gguf_side)
    conversion = Conversion(in_gguf, in_original, sizes)
    sources = [Source(name, name) for name in in_original]
    notes = conversion.notes
    if any(name.endswith((".lora_a", ".lora_b")) for name in in_gguf):
        # A runtime takes the base model's own copy of a layer that an adapter also saved.
        conversion.unused += [name for name in in_original if ".base_layer." in name]
        sources = [adapter_source(name) for name in in_original if ".base_layer." not in name]
        notes += _inferred_heads(sizes, sources, in_gguf, in_original)
    for source in sources:
        conversion.add(source)
    rules = [escaped(rule) for rule in conversion.rules(partial(_text_tokens, original, sizes))]
    if not rules:
        return Rules(())
    if sizes.taken_on_trust:
        keys = " and ".join(dict.fromkeys(sizes.taken_on_trust))
        notes.append(f"took ACTUAL's {keys} on trust, since EXPECTED has no config that says")
    return Rules(
        rules=rules if gguf_side == Side.ACTUAL else [rule.reversed() for rule in rules],
        leave_out=_globs_for(conversion.unused, [*in_gguf, *in_original]),
        builtin=architecture,
        notes=list(dict.fromkeys(notes)),
    )


def _globs_for(chosen: Sequence[str], names: Sequence[str]) -> list[str]:
    """A few patterns that match the `chosen` among `names`, and no other."""

    def prefixes(name: str) -> list[str]:
        return [name[: at + 1] for at, letter in enumerate(name) if letter == "."]

    if not chosen:
        return []
    taken = {prefix for name in set(names) - set(chosen) for prefix in prefixes(name)}
    globs = []
    for name in chosen:
        free = [prefix for prefix in prefixes(name)[:-1] if prefix not in taken]
        globs.append(f"{glob.escape(free[0])}*" if free else glob.escape(name))
    return list(dict.fromkeys(globs))


def _inferred_heads(
    sizes: Sizes, sources: list[Source], in_gguf: Named, adapter: Named
) -> Iterator[str]:
    conventions = ARCHITECTURES[sizes.architecture].conventions
    is_wanted = any("half" in each.sizes for each in conventions) and not sizes.is_stated("head")
    if is_wanted and (length := infer_heads(sizes, sources, in_gguf, adapter)):
        yield (
            f"the rows of q and k are in the order for heads of length {length}; "
            "to check that, put the base model's config.json in the adapter's folder"
        )


def _text_tokens(original: Checkpoint, sizes: Sizes) -> int | None:
    """A last token that only stands for an image is never looked up in the embedding."""
    count = token_count(original)
    image = sizes.config.get("image_token_index", sizes.config.get("image_token_id"))
    return count - 1 if count and image == count - 1 else count
