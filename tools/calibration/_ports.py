"""Random models, ports of them in the styles of real frameworks, and faults to plant in those."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from random import Random
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]
WIDTH, HEADS = 16, 2


class Slot(NamedTuple):
    layer: int | None
    role: str
    parameter: str  # weight or bias


Model = dict[Slot, Array]  # in the order of use, and in PyTorch's layout
Tensors = dict[str, Array]


class Style(NamedTuple):
    """How a framework or a library saves a model."""

    layer: str  # `{n}` is its number, `{s}` and `{b}` its stage and block, and `{}` the module
    modules: str  # a name for each role of its family; `@` counts the modules of one name
    parameters: tuple[str, str] = (".weight", ".bias")
    transposes: bool = False
    splits_heads: bool = False
    rotary: bool = False
    stacks_layers: bool = False
    first_layer: int = 0
    telling: bool = True  # whether its names say what each tensor is for


class Family(NamedTuple):
    roles: Sequence[str]
    outside_layers: Sequence[str]
    make: Callable[[Random], Model]
    styles: dict[str, Style]


def _filled(shapes: Sequence[tuple[int | None, str, tuple[int, ...]]], random: Random) -> Model:
    values, with_biases = np.random.default_rng(random.getrandbits(32)), random.random() < 0.6
    model = {}
    for layer, role, shape in shapes:
        model[Slot(layer, role, "weight")] = values.standard_normal(shape, np.float32)
        if with_biases and role not in ("embed", "head"):
            model[Slot(layer, role, "bias")] = values.standard_normal(shape[:1], np.float32)
    return model


def _transformer(random: Random) -> Model:
    square, keys = (WIDTH, WIDTH), (random.choice([WIDTH, WIDTH // 2]), WIDTH)
    layer = {"norm1": (WIDTH,), "q": square, "k": keys, "v": keys, "o": square, "norm2": (WIDTH,)}
    layer |= {"gate": (40, WIDTH), "up": (40, WIDTH), "down": (WIDTH, 40)}
    if random.random() < 0.5:
        del layer["gate"]
    layers = [(n, *each) for n in range(random.choice([2, 3, 4, 6])) for each in layer.items()]
    ends = [(None, "final", (WIDTH,)), (None, "head", (50, WIDTH))]
    return _filled([(None, "embed", (50, WIDTH)), *layers, *ends], random)


def _convnet(random: Random) -> Model:
    shapes: list[tuple[int | None, str, tuple[int, ...]]] = [(None, "embed", (8, 3, 3, 3))]
    for n in range(random.choice([4, 6, 8])):
        shapes += [(n, "conv1", (8, 8, 3, 3)), (n, "norm1", (8,))]
        shapes += [(n, "conv2", (8, 8, 3, 3)), (n, "norm2", (8,))]
    return _filled([*shapes, (None, "final", (8,)), (None, "head", (10, 8))], random)


_FLAX, _KERAS, _PADDLE = ("/kernel", "/bias"), ("/vars/0", "/vars/1"), (".w_0", ".b_0")
_LLAMA = (
    "model.embed_tokens input_layernorm self_attn.q_proj self_attn.k_proj self_attn.v_proj "
    "self_attn.o_proj post_attention_layernorm mlp.gate_proj mlp.up_proj mlp.down_proj "
    "model.norm lm_head"
)
_TIMM = (
    "patch_embed norm1 attn.qkv attn.qkv attn.qkv attn.proj norm2 mlp.gate mlp.fc1 mlp.fc2 "
    "norm head"
)
_OPAQUE = "ta na xa xb xc xd nb ya yb yc nc tb"
TRANSFORMERS = Family(
    roles="embed norm1 q k v o norm2 gate up down final head".split(),  # noqa: SIM905
    outside_layers=("embed", "final", "head"),
    make=_transformer,
    styles={
        "llama": Style("model.layers.{n}.{}", _LLAMA),
        "prefixed": Style("lm.model.layers.{n}.{}", _LLAMA.replace("model.", "lm.model.")),
        "paddlenlp": Style("llama.layers.{n}.{}", _LLAMA, transposes=True),
        "gguf": Style(
            "blk.{n}.{}",
            "token_embd attn_norm attn_q attn_k attn_v attn_output ffn_norm ffn_gate ffn_up "
            "ffn_down output_norm output",
            rotary=True,
        ),
        "meta": Style(
            "layers.{n}.{}",
            "tok_embeddings attention_norm attention.wq attention.wk attention.wv attention.wo "
            "ffn_norm feed_forward.w1 feed_forward.w3 feed_forward.w2 norm output",
            rotary=True,
        ),
        "gpt2": Style(
            "transformer.h.{n}.{}",
            "transformer.wte ln_1 attn.c_attn attn.c_attn attn.c_attn attn.c_proj ln_2 mlp.c_gate "
            "mlp.c_fc mlp.c_proj transformer.ln_f lm_head",
            transposes=True,
        ),
        "timm": Style("blocks.{n}.{}", _TIMM),
        "stages": Style("stages.{s}.blocks.{b}.{}", _TIMM),
        "bert": Style(
            "encoder.layer.{n}.{}",
            "embeddings.word_embeddings attention.output.LayerNorm attention.self.query "
            "attention.self.key attention.self.value attention.output.dense output.LayerNorm "
            "intermediate.gate intermediate.dense output.dense cls.transform.LayerNorm classifier",
        ),
        "t5": Style(
            "decoder.block.{n}.{}",
            "shared layer.0.layer_norm layer.0.SelfAttention.q layer.0.SelfAttention.k "
            "layer.0.SelfAttention.v layer.0.SelfAttention.o layer.1.layer_norm "
            "layer.1.DenseReluDense.wi_0 layer.1.DenseReluDense.wi_1 layer.1.DenseReluDense.wo "
            "decoder.final_layer_norm lm_head",
        ),
        "bart": Style(
            "model.decoder.layers.{n}.{}",
            "model.embed_tokens self_attn_layer_norm self_attn.q_proj self_attn.k_proj "
            "self_attn.v_proj self_attn.out_proj final_layer_norm gate fc1 fc2 "
            "model.layer_norm proj_out",
        ),
        "flax": Style(
            "params/Block_{n}/{}",
            "params/Embed_0 LayerNorm_0 Attention_0/query Attention_0/key Attention_0/value "
            "Attention_0/out LayerNorm_1 Mlp_0/gate Mlp_0/Dense_0 Mlp_0/Dense_1 "
            "params/LayerNorm_0 params/Dense_0",
            _FLAX,
            transposes=True,
            splits_heads=True,
        ),
        "scan": Style(
            "decoder/layers/{}",
            "token_embedder pre_self_attention_norm self_attention/query self_attention/key "
            "self_attention/value self_attention/out post_self_attention_norm mlp/wi_0 mlp/wi_1 "
            "mlp/wo decoder/decoder_norm decoder/logits_dense",
            _FLAX,
            transposes=True,
            stacks_layers=True,
        ),
        "lists": Style(
            "{}.{n}", "embed attn_norms qs ks vs outs ffn_norms gates ups downs ln_f head"
        ),
        "opaque": Style("net.{n}.{}", _OPAQUE, first_layer=1, telling=False),
        "keras": Style(
            "layers/{}",
            "layers/embedding@ norm@ dense@ dense@ dense@ dense@ norm@ dense@ dense@ dense@ "
            "layers/norm@ layers/dense@",
            _KERAS,
            transposes=True,
            telling=False,
        ),
        "paddle": Style(
            "{}",
            "embedding_@ layer_norm_@ linear_@ linear_@ linear_@ linear_@ layer_norm_@ linear_@ "
            "linear_@ linear_@ layer_norm_@ linear_@",
            _PADDLE,
            transposes=True,
            telling=False,
        ),
    },
)
CONVNETS = Family(
    roles=("embed", "conv1", "norm1", "conv2", "norm2", "final", "head"),
    outside_layers=("embed", "final", "head"),
    make=_convnet,
    styles={
        "torchvision": Style("layer{s}.{b}.{}", "conv1 conv1 bn1 conv2 bn2 norm fc"),
        "transformers": Style(
            "encoder.stages.{s}.layers.{b}.{}",
            "embedder.convolution layer.0.convolution layer.0.normalization layer.1.convolution "
            "layer.1.normalization layernorm classifier.1",
        ),
        "flat": Style("blocks.{n}.{}", "stem conv_a norm_a conv_b norm_b norm head"),
        "flax": Style(
            "ResNetBlock_{n}/{}",
            "conv_init Conv_0 BatchNorm_0 Conv_1 BatchNorm_1 bn_final Dense_0",
            _FLAX,
            transposes=True,
        ),
        "sequential": Style(
            "features.{}", "features.@ @ @ @ @ features.@ classifier", telling=False
        ),
        "keras": Style(
            "layers/{}",
            "layers/conv2d@ conv2d@ norm@ conv2d@ norm@ layers/norm@ layers/dense@",
            _KERAS,
            transposes=True,
            telling=False,
        ),
    },
)


def in_rotary_order(array: Array) -> Array:
    halves = array.reshape(-1, 2, WIDTH // HEADS // 2, *array.shape[1:])
    return halves.swapaxes(1, 2).reshape(array.shape)


def saved(model: Model, family: Family, style: Style, seed: int) -> Tensors:
    """`model` as that style saves it. `seed` decides how its layers are cut into stages."""
    modules = dict(zip(family.roles, style.modules.split(), strict=True))
    layers = 1 + max(slot.layer or 0 for slot in model)
    starts = [0, *accumulate(Random(seed).choices([1, 2, 3], k=layers))]
    counts: Counter[str] = Counter()
    counted: dict[tuple[int | None, str], str] = {}
    pieces: dict[str, dict[int | None, list[Array]]] = {}
    for slot, array in model.items():
        name = modules[slot.role]
        if slot.layer is not None:
            stage = max(at for at, start in enumerate(starts) if start <= slot.layer)
            number, block = slot.layer + style.first_layer, slot.layer - starts[stage]
            name = style.layer.format(name, n=number, s=stage, b=block)
        if "@" in name and slot[:2] not in counted:
            serial = str(counts[name])
            if style.parameters == _KERAS:
                serial = f"_{serial}" if counts[name] else ""
            counted[slot[:2]] = name.replace("@", serial)
            counts[name] += 1
        name = counted.get(slot[:2], name) + style.parameters[slot.parameter == "bias"]
        pieces.setdefault(name, {}).setdefault(slot.layer, []).append(_laid_out(slot, array, style))
    axis = -1 if style.transposes else 0
    tensors = {}
    for name, by_layer in pieces.items():
        fused = [np.concatenate(own, axis) for own in by_layer.values()]
        tensors[name] = np.stack(fused) if len(fused) > 1 else fused[0]
    return tensors


def _laid_out(slot: Slot, array: Array, style: Style) -> Array:
    if style.rotary and slot.role in ("q", "k"):
        array = in_rotary_order(array)
    if style.transposes and array.ndim == 4:
        array = array.transpose(2, 3, 1, 0)
    elif style.transposes and slot.role != "embed":
        array = array.T
    if style.splits_heads and slot.role in ("q", "k", "v"):
        array = array.reshape(*array.shape[:-1], -1, WIDTH // HEADS)
    return array


class Fault(NamedTuple):
    """Either function gives None, or changes nothing, where the fault cannot be planted."""

    in_model: Callable[[Model, Random], Model | None] = lambda model, _: model
    in_names: Callable[[Tensors, Random], Tensors | None] = lambda tensors, _: tensors
    needs_telling_names: bool = False


def _exchanged(model: Model, pairs: Sequence[tuple[Slot, Slot]]) -> Model | None:
    if not pairs or any(model[one].shape != model[other].shape for one, other in pairs):
        return None
    moved = dict(pairs) | {other: one for one, other in pairs}
    return {slot: model[moved.get(slot, slot)] for slot in model}


def _layers(model: Model) -> list[int]:
    return sorted({slot.layer for slot in model if slot.layer is not None})


def _two_alike(model: Model, random: Random, parameter: str = "weight") -> tuple[str, str] | None:
    own = {s.role: a.shape for s, a in model.items() if s.layer == 0 and s.parameter == parameter}
    pairs = [(one, other) for one in own for other in own if one < other and own[one] == own[other]]
    return random.choice(pairs) if pairs else None


def _two_layers(model: Model, random: Random) -> Model | None:
    one, other = random.sample(_layers(model), 2)
    return _exchanged(model, [(s, s._replace(layer=other)) for s in model if s.layer == one])


def _module_between_layers(model: Model, random: Random) -> Model | None:
    one, other = random.sample(_layers(model), 2)
    role = random.choice([slot.role for slot in model if slot.layer == one])
    own = [slot for slot in model if slot[:2] == (one, role)]
    return _exchanged(model, [(slot, slot._replace(layer=other)) for slot in own])


def _two_modules(*, every_layer: bool, only_biases: bool = False) -> Callable[..., Model | None]:
    def plant(model: Model, random: Random) -> Model | None:
        one, other = _two_alike(model, random, "bias" if only_biases else "weight") or ("", "")
        layers = _layers(model) if every_layer else [random.choice(_layers(model))]
        own = [slot for slot in model if slot.role == one and slot.layer in layers]
        own = [slot for slot in own if slot.parameter == "bias" or not only_biases]
        return _exchanged(model, [(slot, slot._replace(role=other)) for slot in own])

    return plant


def _embedding_and_head(model: Model, _: Random) -> Model | None:
    return _exchanged(model, [(Slot(None, "embed", "weight"), Slot(None, "head", "weight"))])


def _scale_and_bias(model: Model, _: Random) -> Model | None:
    biases = [slot for slot in model if slot.role == "norm1" and slot.parameter == "bias"]
    return _exchanged(model, [(slot, slot._replace(parameter="weight")) for slot in biases])


def _norms_moved_up(model: Model, _: Random) -> Model | None:
    """Each norm is in the place of the next, and the final one is in the first."""
    moved = dict(model)
    for parameter in ("weight", "bias"):
        norms = [s for s in model if s.role in ("norm1", "norm2", "final") and s[2] == parameter]
        moved |= {slot: model[norms[at - 1]] for at, slot in enumerate(norms)}
    return moved


def _changed(roles: str, change: Callable[[Array], Array], *, every_layer: bool) -> Fault:
    def plant(model: Model, random: Random) -> Model | None:
        layers = _layers(model) if every_layer else [random.choice(_layers(model))]
        chosen = random.choice(roles.split())
        own = {s: change(a) for s, a in model.items() if s.role == chosen and s.layer in layers}
        return model | own if all(own[slot].shape == model[slot].shape for slot in own) else None

    return Fault(plant)


def _transposed(array: Array) -> Array:
    return array.swapaxes(0, 1) if array.ndim > 1 else array


def _renumbered(tensors: Tensors, random: Random) -> Tensors | None:
    """One kind of module is numbered one too high in every layer."""
    layer = re.compile(r"(?<=[._])[0-9]+(?=[./])")
    norms = [name for name in tensors if "norm" in name.lower() and layer.search(name)]
    kinds = Counter(layer.sub("#", re.sub(r"[./]\w+$", "/", name), 1) for name in norms)
    kinds = Counter({kind: count for kind, count in kinds.items() if count > 2})
    if not kinds:
        return None
    kind = random.choice(sorted(kinds))[:-1]

    def renamed(name: str) -> str:
        is_chosen = layer.sub("#", name, 1).startswith(kind)
        return layer.sub(lambda n: str(int(n[0]) + 1), name, 1) if is_chosen else name

    return {renamed(name): array for name, array in tensors.items()}


FAULTS = {
    "two layers exchanged": Fault(_two_layers),
    "one module exchanged between layers": Fault(_module_between_layers),
    "two modules exchanged in one layer": Fault(_two_modules(every_layer=False)),
    "two modules exchanged in every layer": Fault(
        _two_modules(every_layer=True), needs_telling_names=True
    ),
    "two biases exchanged in every layer": Fault(_two_modules(every_layer=True, only_biases=True)),
    "embedding and head exchanged": Fault(_embedding_and_head, needs_telling_names=True),
    "a norm's scale and bias exchanged": Fault(_scale_and_bias),
    "every norm in the next one's place": Fault(_norms_moved_up, needs_telling_names=True),
    "one kind numbered one too high": Fault(in_names=_renumbered, needs_telling_names=True),
    "one square weight transposed": _changed("q o conv1", _transposed, every_layer=False),
    "one kind of square weight transposed": _changed("q o conv1", _transposed, every_layer=True),
    "rotary order in one layer": _changed("q k", in_rotary_order, every_layer=False),
    "rotary order for only q or k": _changed("q k", in_rotary_order, every_layer=True)._replace(
        needs_telling_names=True
    ),
}
