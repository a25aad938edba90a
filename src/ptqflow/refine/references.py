"""What the float model's layers give, at a seeded choice of positions, kept on disk."""

import zlib

import numpy as np
import onnx_ir as ir

from ptqflow.base.spool import Slot, Spool
from ptqflow.data.samples import Arrays, Samples
from ptqflow.graph import edit, patches, roles
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.refine.solve import Clamp
from ptqflow.runtime.observe import observe

ROWS_FOR_EACH_INPUT = 4
FEWEST_ROWS = 4096
# 256 MB of float32.
MOST_ELEMENTS = 64_000_000


class References:
    """Measured once, and good for every plan of the same model."""

    def __init__(self, model: ir.Model, samples: Samples, thorough: bool = False) -> None:
        """A `thorough` one takes more positions, and pictures' mirror images too."""
        self.samples = samples = samples.with_mirror_images() if thorough else samples
        self._thoroughness = 4 if thorough else 1
        self._spool = Spool()
        layers = [layer for layer in layers_of(model.graph) if layer.is_plain]
        self._counts = {layer.name: [0] * len(samples) for layer in layers}
        clamps = {layer.name: _clamp_ahead(layer) for layer in layers}
        self._bounds = {name: roles.clamp_bounds(node) for name, node in clamps.items()}
        # A layer's output, and then its clamp's input if that is another tensor.
        tensors = {layer.name: [edit.name(layer.output)] for layer in layers}
        for name, node in clamps.items():
            if node is not None and edit.name(edit.operand(node)) not in tensors[name]:
                tensors[name].append(edit.name(edit.operand(node)))

        def keep(layer: Layer, index: int, arrays: Arrays) -> list[Slot]:
            output, *sums = (arrays[name] for name in tensors[layer.name])
            if sums and sums[0].shape != output.shape:
                self._bounds[layer.name], sums = None, []
            count = patches.count_positions(layer, output)
            self._counts[layer.name][index] = count
            positions = self.choose_positions(layer, index, count)
            rows = (patches.output_rows(layer, array, positions) for array in (output, *sums))
            return list(map(self._spool.append, rows))

        def keep_all(index: int, arrays: Arrays) -> dict[str, list[Slot]]:
            return {layer.name: keep(layer, index, arrays) for layer in layers}

        tapped = [name for names in tensors.values() for name in names]
        self._slots = list(observe(model, tapped, samples, keep_all, "Reading")) if layers else []

    def counts(self, layer: Layer) -> list[int]:
        """How many positions the float layer has in each batch."""
        return self._counts[layer.name]

    def choose_positions(self, layer: Layer, batch: int, count: int) -> np.ndarray:
        quota = -(-_row_count(layer, self._thoroughness) // len(self.samples))
        random = np.random.default_rng([batch, zlib.crc32(layer.name.encode())])
        return np.sort(random.choice(count, min(count, quota), replace=False))

    def outputs(self, layer: Layer) -> tuple[np.ndarray, Clamp | None]:
        """(groups, positions, outputs) for all batches together, and the clamp behind them."""
        outputs, bounds = self._rows(layer, 0), self._bounds[layer.name]
        if bounds is None:
            return outputs, None
        is_direct = len(self._slots[0][layer.name]) == 1
        return outputs, Clamp(outputs if is_direct else self._rows(layer, 1), *bounds)

    def _rows(self, layer: Layer, part: int) -> np.ndarray:
        rows = np.concatenate([self._spool.read(slots[layer.name][part]) for slots in self._slots])
        by_group = rows.reshape(len(rows), layer.groups, layer.channels // layer.groups)
        return np.ascontiguousarray(by_group.swapaxes(0, 1))


def _clamp_ahead(layer: Layer) -> ir.Node | None:
    reader = edit.only_reader(layer.output)
    if reader is not None and edit.kind(reader) == "Add":
        reader = edit.only_reader(reader.outputs[0])
    return reader if roles.clamp_bounds(reader) else None


def _row_count(layer: Layer, thoroughness: int) -> int:
    wanted = max(ROWS_FOR_EACH_INPUT * layer.fan_in, FEWEST_ROWS) * thoroughness
    return min(wanted, MOST_ELEMENTS // max(layer.groups * layer.fan_in, layer.channels))
