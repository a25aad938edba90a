"""Take a model to another opset, with the operators that ONNX's converter cannot take there."""

from typing import Any

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes import common

from ptqflow.graph import edit
from ptqflow.utils.errors import InputError, brief

# The last for which ONNX Runtime has QuantizeLinear and DequantizeLinear.
MAX_OPSET = 27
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


# The first with per-channel DequantizeLinear.
MIN_OPSET = 13
# The converter may read small constants. Larger ones are held back, so any size of model converts.
MAX_SHOWN_ELEMENTS = 64


def raise_opset(model: ir.Model) -> ir.Model:
    is_old = model.opset_imports.get("", MIN_OPSET) < MIN_OPSET
    return convert(model, MIN_OPSET) if is_old else model


def convert(model: ir.Model, wanted: int) -> ir.Model:
    """This uses the given model up."""
    opset, held = model.opset_imports[""], {}
    for name, value in list(model.graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and tensor.size > MAX_SHOWN_ELEMENTS:
            held[name] = tensor
            del model.graph.initializers[name]
            value.const_value, value.dtype = None, tensor.dtype
            value.shape = ir.Shape(tensor.shape.numpy())
            model.graph.inputs.append(value)
    ports = {v.name: v.shape for v in (*model.graph.inputs, *model.graph.outputs)}
    try:
        proto = ir.to_proto(ir.external_data.load_to_model(model))
        converted = ir.from_proto(onnx.version_converter.convert_version(proto, wanted))
    except Exception as error:
        raise InputError(
            f"The model cannot be converted from opset {opset}: {brief(error)}\n"
            f"Export it again with opset {wanted}{' or later' * (wanted > opset)}."
        ) from error
    for value in (*converted.graph.inputs, *converted.graph.outputs):
        value.shape = ports[value.name]
    for value in [value for value in converted.graph.inputs if value.name in held]:
        converted.graph.inputs.remove(value)
        value.const_value = held[edit.name(value)]
        converted.graph.register_initializer(value)
    _keep_resize_meaning(converted, opset)
    return converted


def _keep_resize_meaning(model: ir.Model, opset: int) -> None:
    """The converter leaves old resizes to the defaults of opset 11, which sample other pixels."""
    for node in model.graph.all_nodes():
        if opset < 11 and edit.kind(node) == "Resize":
            scales = edit.constant(edit.optional(node, 2))
            shrinks = scales is not None and bool((scales < 1).any())
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            node.attributes.add(ir.AttrString("nearest_mode", "ceil" if shrinks else "floor"))
