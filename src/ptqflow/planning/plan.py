"""Every decision and number that turns one float model into one quantized model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ptqflow.base.files import read_arrays, read_document, write_document
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.numerics.grid import Grid

# integer: on calibrated grids. dynamic: on a grid measured in each run. weights: 8-bit weights,
# float arithmetic.
Precision = Literal["integer", "dynamic", "weights", "float"]


class Decision(NamedTuple):
    precision: Precision
    reason: str


Placement = dict[str, Decision]


@dataclass(frozen=True)
class LayerWeights:
    """`codes` has the shape of `Layer.matrix`, and the grid broadcasts against it."""

    grid: Grid
    codes: np.ndarray
    bias: np.ndarray | None


@dataclass(frozen=True)
class Plan:
    target: str
    placement: Placement
    grids: dict[str, Grid]
    layers: dict[str, LayerWeights]

    def input_grid(self, layer: Layer) -> Grid | None:
        is_static = self.placement[layer.name].precision == "integer"
        return self.grids[edit.name(layer.input)] if is_static else None

    def save(self, folder: Path, model_fingerprint: str) -> None:
        arrays = {}
        for number, layer in enumerate(self.layers.values()):
            arrays[f"codes_{number}"] = np.ascontiguousarray(layer.codes)
            if layer.bias is not None:
                arrays[f"bias_{number}"] = layer.bias
        np.savez(folder / "plan.npz", allow_pickle=False, **arrays)
        content = {
            "model": model_fingerprint,
            "target": self.target,
            "nodes": {name: decision._asdict() for name, decision in self.placement.items()},
            "activations": {name: grid.to_json() for name, grid in self.grids.items()},
            "weights": {name: layer.grid.to_json() for name, layer in self.layers.items()},
        }
        write_document(folder, "plan", content)

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        content, arrays = read_document(folder, "plan"), read_arrays(folder / "plan.npz")
        layers = {
            name: LayerWeights(Grid.from_json(grid), arrays[f"codes_{n}"], arrays.get(f"bias_{n}"))
            for n, (name, grid) in enumerate(content["weights"].items())
        }
        return cls(
            content["target"],
            {name: Decision(**entry) for name, entry in content["nodes"].items()},
            {name: Grid.from_json(grid) for name, grid in content["activations"].items()},
            layers,
        )
