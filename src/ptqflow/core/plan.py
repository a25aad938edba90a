"""Every decision and number that turns one float model into one quantized model."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import onnx_ir as ir

from ptqflow.core.options import Format
from ptqflow.core.plan_files import MAIN_GRAPH, Arrays, read_plan, write_plan
from ptqflow.core.quant_params import QuantParams
from ptqflow.utils.files import parsing

# How a node computes:
#   integer    on integers, with calibrated scales and zero points
#   integer16  likewise in 16 bits, on a target that can convert between 8 and 16 bits
#   dynamic    on integers, with the input's scale and zero point measured in each run
#   weights    in float32, with its weights stored as integers
#   weights16  likewise, with 16-bit weights
#   float      in float32, unchanged
Precision = Literal[
    "integer", "integer16", "dynamic", "weights", "weights16", "float16", "bfloat16", "float"
]
STATIC: tuple[Precision, ...] = ("integer", "integer16")
# In these precisions a layer's weights are quantized.
QUANTIZED: tuple[Precision, ...] = (*STATIC, "dynamic", "weights", "weights16")
FLOAT_ARITHMETIC: tuple[Precision, ...] = ("weights", "weights16", "float")
HALF: tuple[Precision, ...] = ("float16", "bfloat16")

# An exact change that the writer makes to float nodes, so that they run faster in ONNX Runtime.
Rewrite = Literal[
    "separate norms", "separate pools", "trim attention", "fuse attention", "fuse biases"
]

# The version of the passes in `transforms/normalize.py`. A plan stores it, since rebuilding the
# quantized model needs the same passes.
CURRENT_PASSES = "v5"


class Decision(NamedTuple):
    precision: Precision
    reason: str


# The precision of each node, by node name.
Assignment = dict[str, Decision]


@dataclass(frozen=True)
class LayerWeights:
    """A layer's quantized weights. `qvalues` is (groups, rows, columns), like `Layer.matrix`."""

    qparams: QuantParams
    qvalues: np.ndarray
    bias: np.ndarray | None


