"""Tell a model's optional inputs from weights that its exporter listed as inputs."""

import onnx_ir as ir

from ptqflow.graph import edit

# Before this version, every initializer had to be listed as an input, and none could be overridden.
MIN_IR_VERSION = 4
# A matrix that only these operators read is a mask or an offset, not a layer's weights.
ELEMENTWISE = frozenset({"Add", "Concat", "Div", "Mul", "Sub", "Where"})


def optional_inputs(model: ir.Model) -> list[ir.Value]:
    """Return the inputs that have an initializer as their default, and may be overridden.

    Some exporters list all weights as inputs. So if more than half of the weight bytes are listed,
    only an input with a free size counts as optional.
    """
    listed = [value for value in model.graph.inputs if value.is_initializer()]
    if not listed or model.ir_version < MIN_IR_VERSION:
        return []
    fixed = {value for value in listed if not _has_free_size(value)}
    weights = _weight_bytes(model.graph)
    if 2 * sum(weights.get(value, 0) for value in fixed) > sum(weights.values()):
        return [value for value in listed if value not in fixed]
    return listed


def _has_free_size(value: ir.Value) -> bool:
    return any(not isinstance(size, int) or size < 0 for size in value.shape or ())


def _weight_bytes(graph: ir.Graph) -> dict[ir.Value, int]:
    nodes = (node for node in graph.all_nodes() if edit.kind(node) not in ELEMENTWISE)
    tensors = {v: ir.convenience.get_const_tensor(v) for node in nodes for v in node.inputs if v}
    return {
        value: tensor.nbytes
        for value, tensor in tensors.items()
        if tensor is not None and len(tensor.shape) > 1 and tensor.dtype != ir.DataType.STRING
    }
