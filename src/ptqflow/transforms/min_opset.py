"""Bring a model to a later opset."""

import onnx
import onnx.version_converter
import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.utils.errors import InputError, brief

# The first with per-channel DequantizeLinear.
LOWEST_OPSET = 13
# The converter may read small constants. Larger ones are held back, so any size of model converts.
MAX_SHOWN_ELEMENTS = 64


def raise_opset(model: ir.Model) -> ir.Model:
    is_old = model.opset_imports.get("", LOWEST_OPSET) < LOWEST_OPSET
    return convert(model, LOWEST_OPSET) if is_old else model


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