@dataclass(frozen=True)
class Plan:
    """The plan of one graph, with those of its subgraphs."""

    target: str
    assignment: Assignment
    # The scale and zero point of each quantized activation or constant operand, by tensor name.
    tensor_qparams: dict[str, QuantParams]
    # The quantized weights, by node name for a layer and by `Constant.name` for other constants.
    layers: dict[str, LayerWeights]
    format: Format = "qdq"
    # The rescales, such as SmoothQuant, that were applied to the normalized model before planning.
    rescales: list[dict[str, Any]] = field(default_factory=list)
    # Dequantize the weights of weight-only layers once at load time, instead of in each run.
    unpacks_weights: bool = False
    # The fingerprint of the normalized and rescaled float model. It is set when the plan is final.
    model: str = ""
    # The version of the passes that normalized the model. Plan formats 1 and 2 did not store it.
    passes: str | None = CURRENT_PASSES
    # Like `tensor_qparams`, for integer16 nodes. A tensor in both converts between 8 and 16 bits.
    tensor_qparams16: dict[str, QuantParams] = field(default_factory=dict)
    # For tied embeddings: maps a Gather's name to the layer whose weights it reads as its table.
    ties: dict[str, str] = field(default_factory=dict)
    # Write weight-only MatMuls and Gemms as MatMulNBits.
    block_kernels: bool = False
    # The weights-only layers that compute in float16.
    half_layers: tuple[str, ...] = ()
    # Dynamic layers measure a range for each token, and not one for their whole input.
    token_ranges: bool = False
    # The speed-ups of float nodes that the writer applies wherever they fit.
    rewrites: tuple[Rewrite, ...] = ()
    # Let the back end merge the Mul before a gate into a neighbour. Released plans do not.
    merges_gate_factors: bool = False
    # The plan of each subgraph, by `Subgraph.name`.
    subgraphs: dict[str, "Plan"] = field(default_factory=dict)
    # The settings model.pin and model.states.
    feeding: dict[str, Any] = field(default_factory=dict)
    # A subgraph's quantized model, once it is written. It is not stored.
    emitted: ir.Model | None = None
    # The keys of `layers` whose weights were copied from another graph's plan. This is not stored.
    shared: frozenset[str] = frozenset()

    @property
    def variant(self) -> str:
        """The model's label: INT8, INT16, FP8, W8 or W4 for weights only, or a float type."""
        plans = self.with_subgraphs()
        precisions = {decision.precision for plan in plans for decision in plan.assignment.values()}
        tensors = [qparams.scheme for plan in plans for qparams in plan.tensor_qparams.values()]
        weights = [layer.qparams.scheme for plan in plans for layer in plan.layers.values()]
        if tensors and not any(scheme.is_uniform for scheme in tensors):
            return "FP8"
        if "integer16" in precisions and "integer" not in precisions:
            return "INT16"
        if tensors or "dynamic" in precisions:
            return f"INT{min((scheme.bits for scheme in tensors), default=8)}"
        if weights:
            return f"W{min(scheme.bits for scheme in weights)}"
        return next((half for half in HALF if half in precisions), "float32")

    def with_subgraphs(self) -> list["Plan"]:
        """Return this plan and those of its subgraphs, at any depth."""
        inner = (plan for child in self.subgraphs.values() for plan in child.with_subgraphs())
        return [self, *inner]

    def precision(self, node: ir.Node) -> Precision:
        """Return the node's precision. Nodes that were added after planning are float."""
        decision = self.assignment.get(node.name or "")
        return decision.precision if decision else "float"

    def qparams_at(self, node: ir.Node, tensor: ir.Value) -> QuantParams | None:
        """The scale and zero point with which a static integer node reads or writes a tensor."""
        if (precision := self.precision(node)) not in STATIC:
            return None
        return self.tensor_qparams_of(precision).get(tensor.name or "")

    def tensor_qparams_of(self, precision: Precision) -> dict[str, QuantParams]:
        return self.tensor_qparams16 if precision == "integer16" else self.tensor_qparams

    def save(self, folder: Path) -> None:
        graphs: dict[str, Any] = {}
        arrays: Arrays = {}
        _add_graph(self, MAIN_GRAPH, "", graphs, arrays)
        write_plan(folder, {"passes": self.passes, "graphs": graphs}, arrays)

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        content, arrays = read_plan(folder)
        with parsing(folder / "plan.json"):
            passes = None if content["passes"] is None else str(content["passes"])
            graphs = content["graphs"]
            return _read_graph(graphs.pop(MAIN_GRAPH), "", passes, graphs, arrays)


def web_dtype(plans: Iterable[Plan]) -> Literal["q8", "q4", "q4f16", "fp16"]:
    """Return transformers.js's name for the quantized graphs of a folder, which share one name."""
    parts = [part for plan in plans for part in plan.with_subgraphs()]
    bits = {layer.qparams.scheme.bits for part in parts for layer in part.layers.values()}
    if 4 not in bits:
        return "q8" if bits else "fp16"
    precisions = {decision.precision for part in parts for decision in part.assignment.values()}
    is_half = "float16" in precisions or any(part.half_layers for part in parts)
    return "q4f16" if is_half else "q4"


