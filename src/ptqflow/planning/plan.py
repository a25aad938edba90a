"""Every decision and number that turns one float model into one quantized model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.base.files import read_arrays, read_document, write_document
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.numerics.grid import Grid
from ptqflow.planning.options import Format

# integer: on calibrated grids. dynamic: on a grid measured in each run. weights: integer weights,
# float arithmetic. float: float32, as it came.
Precision = Literal["integer", "dynamic", "weights", "float16", "bfloat16", "float"]
HALF: tuple[Precision, ...] = ("float16", "bfloat16")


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
    # By tensor name.
    grids: dict[str, Grid]
    # By node name. An LSTM has two entries, NAME/W and NAME/R.
    layers: dict[str, LayerWeights]
    format: Format = "qdq"
    # The rewrites that lead from the normalized model to the one that the plan is for.
    rescales: list[dict[str, Any]] = field(default_factory=list)
    # That model's fingerprint, once the plan is final.
    model: str = ""

    @property
    def variant(self) -> str:
        """What to call the model: INT8, INT16, W8 or W4 for weights alone, or a float type."""
        precisions = {decision.precision for decision in self.placement.values()}
        if self.grids or "dynamic" in precisions:
            return f"INT{min((grid.scheme.bits for grid in self.grids.values()), default=8)}"
        if self.layers:
            return f"W{min(layer.grid.scheme.bits for layer in self.layers.values())}"
        return next((half for half in HALF if half in precisions), "float32")

    def precision(self, node: ir.Node) -> Precision:
        """Nodes that were added after planning are float."""
        decision = self.placement.get(edit.name(node))
        return decision.precision if decision else "float"

    def input_grid(self, layer: Layer) -> Grid | None:
        is_static = self.placement[layer.name].precision == "integer"
        return self.grids[edit.name(layer.input)] if is_static else None

    def save(self, folder: Path) -> None:
        arrays: dict[str, np.ndarray] = {}
        weights: dict[str, object] = {}
        for number, (name, layer) in enumerate(self.layers.items()):
            grid = layer.grid
            parts = {"codes": layer.codes, "scale": grid.scale, "zero_point": grid.zero_point}
            parts |= {} if layer.bias is None else {"bias": layer.bias}
            arrays |= {f"{key}_{number}": np.asarray(a, order="C") for key, a in parts.items()}
            weights[name] = vars(grid.scheme) | {"blocks": grid.blocks or []}
        np.savez(folder / "plan.npz", allow_pickle=False, **arrays)
        content = {
            "model": self.model,
            "target": self.target,
            "model_format": self.format,
            "nodes": {name: decision._asdict() for name, decision in self.placement.items()},
            "activations": {name: grid.to_json() for name, grid in self.grids.items()},
            "weights": weights,
            "rescales": self.rescales,
        }
        write_document(folder, "plan", content)

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        content, arrays = read_document(folder, "plan"), read_arrays(folder / "plan.npz")
        layers = {}
        for n, (name, entry) in enumerate(content["weights"].items()):
            grid = Grid.from_json(entry | {k: arrays[f"{k}_{n}"] for k in ("scale", "zero_point")})
            layers[name] = LayerWeights(grid, arrays[f"codes_{n}"], arrays.get(f"bias_{n}"))
        return cls(
            content["target"],
            {name: Decision(**entry) for name, entry in content["nodes"].items()},
            {name: Grid.from_json(grid) for name, grid in content["activations"].items()},
            layers,
            content["model_format"],
            content["rescales"],
            content["model"],
        )
