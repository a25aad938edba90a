"""Rewrite a detector's head, so that its boxes and scores are rounded apart, and rounded seldom.

Exporters join boxes and scores early, which would force one scale on both. `postpone_joins` moves
such a Concat toward the output. They also decode boxes in many steps, each of which would round a
coordinate. `shorten_decoding` collects those steps into (a ± b) * stride + anchors.
"""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph import edit
from ptqflow.graph.geometry import coordinate_nodes, head_nodes
from ptqflow.transforms.cleanup import EXPORTED_NAME, infer_types, names_of
from ptqflow.transforms.fold_constants import fold_constants


class _Joined(NamedTuple):
    """The result of a Concat, as the axis and the parts."""

    axis: int
    parts: list[ir.Value]


class _Affine(NamedTuple):
    """The value sum(count * tensor) * scale + offset, and the nodes that compute it."""

    counts: dict[ir.Value, int]
    scale: Any = 1.0
    offset: Any = 0.0
    nodes: tuple[ir.Node, ...] = ()


def simplify_head(model: ir.Model) -> None:
    while _fold_shapes(model):
        fold_constants(model, keep_small=True)
        infer_types(model)
    if any([postpone_joins(model), shorten_decoding(model)]):
        common.RemoveUnusedNodesPass()(model)
        infer_types(model)


def _fold_shapes(model: ir.Model) -> bool:
    """Make a detector's fixed shapes constant. PyTorch's `chunk` reads one, and so hides sizes."""
    editor, graph = edit.Editor(model), model.graph
    nodes = [
        node
        for node in graph
        if edit.kind(node) == "Shape" and not (node.attributes or node.outputs[0].is_graph_output())
        if min(_sizes(edit.operand(node)), default=0) > 0
    ]
    if not (nodes and coordinate_nodes(graph)):
        return False
    for node in nodes:
        sizes = np.array(_sizes(edit.operand(node)), np.int64)
        editor.bypass(node, editor.constant(f"{node.name}_sizes", sizes))
    return True


def postpone_joins(model: ir.Model) -> bool:
    """Turn node(Concat(parts)) into Concat(node(part) for each part). Return whether any was."""
    editor, head, changed = edit.Editor(model), head_nodes(model.graph), False
    for node in [node for node in model.graph if node in head]:
        if not (results := _by_part(editor, node)):
            continue
        for old, (axis, parts) in zip(node.outputs, results, strict=True):
            shape = _sizes(old)
            joins = [v.producer() for v in edit.activations(node)]
            new = _add(editor, node, "Concat", parts, shape, joins, axis=axis)
            if len(parts) == 1 and not old.is_graph_output():
                new = parts[0]
                _note_names(edit.producer(new), [node, *joins])
            editor.substitute(old, new)
        editor.remove(node)
        changed = True
    return changed


def _by_part(editor: edit.Editor, node: ir.Node) -> list[_Joined]:
    """Apply a node to each part of its joined input. Give [] if that would change the result."""
    joined = [_as_joined(value) for value in edit.activations(node)]
    if not joined or joined[0] is None or not all(map(_sizes, node.outputs)):
        return []
    (axis, parts), kind = joined[0], edit.kind(node)
    before, after = _sizes(edit.activations(node)[0]), _sizes(node.outputs[0])
    lengths = [_sizes(part)[axis] for part in parts]

    def each(new_axis: int, inputs: Iterable[Sequence[Any]], **attributes: Any) -> list[_Joined]:
        shapes = ([*after[:new_axis], length, *after[new_axis + 1 :]] for length in lengths)
        pairs = zip(inputs, shapes, strict=True)
        return [_Joined(new_axis, [_add(editor, node, kind, *p, **attributes) for p in pairs])]

    if kind == "Concat":  # The feature maps of several sizes, each with the same parts.
        outer = edit.attribute(node, "axis") % len(after)
        maps = [j.parts for j in joined if j and j.axis == axis != outer]
        if [[_sizes(part)[axis] for part in m] for m in maps] == [lengths] * len(node.inputs):
            return each(axis, zip(*maps, strict=True), axis=outer)
    elif len(joined) > 1:
        return []
    elif kind == "Transpose" and (perm := edit.attribute(node, "perm")):
        return each(perm.index(axis), ([part] for part in parts), perm=perm)
    elif kind == "Reshape" and prod(after) == prod(before):
        # The joined axis survives if a new axis has its length, and as many values behind it.
        tails = [(length, prod(after[n + 1 :])) for n, length in enumerate(after)]
        if (tail := (before[axis], prod(before[axis + 1 :]))) in tails[1:]:
            new = tails.index(tail, 1)
            shapes = ([*after[:new], length, *after[new + 1 :]] for length in lengths)
            return each(new, zip(parts, shapes, strict=True))
    elif kind == "Mul" and after == before:  # The strides, which are the same for all parts.
        (factor,) = edit.constants(node)
        if factor.ndim < len(after) - axis or factor.shape[axis - len(after)] == 1:
            return each(axis, ([part, factor] for part in parts))
    elif kind in ("Slice", "Split") and (spans := _spans(node, axis)):
        return [_Joined(axis, _taken(editor, node, joined[0], span)) for span in spans]
    return []


def _as_joined(value: ir.Value) -> _Joined | None:
    concat = value.producer()
    if concat is None or edit.kind(concat) != "Concat" or value.dtype != ir.DataType.FLOAT:
        return None
    parts = edit.activations(concat)
    if len(parts) < len(concat.inputs) or not all(map(_sizes, (value, *parts))):
        return None
    axis = edit.attribute(concat, "axis") % len(_sizes(value))
    return _Joined(axis, parts) if axis else None