def _add_graph(plan: Plan, name: str, prefix: str, graphs: dict[str, Any], arrays: Arrays) -> str:
    """Add a plan to `graphs` (plan.json) and `arrays` (plan.npz). Return its key in `graphs`."""
    weights: dict[str, Any] = {}
    for number, (layer_name, layer) in enumerate(plan.layers.items()):
        qparams = layer.qparams
        weights[layer_name] = qparams.scheme.to_json() | {"blocks": qparams.blocks or []}
        parts = layer.qvalues, qparams.scale, qparams.zero_point, layer.bias
        for kind, array in zip(("codes", "scale", "zero_point", "bias"), parts, strict=True):
            if array is not None:
                arrays[f"{kind}_{prefix}{number}"] = np.asarray(array, order="C")
    # Subgraphs of different parents may have the same name.
    key = f"{name}#{len(graphs)}" if name in graphs else name
    graphs[key] = {
        "model": plan.model,
        "target": plan.target,
        "model_format": plan.format,
        "nodes": {node: decision._asdict() for node, decision in plan.assignment.items()},
        "activations": {tensor: q.to_json() for tensor, q in plan.tensor_qparams.items()},
        "weights": weights,
        "array_prefix": prefix,
        "rescales": plan.rescales,
    }
    optional = {
        "unpacks_weights": plan.unpacks_weights,
        "wide_activations": {tensor: q.to_json() for tensor, q in plan.tensor_qparams16.items()},
        "feeding": plan.feeding,
        "ties": plan.ties,
        "block_kernels": plan.block_kernels,
        "half_layers": plan.half_layers,
        "token_ranges": plan.token_ranges,
        "rewrites": plan.rewrites,
        "merges_gate_factors": plan.merges_gate_factors,
        "bodies": {
            child_name: _add_graph(child, child_name, f"{prefix}{number}_", graphs, arrays)
            for number, (child_name, child) in enumerate(plan.subgraphs.items())
        },
    }
    graphs[key] |= {part: value for part, value in optional.items() if value}
    return key


def _read_graph(
    entry: dict[str, Any], prefix: str, passes: str | None, graphs: dict[str, Any], arrays: Arrays
) -> Plan:
    """Undo `_add_graph`. Entries are popped from `graphs`, so a damaged file cannot loop."""
    prefix, subgraphs = entry.get("array_prefix", prefix), {}
    for number, (name, child) in enumerate(entry.get("bodies", {}).items()):
        # `child` is a key in `graphs`. In plan formats 1 and 2, it is the subgraph's whole entry.
        child = graphs.pop(child) if isinstance(child, str) else child
        subgraphs[name] = _read_graph(child, f"{prefix}{number}_", passes, graphs, arrays)

    layers = {}
    for number, (name, weights) in enumerate(entry["weights"].items()):
        qvalues, bias = arrays[f"codes_{prefix}{number}"], arrays.get(f"bias_{prefix}{number}")
        numbers = {kind: arrays[f"{kind}_{prefix}{number}"] for kind in ("scale", "zero_point")}
        layers[name] = LayerWeights(QuantParams.from_json(weights | numbers), qvalues, bias)

    def qparams_in(part: dict[str, Any]) -> dict[str, QuantParams]:
        return {tensor: QuantParams.from_json(qparams) for tensor, qparams in part.items()}

    return Plan(
        target=str(entry["target"]),
        assignment={
            node: Decision(_one_of(decision["precision"], get_args(Precision)), decision["reason"])
            for node, decision in entry["nodes"].items()
        },
        tensor_qparams=qparams_in(entry["activations"]),
        layers=layers,
        format=_one_of(entry["model_format"], get_args(Format)),
        rescales=list(map(rescale_from_json, entry["rescales"])),
        unpacks_weights=bool(entry.get("unpacks_weights")),
        model=entry["model"],
        passes=passes,
        tensor_qparams16=qparams_in(entry.get("wide_activations", {})),
        ties={str(name): str(layer) for name, layer in entry.get("ties", {}).items()},
        block_kernels=bool(entry.get("block_kernels")),
        half_layers=tuple(map(str, entry.get("half_layers", ()))),
        token_ranges=bool(entry.get("token_ranges")),
        rewrites=tuple(_one_of(name, get_args(Rewrite)) for name in entry.get("rewrites", ())),
        merges_gate_factors=bool(entry.get("merges_gate_factors")),
        subgraphs=subgraphs,
        feeding=dict(entry.get("feeding", {})),
    )


def rescale_from_json(entry: dict[str, Any]) -> dict[str, Any]:
    """Validate the fields that applying a rescale reads. The other fields only describe it."""
    factors = [float(factor) for factor in entry["factors"]]
    if not factors or not all(0 < factor < np.inf for factor in factors):
        raise ValueError("a rescale needs positive factors")
    layers = [str(name) for name in entry["layers"]]
    return entry | {"technique": str(entry["technique"]), "layers": layers, "factors": factors}


def _one_of(value: Any, known: Collection[str]) -> Any:
    if value not in known:
        raise ValueError(f"{value!r} is none of {', '.join(known)}")
    return value
