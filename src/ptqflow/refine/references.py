"""What the float model's layers give, at a seeded choice of positions, kept on disk."""

import zlib

import numpy as np
import onnx_ir as ir

from ptqflow.base.spool import Slot, Spool
from ptqflow.data.samples import Arrays, Samples
from ptqflow.graph import edit, patches
from ptqflow.graph.layer import Layer, layers_of
from ptqflow.runtime.observe import observe

ROWS_FOR_EACH_INPUT = 8
FEWEST_ROWS = 4096
# 256 MB of float32.
MOST_ELEMENTS = 64_000_000


class References:
    """Measured once, and good for every plan of the same model."""

    def __init__(self, model: ir.Model, samples: Samples, thoroughness: int = 1) -> None:
        self.samples = samples
        self._spool = Spool()
        layers = [layer for layer in layers_of(model.graph) if layer.is_plain]
        quota = {
            layer.name: -(-_row_count(layer, thoroughness) // len(samples)) for layer in layers
        }

        def keep(index: int, arrays: Arrays) -> dict[str, tuple[Slot, Slot]]:
            slots = {}
            for layer in layers:
                output = arrays[edit.name(layer.output)]
                count = patches.count_positions(layer, output)
                random = np.random.default_rng([index, zlib.crc32(layer.name.encode())])
                positions = np.sort(
                    random.choice(count, min(count, quota[layer.name]), replace=False)
                )
                rows = patches.output_rows(layer, output, positions)
                slots[layer.name] = self._spool.append(positions), self._spool.append(rows)
            return slots

        outputs = [edit.name(layer.output) for layer in layers]
        self._slots = list(observe(model, outputs, samples, keep, "Reading")) if layers else []

    def positions(self, layer: Layer) -> list[np.ndarray]:
        """For each batch."""
        return [self._spool.read(slots[layer.name][0]) for slots in self._slots]

    def outputs(self, layer: Layer) -> np.ndarray:
        """(groups, positions, outputs), all batches together."""
        rows = np.concatenate([self._spool.read(slots[layer.name][1]) for slots in self._slots])
        by_group = rows.reshape(len(rows), layer.groups, layer.channels // layer.groups)
        return np.ascontiguousarray(by_group.swapaxes(0, 1))


def _row_count(layer: Layer, thoroughness: int) -> int:
    wanted = max(ROWS_FOR_EACH_INPUT * layer.fan_in, FEWEST_ROWS) * thoroughness
    return int(min(wanted, MOST_ELEMENTS // max(layer.groups * layer.fan_in, layer.channels)))
