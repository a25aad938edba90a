"""Every decision and number that turns one float model into one quantized model."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import onnx_ir as ir

from ptqflow.base.files import parsing, read_arrays, read_document, write_document
from ptqflow.graph import edit
from ptqflow.graph.layer import Layer
from ptqflow.numerics.grid import Grid
from ptqflow.planning.options import Format
from ptqflow.rescaling.proposals import rescale_from_json

# integer: on calibrated grids. integer16: the same in 16 bits, on a target that converts between
# widths. dynamic: on a grid measured in each run. weights: integer weights, float arithmetic.
# float: float32, as it came.
Precision = Literal["integer", "integer16", "dynamic", "weights", "float16", "bfloat16", "float"]
STATIC: tuple[Precision, ...] = ("integer", "integer16")
# A layer's weights are codes in these.
QUANTIZED: tuple[Precision, ...] = (*STATIC, "dynamic", "weights")
HALF: tuple[Precision, ...] = ("float16", "bfloat16")


class Decision(NamedTuple):
    precision: Precision
    reason: str

    def to_json(self) -> dict[str, str]:
        return {"precision": self.precision, "reason": self.reason}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Decision":
        return cls(_one_of(entry["precision"], get_args(Precision)), entry["reason"])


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
    # Whether layers with integer weights only get their floats once, as the model is loaded.
    unpacks_weights: bool = False
    # That model's fingerprint, once the plan is final.
    model: str = ""
    # The version of the rewrites that `recover` found it to fit. None is today's. It is not stored.
    version: int | None = None
    # Those of the integer16 nodes. A tensor that has both kinds is converted.
    wide_grids: dict[str, Grid] = field(default_factory=dict)

    @property
    def variant(self) -> str:
        """What to call the model: INT8, INT16, FP8, W8 or W4 for weights alone, or a float type."""
        precisions = {decision.precision for decision in self.placement.values()}
        if self.grids and not any(grid.scheme.is_uniform for grid in self.grids.values()):
            return "FP8"
        if "integer16" in precisions and "integer" not in precisions:
            return "INT16"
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
        precision = self.placement[layer.name].precision
        return self.grids_of(precision)[edit.name(layer.input)] if precision in STATIC else None

    def output_grid(self, layer: Layer) -> Grid | None:
        precision = self.placement[layer.name].precision
        return (
            self.grids_of(precision).get(edit.name(layer.output)) if precision in STATIC else None
        )

    def grids_of(self, precision: Precision) -> dict[str, Grid]:
        return self.wide_grids if precision == "integer16" else self.grids

    def save(self, folder: Path) -> None:
        arrays: dict[str, np.ndarray] = {}
        weights: dict[str, object] = {}
        for number, (name, layer) in enumerate(self.layers.items()):
            grid = layer.grid
            parts = {"codes": layer.codes, "scale": grid.scale, "zero_point": grid.zero_point}
            parts |= {} if layer.bias is None else {"bias": layer.bias}
            arrays |= {f"{key}_{number}": np.asarray(a, order="C") for key, a in parts.items()}
            weights[name] = grid.scheme.to_json() | {"blocks": grid.blocks or []}
        np.savez(folder / "plan.npz", allow_pickle=False, **arrays)
        content = {
            "model": self.model,
            "target": self.target,
            "model_format": self.format,
            "nodes": {name: decision.to_json() for name, decision in self.placement.items()},
            "activations": {name: grid.to_json() for name, grid in self.grids.items()},
            "weights": weights,
            "rescales": self.rescales,
        } | ({"unpacks_weights": True} if self.unpacks_weights else {})
        if self.wide_grids:
            content["wide_activations"] = {n: grid.to_json() for n, grid in self.wide_grids.items()}
        write_document(folder, "plan", content)

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        content, arrays = read_document(folder, "plan"), read_arrays(folder / "plan.npz")
        with parsing(folder / "plan.json"):
            weights, wide = (
                enumerate(content["weights"].items()),
                content.get("wide_activations", {}),
            )
            return cls(
                str(content["target"]),
                {name: Decision.from_json(entry) for name, entry in content["nodes"].items()},
                {name: Grid.from_json(grid) for name, grid in content["activations"].items()},
                {name: _weights_from_json(entry, arrays, n) for n, (name, entry) in weights},
                _one_of(content["model_format"], get_args(Format)),
                list(map(rescale_from_json, content["rescales"])),
                bool(content.get("unpacks_weights")),
                content["model"],
                wide_grids={name: Grid.from_json(grid) for name, grid in wide.items()},
            )


def _weights_from_json(
    entry: dict[str, Any], arrays: dict[str, np.ndarray], number: int
) -> LayerWeights:
    grid = Grid.from_json(entry | {k: arrays[f"{k}_{number}"] for k in ("scale", "zero_point")})
    return LayerWeights(grid, arrays[f"codes_{number}"], arrays.get(f"bias_{number}"))


def _one_of(value: Any, known: Collection[str]) -> Any:
    if value not in known:
        raise ValueError(f"{value!r} is none of {', '.join(known)}")
    return value
