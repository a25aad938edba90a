"""Find the outputs that hold indices, such as classes or tokens, and not quantities."""

import onnx_ir as ir

from ptqflow.graph import edit, roles

INDEX_TYPES = frozenset({ir.DataType.INT32, ir.DataType.INT64})
LOOKUPS = ("Gather", "GatherElements", "ArrayFeatureExtractor")
PRESERVING_INDICES = ("Add", "Cast", "Clip", "Concat", "Identity", "Max", "Min", "Sub", "Where")
COUNTING = ("CumSum", "ReduceSum")


def index_outputs(graph: ir.Graph) -> set[str]:
    return {edit.name(value) for value in graph.outputs if _holds_indices(value)}


def _holds_indices(output: ir.Value) -> bool:
    """Walk back from an output, through moves, casts, offsets and label lookups, to its source."""
    values = [output]
    for value in values:
        node = value.producer()
        kind = node.op_type if node is not None else None
        is_choice = kind in ("ArgMax", "ArgMin") or (kind, value.index()) == ("TopK", 1)
        if is_choice or value.dtype == ir.DataType.BOOL:
            continue
        if node is not None and kind in LOOKUPS and edit.is_constant(edit.operand(node)):
            values.append(edit.operand(node, 1))
        elif node is not None and (kind in PRESERVING_INDICES or roles.moves_values(node)):
            sources = roles.data_operands(node)
            values += [v for v in sources if not edit.is_constant(v) and v not in values]
        # Integers from other operators, such as a Loop or a tree ensemble, are taken as indices.
        elif kind in COUNTING or not {value.dtype, output.dtype} <= INDEX_TYPES:
            return False
    return True
