"""Where a name puts its tensor: in which list, layer and module, and as which kind of tensor."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from operator import add
from typing import NamedTuple

from tensorctl_engine.analysis.match.names import is_index, last_axis, without_rank
from tensorctl_engine.analysis.match.vocabulary import Vocabulary
from tensorctl_engine.analysis.rules.rule import sliced_name

_MOST_LEVELS = 4  # of layers within layers
_PURPOSES = {"attn", "ffn"}
_NUMBER = re.compile(r"([0-9]{1,18})")
# The word that tells the tensors of one module apart. The last such word in a name counts.
_PARAMETER = re.compile(
    r".*(?<![A-Za-z0-9])(weight|kernel|bias|scale|gamma|beta|num_batches_tracked"
    r"|(?:running_|moving_)(?:mean|var|variance)|(?<![^./])(?:mean|var)|vars/[0-9]+"
    r"|[wb](?:_[0-9]+)?$|[wb](?=_[a-z]))(?![A-Za-z0-9])"
)
# A number after one of these words tells modules apart, as in fc1 and fc2.
_MODULE_WORD = re.compile(r"(?:fc|linear|dense|norm|ln|bn|conv|proj|attn|mlp)_?$", re.IGNORECASE)
# In w1, w3, w2, the numbers are not even in order.
_UNORDERED_WORD = re.compile(r"(?<![A-Za-z])w$")


class Layer(NamedTuple):
    """One of the nested layers that a tensor is in, such as `stages.1` or `stages.1.blocks.0`."""

    list_name: str  # `stages.#.blocks.#`
    numbers: tuple[int, ...]  # (1, 0)
    kind: str  # the whole name and slice, with `#` for these numbers


class Address(NamedTuple):
    name: str  # without its rank
    template: str  # the name and slice, with `#` for each number that varies
    numbers: tuple[int, ...]  # those numbers
    layers: tuple[Layer, ...]  # from the outermost
    kind: str  # the name and slice, with `#` for the numbers of all its layers
    name_kind: str  # the same without the slice
    module: str
    counts_modules: bool  # whether its only layer is numbered as modules are: `fc1`, `dense_3`

    @property
    def layer(self) -> Layer:
        """The innermost layer. Tensors outside the layers share one with no numbers."""
        return self.layers[-1] if self.layers else Layer("", (), self.kind)

    @property
    def order(self) -> tuple[int, ...]:
        """Its numbers, with those of its layer first."""
        return self.layer.numbers + self.numbers


class _Form(NamedTuple):
    """A name cut at its numbers."""

    texts: Sequence[str]  # before each number, and after the last
    digits: Sequence[str]
    module: str
    parameter: range  # where in the name the word is that `module` lacks


class Addresses:
    """The addresses of one side's tensors. `names` has all of them, paired or not."""

    def __init__(self, names: Collection[str]) -> None:
        plain = {name: without_rank(name) for name in names}
        counted = _counted_from_0(set(plain.values()))
        forms = {name: _form(text) for name, text in counted.items()}
        self._values: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for form in forms.values():
            for at, digits in enumerate(form.digits):
                self._values[tuple(form.texts[: at + 1])].add(digits)
        self._roles: dict[object, tuple[list[int], list[int], bool]] = {}
        addresses = {name: self._parsed(name, form) for name, form in forms.items()}
        self._whole = {name: addresses[plain[name]] for name in names}
        self.vocabulary = Vocabulary(address.name_kind for address in addresses.values())
        self._sublayer_meanings: dict[Hashable, set[str]] = defaultdict(set)
        for address in addresses.values():
            if len(address.layers) > 1:
                own = self._sublayer_meanings[address.layer.list_name, address.layer.numbers]
                own.update(self.vocabulary.meanings(address.name_kind))

    def purpose(self, address: Address) -> set[str]:
        """What the tensor's sublayer is for, if only attention or only an MLP, as in T5."""
        layer = address.layer
        both = self._sublayer_meanings.get((layer.list_name, layer.numbers), set()) & _PURPOSES
        return both if len(both) == 1 else set()

    def of(self, name: str, key: str | None = None) -> Address:
        """The address of the tensor `name`, or of its slice `key`."""
        whole = self._whole[name]
        if key is None:
            return whole
        module = sliced_name(whole.module, last_axis(key))
        if not is_index(key):
            return whole._replace(
                template=sliced_name(whole.template, key),
                layers=tuple(x._replace(kind=sliced_name(x.kind, key)) for x in whole.layers),
                kind=sliced_name(whole.kind, key),
                module=module,
            )
        # A stack is a list of layers or experts of its own.
        index, template = int(last_axis(key)), whole.template + "[#]"
        if whole.counts_modules:
            whole = whole._replace(layers=(), kind=whole.name, counts_modules=False)
        kind = whole.kind + "[#]"
        outer = [layer._replace(kind=sliced_name(layer.kind, key)) for layer in whole.layers]
        return whole._replace(
            template=template,
            numbers=(*whole.numbers, index),
            layers=(*outer, Layer(kind, (*whole.layer.numbers, index), kind)),
            kind=kind,
            module=module,
        )

    def _parsed(self, name: str, form: _Form) -> Address:
        key = tuple(form.texts), tuple(map(len, form.digits)), form.parameter
        if key not in self._roles:
            self._roles[key] = self._number_roles(form)
        varying, indices, counts_modules = self._roles[key]

        def blanked(positions: Collection[int], stop: int | None = None) -> str:
            numbers = ["#" if at in positions else x for at, x in enumerate(form.digits)]
            return "".join(list(map(add, form.texts, [*numbers, ""]))[:stop])

        layers = []
        for depth in range(1, len(indices) + 1):
            own = indices[:depth]
            numbers = tuple(int(form.digits[at]) for at in own)
            layers.append(Layer(blanked(own, own[-1] + 1), numbers, blanked(own)))
        kind = layers[-1].kind if layers else name
        return Address(
            name=name,
            template=kind if varying == indices else blanked(varying),
            numbers=tuple(int(form.digits[at]) for at in varying),
            layers=tuple(layers),
            kind=kind,
            name_kind=kind,
            module=form.module,
            counts_modules=counts_modules,
        )

    def _number_roles(self, form: _Form) -> tuple[list[int], list[int], bool]:
        """Which numbers vary, which of those count layers, and `Address.counts_modules`."""
        varying: list[int] = []
        indices: list[int] = []
        end = 0
        for at, digits in enumerate(form.digits):
            start = end + len(form.texts[at])
            end = start + len(digits)
            before = form.texts[at]
            if len(self._values[tuple(form.texts[: at + 1])]) == 1 or start in form.parameter:
                continue
            if varying and _UNORDERED_WORD.search(before):
                continue
            varying.append(at)
            ends_module = bool(form.parameter) and form.parameter.start == end + 1
            is_in_list = before.endswith((".", "/")) or not before
            is_label = ends_module and (bool(indices) or not is_in_list)
            if not is_label and not _MODULE_WORD.search(before):
                indices.append(at)
        counts_modules = bool(varying) and not indices
        return varying, indices[:_MOST_LEVELS] or varying[:1], counts_modules


def _form(name: str) -> _Form:
    parts = _NUMBER.split(name)
    found = _PARAMETER.match(name)
    start, stop = found.span(1) if found else (0, 0)
    return _Form(parts[::2], parts[1::2], name[:start] + name[stop:], range(start, stop))


def _counted_from_0(names: Collection[str]) -> dict[str, str]:
    """Each name with `dense_0/` for `dense/` where there is a `dense_1/`, as Keras counts."""
    groups = {group for name in names for group in name.split("/")[:-1]}

    def counted(group: str) -> str:
        return f"{group}_0" if f"{group}_1" in groups else group

    return {name: "/".join(map(counted, name.split("/"))) for name in names}
