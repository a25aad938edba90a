"""Find the outputs that hold indices, such as classes or tokens, and not amounts."""

import onnx_ir as ir

from ptqflow.graph import edit, roles

INDEX_TYPES = frozenset({ir.DataType.INT32, ir.DataType.INT64})
LOOKUPS = ("Gather", "GatherElements", "ArrayFeatureExtractor")
PASSING_ON = ("Add", "Cast", "Clip", "Concat", "Identity", "Max", "Min", "Sub", "Where")
COUNTING = ("CumSum", "ReduceSum")


def index_outputs(graph: ir.Graph) -> set[str]:
    return {edit.name(value) for value in graph.outputs if _holds_indices(value)}


def _holds_indices(output: ir.Value) -> bool:
    """Indices stay what they are when they are moved, cast, offset, or looked up among labels."""
    values = [output]
    for value in values:
        node = value.producer()
        kind = node.op_type if node is not None else None
        is_choice = kind in ("ArgMax", "ArgMin") or (kind, value.index()) == ("TopK", 1)
        if is_choice or value.dtype == ir.DataType.BOOL:
            continue
        if node is not None and kind in LOOKUPS and _is_constant(edit.operand(node)):
            values.append(edit.operand(node, 1))
        elif node is not None and (kind in PASSING_ON or roles.moves_values(node)):
            sources = roles.data_operands(node)
            values += [v for v in sources if not _is_constant(v) and v not in values]
        # The integers of other operators, such as a Loop or a tree ensemble, are indices or counts.
        elif kind in COUNTING or not {value.dtype, output.dtype} <= INDEX_TYPES:
            return False
    return True


def _is_constant(value: ir.Value) -> bool:
    return ir.convenience.get_const_tensor(value) is not None
