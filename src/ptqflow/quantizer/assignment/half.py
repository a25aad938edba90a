"""Choose the float nodes that run in float16 or bfloat16.

In mode float, every node is a candidate. Otherwise the candidates are the layers that stayed
float, and the nodes after them up to the next integer node. A candidate stays float32 if:

- its constants or its calibrated values do not fit float16;
- an attention mask passes through it: the mask would overflow, making a fully masked row NaN;
- it computes the angles of a position embedding, which need more digits.

A browser's GPU may also keep a kernel's inner sums in float16, and calibration never sees those.
So it gets mixed precision as in PyTorch's autocast: the layers run in float16, and so do simple
nodes whose inputs all are float16. Norms, Softmax, masks and caches then stay float32.
"""

import functools

import numpy as np
import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.calibration.result import Statistics
from ptqflow.core.dtypes import DTYPES
from ptqflow.core.plan import Assignment, Decision
from ptqflow.graph import edit, roles
from ptqflow.graph.layer import WEIGHTED, Layer, layers_of
from ptqflow.graph.uncalibrated import why_uncalibrated
from ptqflow.quantizer.masks.analysis import Masks, position_angles
from ptqflow.quantizer.masks.ranges import lacks_range

FLOAT16 = np.finfo(np.float16)
# A calibrated peak times this factor must fit float16, since real inputs may give larger values.
HEADROOM = 4
# The operators between layers that may run in float16 on a browser's GPU.
SIMPLE = roles.MOVING | roles.COMBINING | {"MatMul", "Neg"}
SIMPLE |= set("Clip Erf Gelu HardSigmoid HardSwish LeakyRelu Relu Sigmoid Tanh".split())


def assign_half(
    assignment: Assignment, settings: NodeSettings, statistics: Statistics
) -> Assignment:
    graph, is_float_mode = settings.graph, settings.general.mode == "float"
    ruled_out = {*settings.ruled_out(), *map(edit.name, settings.front_end)}
    changed: Assignment = {}
    has_gpu = settings.target.capabilities.has_gpu
    halved = {layer.node for layer in half_layers(assignment, settings, statistics)}
    half_tensors: set[ir.Value] = set()
    # The mask analysis runs only on first use, because most models have no candidate node.
    needs_fp32 = functools.cache(lambda: Masks(graph, statistics).masked | position_angles(graph))
    for node in graph:
        name, options = edit.name(node), settings.options(node)
        dtype = settings.target.float_dtype(options)
        # A MatMulNBits needs a Cast on one side. Between float16 nodes that have no CPU kernel,
        # ONNX Runtime would convert its scales after packing its weights, and return garbage.
        if node in halved and half_tensors.isdisjoint(node.inputs):
            half_tensors.update(node.outputs)
        if dtype == "float32" or assignment[name].precision != "float":
            continue
        # A node that is excluded, computes coordinates or is in a front end stays float32. The
        # exception is when the user set float_dtype explicitly, and the mode is not float.
        if name in ruled_out and (is_float_mode or options.float_dtype != dtype):
            continue
        # An initializer that is also a graph input must keep its type, since a caller may feed it.
        if any(v and v.is_graph_input() and v.is_initializer() for v in node.inputs):
            continue
        follows_half = not half_tensors.isdisjoint(node.inputs)
        if not (is_float_mode or edit.kind(node) in WEIGHTED or follows_half):
            continue

        opset = max(graph.opset_imports[""], DTYPES[dtype].min_opset)
        if (ports := roles.retypable(node, opset, dtype)) is None:
            changed[name] = Decision("float", f"this {edit.kind(node)} cannot take {dtype}")
            continue
        input_indices, outputs = ports
        values = [*(inputs := [edit.operand(node, index) for index in input_indices]), *outputs]
        if has_gpu and not Layer.of(node):
            is_simple = edit.kind(node) in SIMPLE and not roles.is_square(node)
            if not (is_simple and all(v in half_tensors or edit.is_constant(v) for v in inputs)):
                continue
        if not all(v.dtype == ir.DataType.FLOAT or v.name in statistics for v in values):
            changed[name] = Decision("float", "does not compute on float32 activations")
        elif has_gpu and not _are_calibrated(values, statistics):
            changed[name] = Decision("float", "no samples show that its values fit float16")
        elif dtype == "float16" and not all(_fits_float16(v, statistics) for v in values):
            changed[name] = Decision("float", "its values do not fit float16")
        elif not needs_fp32().isdisjoint(values):
            changed[name] = Decision("float", "a mask or positions pass through it")
        else:
            reason = "quantize.mode is float" if is_float_mode else assignment[name].reason
            changed[name] = Decision(dtype, reason)
            half_tensors.update(outputs)
    return changed


def half_layers(
    assignment: Assignment, settings: NodeSettings, statistics: Statistics
) -> list[Layer]:
    """List the weights-only layers that compute in float16."""

    def is_half(layer: Layer) -> bool:
        if assignment[layer.name].precision != "weights" or layer.node in settings.front_end:
            return False
        # An output is float32 anyway, and logits need the digits: float16 rounds 100 to 1/16.
        if settings.options(layer.node).float_dtype != "float16" or layer.output.is_graph_output():
            return False
        values = [value for value in (*layer.node.inputs, *layer.node.outputs) if value]
        fits = (_fits_float16(value, statistics) for value in values)
        return _are_calibrated(values, statistics) and all(fits)

    has_gpu = settings.target.capabilities.has_gpu
    return list(filter(is_half, layers_of(settings.graph))) if has_gpu else []


def _are_calibrated(values: list[ir.Value], statistics: Statistics) -> bool:
    observed = (statistics.get(edit.name(v)) for v in values if v.const_value is None)
    has_ranges = all(x and not (x.non_finite or lacks_range(x)) for x in observed)
    return has_ranges and not why_uncalibrated(*values)


def _fits_float16(value: ir.Value, statistics: Statistics) -> bool:
    largest = float(FLOAT16.max)
    if (array := edit.constant(value)) is not None:
        peak = np.abs(array[np.isfinite(array)]).max(initial=0)
        return bool(peak == 0 or FLOAT16.tiny <= peak <= largest)
    observed = statistics.get(edit.name(value))
    return observed is None or HEADROOM * max(observed.maximum, -observed.minimum) <= largest
