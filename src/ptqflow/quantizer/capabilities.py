"""What a target can do, and what it would do with one model."""

from typing import Any

import onnx_ir as ir

from ptqflow.backends.target import Target
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.ranges import METHODS
from ptqflow.graph import edit
from ptqflow.graph.constants import RECURRENT
from ptqflow.graph.layer import WEIGHTED
from ptqflow.quantizer.assignment.assign import assign
from ptqflow.runtime.session import GRAPH_OPTIMIZATION, runtime_version


def describe_target(target: Target) -> dict[str, Any]:
    operators = {"integer": sorted(target.integer_operators())}
    if target.wide_dtype:
        operators["integer16"] = operators["integer"]
    if "dynamic" in target.modes:
        operators["dynamic"] = ["Conv", "Gemm", "LSTM", "MatMul"]
    operators["weights"] = sorted(WEIGHTED)
    if target.stores_constants:
        operators["weights"] = sorted([*WEIGHTED, *RECURRENT, "Gather"])
    operators |= {dtype: ["*"] for dtype in (*target.float_dtypes[1:], "float")}
    symmetric = [True] if target.always_symmetric else [True, False]
    return {
        "target": target.name,
        "runtime_version": runtime_version(),
        "graph_optimization": GRAPH_OPTIMIZATION,
        "precisions": list(operators),
        "operators": operators,
        "modes": list(target.modes),
        "formats": list(target.formats),
        "activations": {
            "dtype": list(target.activation_dtypes),
            "symmetric": symmetric,
            "per_channel": [False],
            "method": list(METHODS),
        },
        "weights": {
            "dtype": list(target.weight_dtypes),
            "symmetric": list(target.weight_symmetries),
            "per_channel": [True, False] if target.per_channel else [False],
            "largest_code": target.weight_scheme(QuantizeOptions(), can_saturate=True).reach,
        },
    }


def describe_nodes(model: ir.Model, target: Target) -> dict[str, Any]:
    """Each node's precision by default, and all that some setting would give it."""
    variants = [QuantizeOptions(mode=mode) for mode in target.modes if mode != "float"]
    variants += [QuantizeOptions(mode="float", float_dtype=d) for d in target.float_dtypes[1:]]
    if "qoperator" in target.formats:
        variants.append(QuantizeOptions(mode="dynamic", format="qoperator"))
    assignments = [assign(model, target, options) for options in variants]
    return {
        name: {
            "operator": edit.kind(node),
            **assignments[0][name]._asdict(),
            "precisions": list(dict.fromkeys([*(p[name].precision for p in assignments), "float"])),
        }
        for node in model.graph
        for name in [edit.name(node)]
    }
