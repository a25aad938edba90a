"""Take a model to another opset, with the operators that ONNX's converter cannot take there."""

from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph import edit
from ptqflow.transforms.min_opset import convert

# The last for which ONNX Runtime has QuantizeLinear and DequantizeLinear.
HIGHEST_OPSET = 27
# The converter passes over nodes of a domain that it does not know.
HIDDEN = "ptqflow.hidden"


def change_opset(model: ir.Model, wanted: int) -> ir.Model:
    """This uses the given model up."""
    _expand_functions(model, wanted)
    hide_unofficial(model)
    return reveal_unofficial(convert(model, wanted))


def hide_unofficial(model: ir.Model) -> None:
    """ONNX Runtime has operators of its own in the standard domain, and others before their time.

    Its optimizer writes them: SimplifiedLayerNormalization, or LayerNormalization before opset 17.
    """
    for node in model.graph.all_nodes():
        is_foreign = node.domain or node.op_identifier() in model.functions
        if not is_foreign and not onnx.defs.has(node.op_type, model.opset_imports[""]):
            node.domain, model.opset_imports[HIDDEN] = HIDDEN, 1


def reveal_unofficial(model: ir.Model) -> ir.Model:
    model.opset_imports.pop(HIDDEN, None)
    for node in model.graph.all_nodes():
        if node.domain == HIDDEN:
            node.domain = ""
    return model


def _expand_functions(model: ir.Model, wanted: int) -> None:
    """Put ONNX's definition in the place of each node that the wanted opset cannot express."""
    opset = model.opset_imports[""]
    for node in model.graph.all_nodes():
        if node.domain or not onnx.defs.has(node.op_type, opset):
            continue
        schema: Any = onnx.defs.get_schema(node.op_type, opset)  # Its stub lacks the functions.
        if not schema.has_context_dependent_function or _has_counterpart(node, schema, wanted):
            continue
        subgraph = _definition(node, schema)
        node.domain = subgraph.domain = HIDDEN
        node.op_type = subgraph.name = f"{node.op_type}{len(model.functions)}"
        subgraph.opset_imports[""], model.opset_imports[HIDDEN] = opset, 1
        model.functions[subgraph.identifier()] = subgraph
    if model.functions:
        common.InlinePass()(model)


def _has_counterpart(node: ir.Node, schema: onnx.defs.OpSchema, wanted: int) -> bool:
    """A deprecated one, as GroupNormalization of opset 18, means something else later."""
    if schema.deprecated or not onnx.defs.has(node.op_type, wanted):
        return False
    is_older = wanted < schema.since_version
    known = onnx.defs.get_schema(node.op_type, wanted).attributes
    return not is_older or all(key in known for key in node.attributes)


def _definition(node: ir.Node, schema: Any) -> ir.Function:
    kinds = (edit.operand(node, index).dtype for index in range(len(node.inputs)))
    types = [onnx.helper.make_tensor_type_proto(kind or ir.DataType.FLOAT, None) for kind in kinds]
    subgraph = schema.get_context_dependent_function(
        ir.serde.serialize_node(node).SerializeToString(), [t.SerializeToString() for t in types]
    )
    return ir.serde.deserialize_function(onnx.FunctionProto.FromString(subgraph))
