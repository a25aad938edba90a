"""Fold the recipe's scaling into a model, so that it takes raw uint8 or uint16 pixels.

The new nodes repeat exactly the arithmetic that made the evaluated inputs. Folding it into the
first Conv's weights would be wrong at the edges: the Conv's zero padding would then stand for
black, and no longer for the mean.
"""

import numpy as np
import onnx_ir as ir

from ptqflow.data.images.bit_depth import byte_step
from ptqflow.data.images.scaling import Scaling
from ptqflow.graph import edit
from ptqflow.utils.errors import InputError


def with_preprocessing(original: ir.Model, scaling: Scaling | None) -> ir.Model:
    if scaling is None:
        raise InputError(
            "There is no preprocessing to fold: the data came ready for the model.\n"
            "Calibrate on images or raw pixels, with a recipe."
        )
    if (depth := scaling.bit_depth or 8) > 16:
        raise InputError(
            f"A folded model takes uint8 or uint16 pixels, which cannot hold {depth} bits.\n"
            "Do not fold preprocessing, or save the images with 16 bits."
        )
    pixel_type = ir.DataType.UINT8 if depth == 8 else ir.DataType.UINT16
    model = original.clone()
    editor = edit.Editor(model)
    (pixels,) = (value for value in model.graph.inputs if not value.is_initializer())
    dtype, consumers = pixels.dtype, list(pixels.uses())
    if dtype is None or dtype == pixel_type:
        return model
    rank = 4 if pixels.shape is None else len(pixels.shape)
    shape = [-1, *[1] * (rank - 1 - scaling.channel_axis)]
    x = editor.append_to(pixels, "Cast", [], f"{pixels.name}_float", to=ir.DataType.FLOAT)
    # Each step has an operator, its constant, and the constant that would make it a no-op.
    steps = (
        ("Mul", [float(byte_step(depth))], 1),
        ("Div", [scaling.divisor], 1),
        ("Sub", scaling.mean, 0),
        ("Div", scaling.std, 1),
    )
    # A model with an integer input takes unscaled pixels.
    for op_type, term, neutral in steps if dtype.is_floating_point() else ():
        if set(term) != {neutral}:
            constant = editor.constant("pixel_scaling", np.array(term, np.float32).reshape(shape))
            x = editor.append_to(x, op_type, [constant], f"{pixels.name}_scaled")
    if dtype != ir.DataType.FLOAT:
        x = editor.append_to(x, "Cast", [], f"{pixels.name}_ready", to=dtype)
    for node, index in consumers:
        node.replace_input_with(index, x)
    pixels.type = ir.TensorType(pixel_type)
    return model
