"""Change the inputs of a model that is to be exported: take raw pixels, or fix the shapes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ptqflow.data.images.bit_depth import byte_step
from ptqflow.data.images.scaling import Scaling
from ptqflow.data.samples import Samples
from ptqflow.graph import edit
from ptqflow.graph.fingerprint import stamp
from ptqflow.graph.shapes import Shape, with_input_shapes
from ptqflow.graph.signature import inputs_of
from ptqflow.runtime.session import Session
from ptqflow.utils.errors import InputError


def with_preprocessing(original: ir.Model, scaling: Scaling | None) -> ir.Model:
    """Add nodes that apply the preprocessing's mean and std, so that the model takes raw pixels.

    Folding the scaling into the first Conv would be wrong: its zero padding would then stand for
    black pixels, and not for the mean colour.
    """
    if scaling is None:
        raise InputError("There is no preprocessing to fold.\nCalibrate on images, with a recipe.")
    if (depth := scaling.bit_depth or 8) > 16:
        raise InputError(f"uint16 pixels cannot hold {depth} bits.\nDo not fold preprocessing.")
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


def with_fixed_shapes(model: ir.Model, shapes: Sequence[Shape], data: Samples | None) -> ir.Model:
    """Return the model with a fixed shape for each input.

    The model is run once as a check, since a Reshape or a layer inside it may need another size.
    That run's inputs are filled from the first sample, or with ones if there is no `data`.
    """
    model = with_input_shapes(model, shapes)
    sample, fixed, feed = data[0].feed if data else {}, [], {}
    for port in inputs_of(model):
        fixed.append([int(length) for length in port.shape or ()])
        feed[port.name] = np.resize(sample.get(port.name, 1), fixed[-1]).astype(port.dtype)
    try:
        Session(model).run(feed, "inputs of those shapes")
    except InputError as error:
        raise InputError(
            f"input_shapes is {fixed}. {str(error).splitlines()[0]}\n"
            "Give shapes that the float model takes, with one length for sizes that must match."
        ) from error
    return stamp(model, str(fixed))
