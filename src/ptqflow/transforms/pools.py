"""Write a ReduceMean over all spatial axes as GlobalAveragePool, which has an integer kernel.

A ReduceMean inside a normalization is left alone, so that runtimes still fuse the normalization.
"""

import onnx_ir as ir

from ptqflow.graph import edit, roles

# The ranks that can be pooled: a batch axis, a channel axis, and one to three spatial axes.
RANKS = (3, 4, 5)
KEEPING_RANK = frozenset(
    "Add AveragePool BatchNormalization Clip Concat Div Gelu GlobalAveragePool HardSigmoid "
    "LeakyRelu MaxPool Mul Pad PRelu Relu Resize Sigmoid Slice Sub Tanh".split()
)


def expose_global_pools(model: ir.Model) -> bool:
    """Return whether the model changed."""
    editor, ranks = edit.Editor(model), _ranks(model.graph)
    means = [node for node in model.graph if edit.kind(node) == "ReduceMean"]
    pools = [n for n in means if _is_spatial(n, ranks.get(edit.operand(n))) and not _normalizes(n)]
    for node in pools:
        pool = editor.insert(node, "GlobalAveragePool", node.inputs[:1], f"{node.name}_pooled")
        result, name = pool.outputs[0], node.outputs[0].name
        if not edit.attribute(node, "keepdims", 1):
            result = editor.apply(node, "Flatten", [result], f"{node.name}_flat")
        editor.bypass(node, result)
        pool.name, result.name = node.name, name
    return bool(pools)


def _is_spatial(node: ir.Node, rank: int | None) -> bool:
    axes = edit.attribute(node, "axes", edit.constant(edit.optional(node, 1)))
    if rank not in RANKS or axes is None or edit.operand(node).dtype != ir.DataType.FLOAT:
        return False
    return sorted(int(axis) % rank for axis in axes) == list(range(2, rank))


def _normalizes(node: ir.Node) -> bool:
    """Tell whether a ReduceMean is part of a normalization: x - mean(x), or a mean of squares."""
    x, mean = edit.operand(node), node.outputs[0]
    is_subtracted = any(edit.kind(n) == "Sub" and n.inputs == (x, mean) for n in mean.consumers())
    return is_subtracted or roles.is_square(x.producer())


def _ranks(graph: ir.Graph) -> dict[ir.Value, int]:
    """Return each tensor's rank, from its shape or else from the inputs of its producer."""
    values = (*graph.initializers.values(), *edit.values_of(graph).values())
    ranks = {value: len(value.shape) for value in values if value.shape is not None}
    for node in graph:
        kind = edit.kind(node)
        if kind in ("Conv", "ConvTranspose") and edit.operand(node, 1) in ranks:
            ranks.setdefault(node.outputs[0], ranks[edit.operand(node, 1)])
        elif kind in KEEPING_RANK and all(v in ranks for v in node.inputs if v is not None):
            ranks.setdefault(node.outputs[0], max(ranks[v] for v in node.inputs if v is not None))
    return ranks
