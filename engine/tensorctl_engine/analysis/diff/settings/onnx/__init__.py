"""The graphs of two ONNX models, which must be the same."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from tensorctl_engine.analysis.diff.settings.onnx.constants import setting_names
from tensorctl_engine.analysis.diff.settings.onnx.conversions import as_floats, unequal_scales
from tensorctl_engine.analysis.diff.settings.onnx.flow import (
    Operation,
    Web,
    unused_count,
    web_of,
    without,
)
from tensorctl_engine.analysis.diff.settings.onnx.nodes import NodeComparer
from tensorctl_engine.analysis.diff.settings.setting import (
    Doubt,
    Finding,
    Note,
    Setting,
    SettingsOptions,
    TensorNames,
    Words,
    compared,
)
from tensorctl_engine.core.errors import option
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.settings.graph import Graph, Port

_FLOAT = re.compile(r"b?float(16|32|64)$")
_CONVERTS = re.compile(r"Quant|QLinear|QGemm|Integer|NBits|^Cast$")


def note_constants(
    actual: Checkpoint, expected: Checkpoint, options: SettingsOptions, taken: TensorNames
) -> None:
    """Add to `taken` the tensors that are settings of a graph's nodes."""
    are_graphs = bool(actual.graphs and expected.graphs)
    are_compared = are_graphs and not options.only and "graph" not in options.skip
    for side, checkpoint in zip(Side, (actual, expected), strict=True):
        for prefix, graph in checkpoint.graphs.items():
            for name, saved in setting_names(graph):
                if are_graphs:  # the other side may list it, or hold it quantised
                    taken.if_unpaired[side.other].add(prefix + name)
                if saved.name is None:
                    continue
                if are_compared:
                    taken.always[side].add(prefix + name)
                # A lone float of EXPECTED's may have been learned, and must not go missing.
                elif are_graphs or side is Side.ACTUAL or not saved.tensor.dtype.inexact:
                    taken.if_unpaired[side].add(prefix + name)


def compare_graphs(
    actual: Checkpoint, expected: Checkpoint, options: SettingsOptions
) -> Iterator[Finding]:
    ours, theirs = actual.graphs, expected.graphs
    if not (ours and theirs):
        if any(graph.nodes for graph in (*ours.values(), *theirs.values())):
            yield Note("graph", "only one side has a graph, so the weights alone were compared")
    elif len(ours) == len(theirs) == 1:
        yield from _models(*ours.values(), *theirs.values(), options=options)
    else:
        for prefix in theirs:
            if prefix not in ours:
                yield Doubt("graph", f"ACTUAL has no graph to compare with that of {prefix[:-1]}")
                continue
            for finding in _models(ours[prefix], theirs[prefix], options=options):
                is_row = isinstance(finding, Setting)
                yield finding._replace(name=f"{prefix[:-1]}: {finding.name}") if is_row else finding


def _models(actual: Graph, expected: Graph, *, options: SettingsOptions) -> Iterator[Finding]:
    yield from _ports("input", actual.inputs, expected.inputs, options.cast)
    yield from _ports("output", actual.outputs, expected.outputs, options.cast)
    ours, theirs = web_of(actual), web_of(expected)
    # A wrong wire can cut nodes off, where an optimiser would have removed them.
    has_loose_ends = unused_count(ours) > unused_count(theirs)
    (ours, miscoded), (theirs, _) = _plain(ours, options.cast), _plain(theirs, options.cast)
    opsets = actual.opsets.get("", 0), expected.opsets.get("", 0)
    comparer = NodeComparer(ours, theirs, opsets, options)
    partners = comparer.partners_by_wiring()
    differences = comparer.differences(partners)
    if differences:
        by_name = comparer.partners_by_name()
        kept = [operation for operation in theirs.operations if operation not in comparer.absorbed]
        rewriting = _rewriting(ours.operations, kept, options.cast)
        if rewriting and not (has_loose_ends and by_name):
            yield rewriting
            return
        if by_name:
            differences = min(comparer.differences(by_name) or differences, differences, key=len)
    if differences and opsets[0] != opsets[1] and all(each.of_form for each in differences):
        yield _no_verdict(f"ACTUAL is written for opset {opsets[0]}, and EXPECTED for {opsets[1]}")
        return
    rows = [*(difference.row for difference in differences), *miscoded]
    if lost := sorted(name for _, name in expected.functions.keys() - actual.functions.keys()):
        rows.append(Setting(f"function {lost[0]}", None, Words("its definition"), False))
    yield from rows
    differing = {row.name for row in rows}
    for operation in theirs.operations:
        if (name := f"node {operation.name}") not in differing:
            yield Setting(name, Words(operation.type), Words(operation.type), True)


