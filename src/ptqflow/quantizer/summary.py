"""Build a plan's summary, which users read in summary.json or `ONNXModule.summary`."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from ptqflow.core.plan import HALF, Precision
from ptqflow.graph import edit
from ptqflow.graph.constants import READING_WEIGHTS, RECURRENT, constants_of
from ptqflow.graph.layer import WEIGHTED, Layer
from ptqflow.graph.metadata import module_paths
from ptqflow.graph.uncalibrated import why_uncalibrated
from ptqflow.quantizer.coverage import Coverage, count_quantized_already, coverage_of
from ptqflow.quantizer.graphs import Planned
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

WORDING: dict[Precision, str] = {
    "integer": "static integer",
    "integer16": "static integer on 16 bits",
    "dynamic": "dynamic integer",
    "weights": "integer weights only",
    "weights16": "16-bit weights only",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float": "float",
}


def summarize(planned: Planned, variant: str) -> dict[str, Any]:
    """List each layer's precision and the reason for it, and how the plan was chosen."""
    parts = list(_with_subgraphs(planned))
    layers, stored = dict[str, Any](), dict[str, Any]()
    for _, part in parts:
        plan, constants = part.plan, constants_of(part.model.graph)
        for node in part.model.graph:
            name, multiplies = edit.name(node), node.op_type in READING_WEIGHTS
            if Layer.of(node) or node in constants or edit.kind(node) in RECURRENT:
                entry: dict[str, Any] = plan.assignment[name]._asdict()
                weights = plan.layers.get(plan.ties.get(name, name)) or plan.layers.get(f"{name}/0")
                entry |= {"bits": 4} if weights and weights.qparams.scheme.bits == 4 else {}
                entry |= {"module": paths[-1]} if (paths := module_paths(node)) else {}
                (layers if multiplies else stored)[name] = entry
    counts = Counter(entry["precision"] for entry in layers.values())
    if counted := listing(f"{counts[key]} {text}" for key, text in WORDING.items() if counts[key]):
        log.info("Layers: %s.", counted)
    rescales = (entry for _, part in parts for entry in part.plan.rescales)
    summary: dict[str, Any] = {
        "target": planned.plan.target,
        "variant": variant,
        "layers": layers,
        "constants": stored,
        "coverage": _coverage(planned).to_json(),
        "rescales": [{k: v for k, v in entry.items() if k != "factors"} for entry in rescales],
    }
    if subgraphs := {name: _of_subgraph(part) for name, part in parts[1:]}:
        summary["bodies"] = subgraphs
    if count := count_quantized_already(planned.model.graph):
        summary["layers_quantized_before"] = count
    return summary | planned.findings


def _with_subgraphs(planned: Planned, name: str = "") -> Iterator[tuple[str, Planned]]:
    yield name, planned
    for inner, subgraph in planned.subgraphs.items():
        yield from _with_subgraphs(subgraph, inner)


def _of_subgraph(subgraph: Planned) -> dict[str, Any]:
    return (
        {"runs": round(subgraph.calls, 3)}
        | ({"note": subgraph.note} if subgraph.note else {})
        | subgraph.findings
    )


def _coverage(planned: Planned) -> Coverage:
    coverage = coverage_of(planned.model, planned.plan, planned.statistics, planned.subgraphs)
    for subgraph in planned.subgraphs.values():
        coverage.add(_coverage(subgraph), subgraph.calls)
    return coverage


def check_quantized(results: Iterable[tuple[Planned, str]]) -> None:
    """Refuse a model whose graphs, each given with its variant, all stay as they were."""
    parts = []
    for planned, variant in results:
        parts += [part for _, part in _with_subgraphs(planned)]
        if variant in HALF or any(part.plan.layers for part in parts):
            return
    reasons = Counter(
        part.plan.assignment[edit.name(node)].reason
        for part in parts
        for node in part.model.graph
        if edit.kind(node) in (*WEIGHTED, *RECURRENT)
    )
    causes = listing(f"{count} x {reason}" for reason, count in reasons.items())
    causes = causes or "there is no Conv, Gemm or MatMul, nor a table or a recurrent layer"
    cure = "`ptqflow inspect MODEL` gives each node's reason. Check quantize.include and exclude."
    inputs = parts[0].model.graph.inputs
    if any(part.note for part in parts) or why_uncalibrated(*inputs):
        cure = "Give more samples that take each branch and give each input, or set model.pin."
    raise InputError(f"No layer can be quantized: {causes}.\n{cure}")