def _sizes(value: ir.Value) -> list[int]:
    """The shape, with -1 for a free batch size. It is empty if any other size is unknown."""
    sizes = [n if isinstance(n, int) and n > 0 else -1 for n in value.shape or ()]
    return [] if -1 in sizes[1:] else sizes


def _spans(node: ir.Node, axis: int) -> list[range]:
    """The indices that each output of a Split or Slice takes, if it cuts along `axis` alone."""
    shape = _sizes(edit.operand(node))
    if node.op_type == "Split":
        ends = np.cumsum([0, *(_sizes(value)[axis] for value in node.outputs)])
        is_along = edit.attribute(node, "axis", 0) % len(shape) == axis
        return list(map(range, ends, ends[1:])) if is_along else []
    if edit.scalar(edit.optional(node, 3)) not in (axis, axis - len(shape)):
        return []
    start, stop, _, *step = (int(array.item()) for array in edit.constants(node))
    return [range(shape[axis])[start:stop]] if step in ([], [1]) else []


def _taken(editor: edit.Editor, node: ir.Node, joined: _Joined, span: range) -> list[ir.Value]:
    """The parts, or pieces of them, that make up the indices `span` of a joined tensor."""
    taken, start = [], 0
    for part in joined.parts:
        shape = _sizes(part)
        length = shape[joined.axis]
        low, high = max(span.start - start, 0), min(span.stop - start, length)
        shape[joined.axis], start = high - low, start + length
        if high - low == length:
            taken.append(part)
        elif high > low:
            taken.append(_add(editor, node, "Slice", [part, [low], [high], [joined.axis]], shape))
    return taken


def shorten_decoding(model: ir.Model) -> bool:
    """Collect each chain of sums and constant factors of coordinates. Return whether any was."""
    editor, coordinates, changed = edit.Editor(model), coordinate_nodes(model.graph), False
    forms: dict[ir.Value, _Affine] = {}
    for node in model.graph:
        if node in coordinates and (form := _affine(node, forms)):
            forms[node.outputs[0]] = form
    for value, form in forms.items():
        is_inner = all(node.outputs[0] in forms for node in value.consumers())
        terms = sorted((v for v in form.counts if form.counts[v]), key=form.counts.__getitem__)
        if (is_inner and not value.is_graph_output()) or len(form.nodes) < 2 or not terms:
            continue
        node, shape, count = edit.producer(value), _sizes(value), form.counts[terms[-1]]
        if not shape or any(abs(form.counts[v] / count) != 1 or _sizes(v) != shape for v in terms):
            continue
        result = terms.pop()
        steps: list[Any] = [("Add" if form.counts[v] == count else "Sub", v) for v in terms]
        steps += [("Mul", np.float32(form.scale * count))]
        steps += [("Add", np.float32(form.offset))] if np.any(form.offset) else []
        for kind, operand in steps:
            result = _add(editor, node, kind, [result, operand], shape, form.nodes)
        editor.substitute(value, result)
        for other in forms.values():  # A later chain may start from this value.
            if value in other.counts:
                other.counts[result] = other.counts.pop(value)
        changed = True
    return changed


def _affine(node: ir.Node, forms: dict[ir.Value, _Affine]) -> _Affine | None:
    """Describe the result of an Add, Sub, Mul or Div, given the `forms` of earlier values."""

    def form_of(value: ir.Value) -> _Affine:
        if (array := edit.constant(value)) is not None:
            return _Affine({}, offset=array.astype(np.float64))
        return forms.get(value, _Affine({value: 1}))

    kind = edit.kind(node)
    if kind not in ("Add", "Sub", "Mul", "Div") or node.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    a, b = form_of(edit.operand(node)), form_of(edit.operand(node, 1))
    nodes = (*a.nodes, *b.nodes, node)
    if kind in ("Mul", "Div"):
        a, b = (b, a) if kind == "Mul" and not a.counts else (a, b)
        if b.counts or not np.all(np.isfinite(b.offset) & (b.offset != 0)):
            return None
        factor = b.offset if kind == "Mul" else 1 / b.offset
        return _Affine(dict(a.counts), a.scale * factor, a.offset * factor, nodes)
    if a.counts and b.counts and not np.array_equal(a.scale, b.scale):
        return None
    sign = 1 if kind == "Add" else -1
    counts = {v: a.counts.get(v, 0) + sign * b.counts.get(v, 0) for v in a.counts | b.counts}
    return _Affine(counts, a.scale if a.counts else b.scale, a.offset + sign * b.offset, nodes)


def _add(
    editor: edit.Editor,
    old: ir.Node,
    kind: str,
    inputs: Sequence[Any],
    shape: list[int],
    replaced: Sequence[ir.Node | None] = (),
    **attributes: Any,
) -> ir.Value:
    """Add a node that does some of the work of `old`. Arrays and lists become constants."""
    hint = edit.name(old.outputs[0])
    values = [x if isinstance(x, ir.Value) else editor.constant(f"{hint}_term", x) for x in inputs]
    result = editor.apply(old, kind, values, hint, **attributes)
    result.dtype, result.shape = ir.DataType.FLOAT, ir.Shape([n if n > 0 else None for n in shape])
    _note_names(edit.producer(result), [old, *replaced])
    return result


def _note_names(node: ir.Node, replaced: Sequence[ir.Node | None]) -> None:
    """Let settings such as quantize.exclude still find the nodes of the user's file by name."""
    names = (name for other in (node, *replaced) if other for name in names_of(other))
    node.metadata_props[EXPORTED_NAME] = "\n".join(dict.fromkeys(names))