def _plain(web: Web, cast: bool) -> tuple[Web, list[Setting]]:
    """Without what only passes values on, and with what was wrong with that."""
    transparent = as_floats(web) if cast else set()
    miscoded = list(unequal_scales(web)) if cast else []
    transparent.update(operation for operation in web.operations if operation.type == "Identity")
    return without(web, transparent), miscoded


def _rewriting(ours: Sequence[Operation], theirs: Sequence[Operation], cast: bool) -> Doubt | None:
    """An optimiser leaves other numbers of nodes, or operators of its own."""
    domains = [{operation.domain for operation in side} for side in (ours, theirs)]
    if len(ours) == len(theirs) and domains[0] == domains[1]:
        return None
    our_counts, their_counts = (Counter(each.type for each in side) for side in (ours, theirs))
    more, fewer = our_counts - their_counts, their_counts - our_counts
    changes = [f"{count:,} more {kind}" for kind, count in more.most_common()]
    changes += [f"{count:,} fewer {kind}" for kind, count in fewer.most_common()]
    cause = f"ACTUAL has {some(changes, 4) or 'operators of another domain'}"
    converting = [kind for kind in more + fewer if _CONVERTS.search(kind)]
    if converting and not cast:
        flag = "cast" if converting == ["Cast"] else "dequantize"
        return Doubt("graph", f"the graphs differ, as {cause}; try {option(flag)}", True)
    return _no_verdict(cause)


def _no_verdict(cause: str) -> Doubt:
    return Doubt(
        "graph",
        f"the graph was rewritten, as by an optimiser: {cause}; compare what the two compute "
        f"(tensorctl record, then diff {option('first')}), "
        f"or the weights alone with {option('skip')} graph",
        voids_tensors=True,
    )


def _ports(
    role: str, actual: Sequence[Port], expected: Sequence[Port], cast: bool
) -> Iterator[Setting]:
    names = [[port.name for port in side] for side in (actual, expected)]
    if role == "input":  # which are fed by name
        names = [sorted(side) for side in names]
    if names[0] != names[1]:
        yield compared(f"{role}s", names[0], names[1])
    by_name = {port.name: port for port in actual}
    for theirs in expected:
        if ours := by_name.get(theirs.name):
            agrees = _types_agree(ours, theirs, cast) and _shapes_agree(
                ours, theirs, role == "input"
            )
            yield Setting(f"{role} {theirs.name}", _port_text(ours), _port_text(theirs), agrees)


def _types_agree(ours: Port, theirs: Port, cast: bool) -> bool:
    types = {_FLOAT.sub("float", port.type) if cast else port.type for port in (ours, theirs)}
    return len(types - {""}) <= 1


def _shapes_agree(ours: Port, theirs: Port, binds: bool) -> bool:
    """An input's shape `binds` its caller. An output's is only as much as a tool could infer."""
    if ours.shape is None or theirs.shape is None:
        return True
    sizes = [
        [axis if isinstance(axis, int) else None for axis in port.shape or ()]
        for port in (ours, theirs)
    ]
    return len(ours.shape) == len(theirs.shape) and all(
        one == other or (not binds and None in (one, other))
        for one, other in zip(*sizes, strict=True)
    )


def _port_text(port: Port) -> Words:
    if port.shape is None:
        return Words(port.type)
    axes = ",".join("?" if axis is None else str(axis) for axis in port.shape)
    return Words(f"{port.type} [{axes}]")
