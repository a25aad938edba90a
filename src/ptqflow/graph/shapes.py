"""Make a model's dynamic input sizes static, and drop the inferred shapes of its inner tensors."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ptqflow.graph.signature import inputs_of
from ptqflow.utils.errors import InputError, listing

Shape = Sequence[int]
# An input over this size is taken for a typo in its shape, and running it could exhaust the memory.
MAX_INPUT_BYTES = 1 << 30


def with_input_shapes(original: ir.Model, shapes: Sequence[Shape]) -> ir.Model:
    """Return a copy with these input shapes. A dimension such as "batch" is set in outputs too."""
    model, ports = original.clone(), inputs_of(original)
    if len(ports) == 1 and len(shapes) > 1 and all(len(shape) == 1 for shape in shapes):
        # A single input's shape was written as [1, 3, 224, 224], not as [[1, 3, 224, 224]].
        shapes = [[length for (length,) in shapes]]
    pairs = list(zip(ports, shapes, strict=False))
    if len(ports) != len(shapes) or not all(port.fits(tuple(shape)) for port, shape in pairs):
        raise InputError(
            f"input_shapes is {[list(shape) for shape in shapes]}, and the model takes "
            f"{listing(map(str, ports), 20)}.\nGive a whole shape for each input, in that order."
        )
    values = [value for value in model.graph.inputs if not value.is_initializer()]
    lengths = defaultdict(set)
    for value, (port, shape) in zip(values, pairs, strict=True):
        if math.prod(shape) * np.dtype(port.dtype).itemsize > MAX_INPUT_BYTES:
            raise InputError(
                f"input_shapes gives {port.name} the shape {list(shape)}, which takes over "
                f"{MAX_INPUT_BYTES >> 30} GiB.\nGive the shape of one real run."
            )
        for name, length in zip(port.shape or (), shape, strict=False):
            lengths[name].add(length)
        value.shape = ir.Shape(list(shape))
    lengths.pop("?", None)
    named = {name: sizes.pop() for name, sizes in lengths.items() if len(sizes) == 1}
    for value in model.graph.outputs:
        if value.shape is not None:
            dims = [n if isinstance(n, int) else named.get(n.value or "?", n) for n in value.shape]
            value.shape = ir.Shape(dims)
    return model


def forget_inner_types(model: ir.Model) -> None:
    """Drop the inner tensors' types and shapes, which runtimes infer again.

    Some runtimes cannot make a dimension such as "batch" static while an inner shape still has it.
    """
    results = (value for node in model.graph for value in node.outputs)
    for value in (*results, *model.graph.initializers.values()):
        is_port = value.is_graph_output() or value.is_graph_input()
        # `runtime/emulation.py` needs the bfloat16 types to find the nodes that it must emulate.
        if not is_port and value.dtype != ir.DataType.BFLOAT16:
            value.type = value.shape = None
