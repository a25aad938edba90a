"""Collect what the report shows besides the figures and the timings."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ptqflow.calibration.collect import with_rescales
from ptqflow.calibration.result import Calibration
from ptqflow.core.plan import STATIC, Plan
from ptqflow.data.facts import DataFacts
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Comparison
from ptqflow.evaluation.ranges import Overshoot, measure_overshoot
from ptqflow.evaluation.report.layers import (
    MAX_SAMPLES,
    Distribution,
    LayerRow,
    measure_layers,
    worst_distributions,
)
from ptqflow.evaluation.report.samples import (
    ChangedSample,
    WorstSample,
    changed_samples,
    worst_samples,
)
from ptqflow.graph import edit
from ptqflow.graph.layer import WEIGHTED
from ptqflow.graph.metadata import titles
from ptqflow.utils.files import read_json


@dataclass(frozen=True)
class Findings:
    summary: dict[str, Any]
    overshoot: Overshoot
    layers: list[LayerRow]
    distributions: list[Distribution]
    # The nodes that compute in float, grouped by their precision and the reason for it.
    float_nodes: list[tuple[str, str, list[ir.Node]]]
    worst_samples: list[WorstSample]
    changed_samples: tuple[int, list[ChangedSample]] | None
    # The name to show for a node, such as its PyTorch module path.
    titles: dict[str, str]


def examine(
    comparison: Comparison,
    samples: Samples,
    facts: DataFacts,
    rescaled: Calibration,
    plan: Plan,
    summary: dict[str, Any],
    overshoot: Overshoot,
) -> Findings:
    """Look inside a quantized model. `rescaled` has its float model, with all rescales applied."""
    layers = measure_layers(rescaled, plan, samples)
    return Findings(
        summary,
        overshoot,
        layers,
        worst_distributions(rescaled, plan, layers),
        _float_nodes(rescaled.model.graph, plan),
        worst_samples(comparison, samples, facts, overshoot.shares),
        changed_samples(comparison, samples, facts),
        titles(rescaled.model.graph),
    )


def examine_stored(
    comparison: Comparison, samples: Samples, facts: DataFacts, calibrated: Path, quantized: Path
) -> Findings:
    """`examine` the model in the output folders of the calibrate and quantize stages."""
    calibration, plan = Calibration.load(calibrated), Plan.load(quantized)
    later_rescales = plan.rescales[len(calibration.rescales) :]
    rescaled = with_rescales(calibration, later_rescales, samples.at_most(MAX_SAMPLES))
    summary = read_json(quantized / "summary.json")
    overshoot = measure_overshoot(calibration, plan, samples, comparison)
    return examine(comparison, samples, facts, rescaled, plan, summary, overshoot)


def _float_nodes(graph: ir.Graph, plan: Plan) -> list[tuple[str, str, list[ir.Node]]]:
    decisions = {
        name: decision
        for graph_plan in plan.with_subgraphs()
        for name, decision in graph_plan.assignment.items()
    }
    groups = defaultdict(list)
    for node in graph.all_nodes():
        if node.name in decisions:
            precision, reason = decisions[edit.name(node)]
            if precision not in (*STATIC, "dynamic") and not reason.startswith("the bias of"):
                has_no_weights = edit.kind(node) not in WEIGHTED
                groups[has_no_weights, precision, reason].append(node)
    # The weighted layers sort first.
    return [(precision, reason, nodes) for (_, precision, reason), nodes in sorted(groups.items())]
