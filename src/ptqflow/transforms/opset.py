"""Convert a model to another opset, including the operators that ONNX's converter gets wrong."""

from typing import Any

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph import edit
from ptqflow.transforms.hiding import initializers_to_inputs, inputs_to_initializers
from ptqflow.utils.errors import InputError, brief

# The first opset with per-channel DequantizeLinear.
MIN_OPSET = 13
# The last opset for which ONNX Runtime has QuantizeLinear and DequantizeLinear.
MAX_OPSET = 27
# ONNX's converter skips unknown domains, so nodes that it must not touch move to this domain.
HIDDEN_DOMAIN = "ptqflow.hidden"
# The largest constant whose data ONNX's converter gets. It may need small constants, such as axes.
# Larger constants become inputs without data, to stay under protobuf's 2 GB limit.
MAX_VISIBLE_ELEMENTS = 64


def raise_opset(model: ir.Model) -> ir.Model:
    is_old = model.opset_imports.get("", MIN_OPSET) < MIN_OPSET
    return _convert(model, MIN_OPSET) if is_old else model


def change_opset(model: ir.Model, wanted: int) -> ir.Model:
    """Return the model at opset `wanted`. The argument is modified, and must not be reused."""
    _expand_functions(model, wanted)
    hide_unofficial(model)
    return reveal_unofficial(_convert(model, wanted))


def hide_unofficial(model: ir.Model) -> None:
    """Move standard-domain nodes that the model's opset does not define into `HIDDEN_DOMAIN`.

    ONNX Runtime's optimizer writes such nodes, for example SimplifiedLayerNormalization, or
    LayerNormalization before opset 17.
    """
    for node in model.graph.all_nodes():
        is_custom = node.domain or node.op_identifier() in model.functions
        if not is_custom and not onnx.defs.has(node.op_type, model.opset_imports[""]):
            node.domain, model.opset_imports[HIDDEN_DOMAIN] = HIDDEN_DOMAIN, 1


def reveal_unofficial(model: ir.Model) -> ir.Model:
    model.opset_imports.pop(HIDDEN_DOMAIN, None)
    for node in model.graph.all_nodes():
        if node.domain == HIDDEN_DOMAIN:
            node.domain = ""
    return model


def _expand_functions(model: ir.Model, wanted: int) -> None:
    """Replace operators that opset `wanted` lacks with the simpler nodes of their definitions."""
    opset = model.opset_imports[""]
    for node in model.graph.all_nodes():
        if node.domain or not onnx.defs.has(node.op_type, opset):
            continue
        schema: Any = onnx.defs.get_schema(node.op_type, opset)  # Incomplete type stub.
        if not schema.has_context_dependent_function or _has_counterpart(node, schema, wanted):
            continue
        function = _definition(node, schema)
        node.domain = function.domain = HIDDEN_DOMAIN
        node.op_type = function.name = f"{node.op_type}{len(model.functions)}"
        function.opset_imports[""], model.opset_imports[HIDDEN_DOMAIN] = opset, 1
        model.functions[function.identifier()] = function
    if model.functions:
        common.InlinePass()(model)


def _has_counterpart(node: ir.Node, schema: onnx.defs.OpSchema, wanted: int) -> bool:
    # A deprecated operator, such as GroupNormalization-18, means something else in later opsets.
    if schema.deprecated or not onnx.defs.has(node.op_type, wanted):
        return False
    is_older = wanted < schema.since_version
    attributes = onnx.defs.get_schema(node.op_type, wanted).attributes
    return not is_older or all(key in attributes for key in node.attributes)


def _definition(node: ir.Node, schema: Any) -> ir.Function:
    dtypes = (edit.operand(node, n).dtype or ir.DataType.FLOAT for n in range(len(node.inputs)))
    types = [onnx.helper.make_tensor_type_proto(dtype, None) for dtype in dtypes]
    call = ir.serde.serialize_node(node).SerializeToString()
    serialized = schema.get_context_dependent_function(call, [t.SerializeToString() for t in types])
    return ir.serde.deserialize_function(onnx.FunctionProto.FromString(serialized))


def _convert(model: ir.Model, wanted: int) -> ir.Model:
    opset, initializers = model.opset_imports[""], model.graph.initializers.values()
    sizes = {v: v.const_value.size for v in initializers if v.const_value is not None}
    large = [value for value, size in sizes.items() if size > MAX_VISIBLE_ELEMENTS]
    hidden = initializers_to_inputs(model, large)
    port_shapes = {v.name: v.shape for v in (*model.graph.inputs, *model.graph.outputs)}
    try:
        proto = ir.to_proto(ir.external_data.load_to_model(model))
        converted = ir.from_proto(onnx.version_converter.convert_version(proto, wanted))
    except Exception as error:
        raise InputError(
            f"The model cannot be converted from opset {opset}: {brief(error)}\n"
            f"Export it again with opset {wanted}{' or later' * (wanted > opset)}."
        ) from error
    for value in (*converted.graph.inputs, *converted.graph.outputs):
        value.shape = port_shapes[value.name]
    inputs_to_initializers(converted, hidden)
    for node in converted.graph.all_nodes():
        # Resize's defaults changed in opset 11, and the converter does not keep the old behaviour.
        if opset < 11 and edit.kind(node) == "Resize":
            scales = edit.constant(edit.optional(node, 2))
            shrinks = scales is not None and bool((scales < 1).any())
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            node.attributes.add(ir.AttrString("nearest_mode", "ceil" if shrinks else "floor"))
    return converted
