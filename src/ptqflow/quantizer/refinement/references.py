"""What the float model's layers give, at a seeded choice of positions, kept on disk."""

import zlib

import numpy as np
import onnx_ir as ir

from ptqflow.data.samples import Arrays, Samples
from ptqflow.graph import edit, patches, roles
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.graph.uncalibrated import why_uncalibrated
from ptqflow.quantizer.refinement.solve import Clamp
from ptqflow.runtime.observe import observe
from ptqflow.utils.spool import Slot, Spool

ROWS_FOR_EACH_INPUT = 4
MIN_ROWS = 4096
# Its channels each have only a few weights to fit.
MIN_DEPTHWISE_ROWS = 1024
# 256 MB of float32.
MAX_ELEMENTS = 64_000_000


class References:
    """Measured once, by `read` or as the guest of another pass, and good for every plan."""

    def __init__(self, model: ir.Model, samples: Samples, thorough: bool = False) -> None:
        """A `thorough` one takes more positions, and pictures' mirror images too."""
        self.samples = samples = samples.with_mirror_images() if thorough else samples
        self._model, self._thoroughness, self._spool = model, 4 if thorough else 1, Spool()
        self._layers = layers = [layer for layer in layers_of(model.graph) if layer.is_plain]
        self._counts = {layer.name: [0] * len(samples) for layer in layers}
        self._slots: list[dict[str, list[Slot]]] = [{} for _ in range(len(samples))]
        self._positions: dict[tuple[str, int, int], np.ndarray] = {}
        clamps = {layer.name: _clamp_downstream(layer) for layer in layers}
        self._bounds = {name: roles.clamp_bounds(node) for name, node in clamps.items()}
        # A layer's output, and then its clamp's input if that is another tensor.
        self._sources = {layer.name: [edit.name(layer.output)] for layer in layers}
        for name, node in clamps.items():
            if node is not None and edit.name(edit.operand(node)) not in self._sources[name]:
                self._sources[name].append(edit.name(edit.operand(node)))
        self.tensors = [name for names in self._sources.values() for name in names]

    def read(self) -> "References":
        if self.tensors:
            list(observe(self._model, self.tensors, self.samples, self.keep, "Reading"))
        return self

    def keep(self, index: int, arrays: Arrays) -> None:
        kept = {}
        for layer in self._layers:
            output, *sums = (arrays[name] for name in self._sources[layer.name])
            if sums and sums[0].shape != output.shape:
                self._bounds[layer.name], sums = None, []
            count = self._counts[layer.name][index] = patches.count_positions(layer, output)
            positions = self.choose_positions(layer, index, count)
            kept[layer.name] = [patches.output_rows(layer, a, positions) for a in (output, *sums)]
        slots = iter(self._spool.extend([rows for own in kept.values() for rows in own]))
        self._slots[index] = {name: [next(slots) for _ in own] for name, own in kept.items()}

    def counts(self, layer: Layer) -> list[int]:
        """How many positions the float layer has in each batch."""
        return self._counts[layer.name]

    def without_padding(self, layer: Layer, counts: list[int]) -> list[int]:
        """Another model's counts of positions, less the last ones where those were repeats."""
        triples = zip(counts, self.samples.real_shares, self.counts(layer), strict=True)
        return [own if count * share == own else count for count, share, own in triples]

    def choose_positions(self, layer: Layer, batch: int, count: int) -> np.ndarray:
        quota = -(-_row_count(layer, self._thoroughness) // len(self.samples))
        if count <= quota:
            return np.arange(count)
        if (key := (layer.name, batch, count)) not in self._positions:
            random = np.random.default_rng([batch, zlib.crc32(layer.name.encode())])
            self._positions[key] = np.sort(random.choice(count, quota, replace=False))
        return self._positions[key]

    def outputs(self, layer: Layer) -> tuple[np.ndarray, Clamp | None]:
        """(groups, positions, outputs) for all batches together, and the clamp downstream."""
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


def _row_count(layer: Layer, thoroughness: int) -> int:
    fewest = MIN_DEPTHWISE_ROWS if layer.is_depthwise else MIN_ROWS
    wanted = max(ROWS_FOR_EACH_INPUT * layer.fan_in, fewest) * thoroughness
    return min(wanted, MAX_ELEMENTS // max(layer.groups * layer.fan_in, layer.channels))
