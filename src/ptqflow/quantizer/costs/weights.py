"""The noise and the stored size of each layer's weights and of each large constant."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ptqflow.backends.node_settings import NodeSettings
from ptqflow.backends.target import FULL_RANGE
from ptqflow.backends.writer.blocks import fits_block_kernel
from ptqflow.calibration.result import Calibration
from ptqflow.core.plan import Precision
from ptqflow.core.quant_params import QuantParams, Scheme
from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.quantizer.fitting.weights import fit_constant, table_blocks, weight_fitter

# The share of round-to-nearest's noise that is expected to remain after refinement, such as GPTQ.
REFINED_SHARE = 0.5
# A row's mean squared error is estimated from about this many of its weights, to save time.
SAMPLED_COLUMNS = 64
# A block of weights spans about 2/3 of its row's range. That is the ratio between the largest of 32
# normally distributed values (a block) and the largest of 1,000 (a row).
BLOCK_PEAK = 2 / 3


class WeightCosts:
    """Predicts the noise and the size of quantized weights.

    A tied embedding table is counted with the layer that shares its weights.
    """

    def __init__(self, calibration: Calibration, settings: NodeSettings) -> None:
        assert calibration.sensitivities is not None
        graph, self._sensitivities = calibration.model.graph, calibration.sensitivities
        self._target, self.settings = settings.target, settings
        stored = constants_of(graph) if self._target.capabilities.stores_constants else {}
        self.constants = {node: stored[node] for node in stored if node not in settings.ties}
        # The number of weights that each node stores.
        self.counts = {layer.node: math.prod(layer.shape) for layer in layers_of(graph)}
        self.counts |= {node: sum(c.size for c in stored[node]) for node in self.constants}

    def noise(
        self,
        node: ir.Node,
        precision: Precision,
        bits: int | None,
        input_qparams: QuantParams | None = None,
    ) -> float:
        options = self.settings.options_with_bits(node, bits)
        if (layer := Layer.of(node)) is None:
            is_blocked = table_blocks(self.constants[node][0], options.block)
            options = options if is_blocked else self.settings.options_with_bits(node, 8)
            scheme = self._target.weight_scheme(options, can_saturate=precision == "dynamic")
            return self._constants_noise(node, scheme, bool(is_blocked))
        fitter = weight_fitter(layer, precision, self._target, options, input_qparams)
        tables = (table for table, tied in self.settings.ties.items() if tied.node is node)
        noise = sum(self._constants_noise(t, fitter.scheme, bool(fitter.blocks)) for t in tables)
        if (sensitivity := self._sensitivities.weights.get(layer.name)) is None:
            return noise
        # The stride is odd, so that the sample covers every position of a Conv's kernel.
        matrix, columns = layer.matrix(), slice(None, None, layer.fan_in // SAMPLED_COLUMNS | 1)
        sample, qparams = matrix[..., columns], fitter(matrix, None).expand_blocks(columns)
        # The sampled columns are not neighbours, so the limit on pairs does not apply to them.
        qparams = replace(qparams, scheme=replace(qparams.scheme, paired=False))
        errors = qparams.fake_quantize(sample) - sample
        variances = np.square(errors, dtype=np.float64).mean(2).reshape(-1)
        return noise + REFINED_SHARE * float(sensitivity @ variances)

    def stored_bytes(self, node: ir.Node, bits: int) -> float:
        """Count the bytes of the quantized weights, scales and zero points in mode weights."""
        options = self.settings.options_with_bits(node, bits)
        if layer := Layer.of(node):
            fitter = weight_fitter(layer, "weights", self._target, options, None)
            qparams = fitter(layer.matrix(), None)
            # Only MatMulNBits leaves out the zero points of symmetric blocks.
            is_packed = self.settings.uses_block_kernels() and fits_block_kernel(layer, qparams)
            has_zero_points = not options.weight_symmetric or bool(qparams.blocks and not is_packed)
            return _bytes((layer.channels, layer.fan_in), qparams, has_zero_points)
        stored = (fit_constant(c, "weights", self._target, options) for c in self.constants[node])
        return sum(_bytes(w.qvalues.shape, w.qparams, False) for w in stored)

    def _constants_noise(self, node: ir.Node, scheme: Scheme, in_blocks: bool) -> float:
        """Convert calibration's int8 noise to `scheme`. Noise grows with the step size squared."""
        qmin, qmax = scheme.limits
        step = 2 * FULL_RANGE / (qmax - qmin) * (BLOCK_PEAK if in_blocks else 1)
        return self._sensitivities.constants.get(edit.name(node), 0.0) * step**2


def _bytes(shape: tuple[int, ...], qparams: QuantParams, has_zero_points: bool) -> float:
    """Count the bytes of a quantized matrix, with its scales and zero points."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    if (blocks := qparams.blocks) is None:
        # Each row has 8-bit weights, and 5 bytes for its scale and zero point. MatMulNBits also
        # pads a row to blocks of 32, and repeats the zero point for each block.
        return rows * (columns + -columns % 32 + 5 + has_zero_points * (columns // 32))
    block_bytes = blocks[0] * qparams.scheme.bits / 8 + qparams.stored_scale.itemsize
    zero_point_bytes = has_zero_points * math.ceil(len(blocks) * qparams.scheme.bits / 8)
    return rows * (len(blocks) * block_bytes + zero_point_bytes)
