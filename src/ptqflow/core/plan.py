"""Every decision and number that turns one float model into one quantized model."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import onnx_ir as ir

from ptqflow.core.options import Format
from ptqflow.core.plan_files import read_plan, write_plan
from ptqflow.core.quant_params import QuantParams
from ptqflow.utils.files import parsing

# integer: on calibrated grids. integer16: the same in 16 bits, on a target that converts between
# widths. dynamic: on a grid measured in each run. weights: integer weights, float arithmetic.
# weights16: the same with 16-bit weights. float: float32, as it came.
Precision = Literal[
    "integer", "integer16", "dynamic", "weights", "weights16", "float16", "bfloat16", "float"
]
STATIC: tuple[Precision, ...] = ("integer", "integer16")
# A layer's weights are codes in these.
QUANTIZED: tuple[Precision, ...] = (*STATIC, "dynamic", "weights", "weights16")
FLOAT_ARITHMETIC: tuple[Precision, ...] = ("weights", "weights16", "float")
HALF: tuple[Precision, ...] = ("float16", "bfloat16")


class Decision(NamedTuple):
    precision: Precision
    reason: str

    def to_json(self) -> dict[str, str]:
        return {"precision": self.precision, "reason": self.reason}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Decision":
        return cls(_one_of(entry["precision"], get_args(Precision)), entry["reason"])


Assignment = dict[str, Decision]


@dataclass(frozen=True)
class LayerWeights:
    """`codes` has the shape of `Layer.matrix`, and the grid broadcasts against it."""

    qparams: QuantParams
    qvalues: np.ndarray
    bias: np.ndarray | None


@dataclass(frozen=True)
class Plan:
    target: str
    assignment: Assignment
    # By tensor name.
    tensor_qparams: dict[str, QuantParams]
    # By node name. Those of other constants than a layer's go by `Constant.name`.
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
    tensor_qparams16: dict[str, QuantParams] = field(default_factory=dict)
    # By the name of a Gather: the layer whose weights are its table.
    ties: dict[str, str] = field(default_factory=dict)
    # Whether MatMuls and Gemms with integer weights only are written as MatMulNBits.
    block_kernels: bool = False
    # By `Subgraph.name`: the plan of each body, as a model of its own.
    subgraphs: dict[str, "Plan"] = field(default_factory=dict)
    # The settings model.pin and model.states.
    feeding: dict[str, Any] = field(default_factory=dict)
    # These two are not stored. A body's model, once it is written, and the entries of `layers`
    # that another graph chose.
    emitted: ir.Model | None = None
    shared: frozenset[str] = frozenset()

    @property
    def variant(self) -> str:
        """What to call the model: INT8, INT16, FP8, W8 or W4 for weights alone, or a float type."""
        parts = self.with_subgraphs()
        precisions = {decision.precision for part in parts for decision in part.assignment.values()}
        tensor_qparams = [
            qparams.scheme for part in parts for qparams in part.tensor_qparams.values()
        ]
        weights = [layer.qparams.scheme for part in parts for layer in part.layers.values()]
        if tensor_qparams and not any(scheme.is_uniform for scheme in tensor_qparams):
            return "FP8"
        if "integer16" in precisions and "integer" not in precisions:
            return "INT16"
        if tensor_qparams or "dynamic" in precisions:
            return f"INT{min((scheme.bits for scheme in tensor_qparams), default=8)}"
        if weights:
            return f"W{min(scheme.bits for scheme in weights)}"
        return next((half for half in HALF if half in precisions), "float32")

    def with_subgraphs(self) -> list["Plan"]:
        return [
            self,
            *(part for subgraph in self.subgraphs.values() for part in subgraph.with_subgraphs()),
        ]

    def precision(self, node: ir.Node) -> Precision:
        """Nodes that were added after planning are float."""
        decision = self.assignment.get(node.name or "")
        return decision.precision if decision else "float"

    def qparams_at(self, node: ir.Node, tensor: ir.Value) -> QuantParams | None:
        """The scale and zero point with which a static integer node reads or writes a tensor."""
        precision = self.precision(node)
        return (
            self.tensor_qparams_of(precision).get(tensor.name or "")
            if precision in STATIC
            else None
        )

    def tensor_qparams_of(self, precision: Precision) -> dict[str, QuantParams]:
        return self.tensor_qparams16 if precision == "integer16" else self.tensor_qparams

    def save(self, folder: Path) -> None:
        arrays: dict[str, np.ndarray] = {}
        content = self._to_json(arrays, "")
        holders = (name.rpartition("/")[0] for name in self.layers if name not in self.assignment)
        has_constants = any(self.assignment[name].precision != "dynamic" for name in holders)
        is_plain = not (
            has_constants or self.ties or self.block_kernels or self.subgraphs or self.feeding
        )
        # A plan that needs nothing of version 2 stays readable by earlier releases.
        write_plan(folder, content | ({"format_version": 1} if is_plain else {}), arrays)

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        content, arrays = read_plan(folder)
        with parsing(folder / "plan.json"):
            return cls._from_json(content, arrays, "")

    def _to_json(self, arrays: dict[str, np.ndarray], prefix: str) -> dict[str, Any]:
        weights: dict[str, object] = {}
        for number, (name, layer) in enumerate(self.layers.items()):
            qparams = layer.qparams
            parts = {
                "codes": layer.qvalues,
                "scale": qparams.scale,
                "zero_point": qparams.zero_point,
            }
            parts |= {} if layer.bias is None else {"bias": layer.bias}
            arrays |= {
                f"{key}_{prefix}{number}": np.asarray(a, order="C") for key, a in parts.items()
            }
            weights[name] = qparams.scheme.to_json() | {"blocks": qparams.blocks or []}
        optional = {
            "unpacks_weights": self.unpacks_weights,
            "wide_activations": {
                name: qparams.to_json() for name, qparams in self.tensor_qparams16.items()
            },
            "feeding": self.feeding,
            "ties": self.ties,
            "block_kernels": self.block_kernels,
            "bodies": {
                name: subgraph._to_json(arrays, f"{prefix}{number}_")
                for number, (name, subgraph) in enumerate(self.subgraphs.items())
            },
        }
        return {
            "model": self.model,
            "target": self.target,
            "model_format": self.format,
            "nodes": {name: decision.to_json() for name, decision in self.assignment.items()},
            "activations": {
                name: qparams.to_json() for name, qparams in self.tensor_qparams.items()
            },
            "weights": weights,
            "rescales": self.rescales,
        } | {key: value for key, value in optional.items() if value}

    @classmethod
    def _from_json(
        cls, content: dict[str, Any], arrays: dict[str, np.ndarray], prefix: str
    ) -> "Plan":
        weights, subgraphs = (
            enumerate(own.items()) for own in (content["weights"], content.get("bodies", {}))
        )
        wide = content.get("wide_activations", {})
        return cls(
            str(content["target"]),
            {name: Decision.from_json(entry) for name, entry in content["nodes"].items()},
            {
                name: QuantParams.from_json(qparams)
                for name, qparams in content["activations"].items()
            },
            {
                name: _weights_from_json(entry, arrays, f"{prefix}{n}")
                for n, (name, entry) in weights
            },
            _one_of(content["model_format"], get_args(Format)),
            list(map(rescale_from_json, content["rescales"])),
            bool(content.get("unpacks_weights")),
            content["model"],
            tensor_qparams16={
                name: QuantParams.from_json(qparams) for name, qparams in wide.items()
            },
            ties={str(name): str(layer) for name, layer in content.get("ties", {}).items()},
            feeding=dict(content.get("feeding", {})),
            block_kernels=bool(content.get("block_kernels")),
            subgraphs={
                name: cls._from_json(own, arrays, f"{prefix}{n}_") for n, (name, own) in subgraphs
            },
        )


def rescale_from_json(entry: dict[str, Any]) -> dict[str, Any]:
    """Check the fields that a replay reads. The others only describe the rewrite."""
    factors = [float(factor) for factor in entry["factors"]]
    if not factors or not all(0 < factor < np.inf for factor in factors):
        raise ValueError("a rescale needs positive factors")
    layers = [str(name) for name in entry["layers"]]
    return entry | {"technique": str(entry["technique"]), "layers": layers, "factors": factors}


def _weights_from_json(
    entry: dict[str, Any], arrays: dict[str, np.ndarray], number: str
) -> LayerWeights:
    qparams = QuantParams.from_json(
        entry | {k: arrays[f"{k}_{number}"] for k in ("scale", "zero_point")}
    )
    return LayerWeights(qparams, arrays[f"codes_{number}"], arrays.get(f"bias_{number}"))


def _one_of(value: Any, known: Collection[str]) -> Any:
    if value not in known:
        raise ValueError(f"{value!r} is none of {', '.join(known)}")
    return value
