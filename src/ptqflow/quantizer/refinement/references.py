"""Record Y, the outputs of the float model's layers, which refinement fits the layers to.

Only a seeded random choice of positions (tokens, or pixels of a Conv's output) is kept, on disk.
"""

import zlib

import numpy as np
import onnx_ir as ir

from ptqflow.data.samples import Arrays, Samples
from ptqflow.graph import edit, patches, roles
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.graph.uncalibrated import why_uncalibrated
from ptqflow.quantizer.refinement.solve import Clamp
from ptqflow.runtime.observe import run_observer
from ptqflow.utils.spool import Slot, Spool

# How many positions a layer records: so many for each of its inputs (`fan_in`), and a minimum.
POSITIONS_PER_INPUT, MIN_POSITIONS = 4, 4096
# The minimum for a depthwise Conv, whose channels have only a few weights to fit.
MIN_DEPTHWISE_POSITIONS = 1024
# A thorough fit takes this many times the positions: it is slower, and overfits less.
THOROUGH_FACTOR = 4
# Neither a layer's sampled inputs X nor its outputs Y may exceed 256 MB of float32.
MAX_ELEMENTS = 64_000_000


class References:
    """An `Observer` of each layer's output. One recording serves every plan of the model."""

    def __init__(self, model: ir.Model, samples: Samples, thorough: bool = False) -> None:
        """`thorough` records more positions, and adds a mirrored copy of each image."""
        self.samples = samples = samples.with_mirror_images() if thorough else samples
        self._model, self._thorough, self._spool = model, thorough, Spool()
        self._layers = layers = [layer for layer in layers_of(model.graph) if layer.is_plain]
        # By layer: how many positions its output has in each batch.
        self.counts = {layer.name: [0] * len(samples) for layer in layers}
        # By batch and layer: where the recorded rows are on disk.
        self._slots: list[dict[str, list[Slot]]] = [{} for _ in range(len(samples))]
        self._positions: dict[tuple[str, int, int], np.ndarray] = {}
        clamps = {layer.name: _clamp_downstream(layer) for layer in layers}
        self._bounds = {name: roles.clamp_bounds(node) for name, node in clamps.items()}
        # The tensors to record for each layer: its output and, in layer -> Add -> Relu, the Add's.
        self._sources = {layer.name: [edit.name(layer.output)] for layer in layers}
        for name, node in clamps.items():
            if node is not None and edit.name(edit.operand(node)) not in self._sources[name]:
                self._sources[name].append(edit.name(edit.operand(node)))
        self.tensors = [name for names in self._sources.values() for name in names]

    def read(self) -> "References":
        """Run the float model and record. Call this if no earlier pass fed this observer."""
        run_observer(self._model, self, "Reading")
        return self

    def record(self, index: int, arrays: Arrays) -> None:
        kept = {}
        for layer in self._layers:
            output, *sums = (arrays[name] for name in self._sources[layer.name])
            if sums and sums[0].shape != output.shape:  # The Add broadcasts. Ignore the clamp.
                self._bounds[layer.name], sums = None, []
            count = self.counts[layer.name][index] = patches.count_positions(layer, output)
            positions = self.choose_positions(layer, index, count)
            kept[layer.name] = [patches.output_rows(layer, a, positions) for a in (output, *sums)]
        slots = iter(self._spool.extend([rows for parts in kept.values() for rows in parts]))
        self._slots[index] = {name: [next(slots) for _ in parts] for name, parts in kept.items()}

    def without_padding(self, layer: Layer, counts: list[int]) -> list[int]:
        """Leave out of `counts` the positions of samples that only pad a batch to a fixed size."""
        triples = zip(counts, self.samples.real_shares, self.counts[layer.name], strict=True)
        return [real if count * share == real else count for count, share, real in triples]

    def choose_positions(self, layer: Layer, batch: int, count: int) -> np.ndarray:
        """Pick some of a batch's `count` positions, the same for a layer's inputs and outputs."""
        quota = -(-_positions_needed(layer, self._thorough) // len(self.samples))
        if count <= quota:
            return np.arange(count)
        if (key := (layer.name, batch, count)) not in self._positions:
            random = np.random.default_rng([batch, zlib.crc32(layer.name.encode())])
            self._positions[key] = np.sort(random.choice(count, quota, replace=False))
        return self._positions[key]

    def outputs(self, layer: Layer) -> tuple[np.ndarray, Clamp | None]:
        """Y as (groups, positions, outputs) over all batches, and any Relu or Clip after it."""
        outputs, bounds = self._rows(layer, 0), self._bounds[layer.name]
        if bounds is None:
            return outputs, None
        is_direct = len(self._slots[0][layer.name]) == 1
        return outputs, Clamp(outputs if is_direct else self._rows(layer, 1), *bounds)

    def _rows(self, layer: Layer, part: int) -> np.ndarray:
        rows = np.concatenate([self._spool.read(slots[layer.name][part]) for slots in self._slots])
        by_group = rows.reshape(len(rows), layer.groups, layer.channels // layer.groups)
        return np.ascontiguousarray(by_group.swapaxes(0, 1))


def _clamp_downstream(layer: Layer) -> ir.Node | None:
    consumer = edit.only_consumer(layer.output)
    if consumer is not None and edit.kind(consumer) == "Add":
        consumer = edit.only_consumer(consumer.outputs[0])
    if consumer is None or why_uncalibrated(*consumer.outputs):
        return None
    return consumer if roles.clamp_bounds(consumer) else None


def _positions_needed(layer: Layer, thorough: bool) -> int:
    minimum = MIN_DEPTHWISE_POSITIONS if layer.is_depthwise else MIN_POSITIONS
    wanted = max(POSITIONS_PER_INPUT * layer.fan_in, minimum) * (THOROUGH_FACTOR if thorough else 1)
    return min(wanted, MAX_ELEMENTS // max(layer.groups * layer.fan_in, layer.channels))
