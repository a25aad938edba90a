"""Describe a model, and what quantizing it would do."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from ptqflow.backends.operators import fused_patterns
from ptqflow.backends.target import Target
from ptqflow.backends.targets import TARGETS
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Decision
from ptqflow.graph import edit
from ptqflow.graph.constants import has_float_weights
from ptqflow.graph.feeding import optional_ports
from ptqflow.graph.files import load_model, model_files
from ptqflow.graph.patterns import find_patterns
from ptqflow.graph.roles import is_quantized
from ptqflow.graph.signature import inputs_of, outputs_of
from ptqflow.graph.subgraphs import subgraphs_of
from ptqflow.quantizer.assignment.assign import assign
from ptqflow.quantizer.summary import WORDING
from ptqflow.transforms.normalize import normalize
from ptqflow.utils.errors import listing


def describe_model(path: Path, target: str, every_node: bool) -> str:
    model = load_model(path)
    size = sum(file.stat().st_size for file in model_files(path))
    opsets = ", ".join(
        f"{domain} {version}".strip() for domain, version in model.opset_imports.items()
    )
    lines = [f"{path.name}: {size / 1e6:.2f} MB, opset {opsets}, IR version {model.ir_version}"]
    lines += [f"Input     {port}" for port in inputs_of(model)]
    lines += [f"Optional  {port}" for port in optional_ports(model)]
    lines += [f"Output    {port}" for port in outputs_of(model)]
    lines.append(f"Operators {_tally([edit.kind(node) for node in model.graph.all_nodes()])}")
    if is_quantized(model) and not has_float_weights(model):
        return "\n".join([*lines, "", "The model is already quantized."])

    normalized = normalize(model)
    groups = defaultdict(list)
    for node, (precision, reason) in _decisions(normalized, TARGETS[target]):
        groups[
            precision, "the bias of a MatMul" if reason.startswith("the bias of") else reason
        ].append(node)
    lines += ["", f"For {target}, once constants and BatchNorm are folded:"]
    if patterns := [match.name for match in find_patterns(normalized.graph)]:
        lines.append(f"  patterns: {_tally(patterns)}")
    for (precision, reason), nodes in sorted(
        groups.items(), key=lambda g: list(WORDING).index(g[0][0])
    ):
        lines.append(f"  {WORDING[precision]}: {_tally(list(map(edit.kind, nodes)))} ({reason})")
        lines += [f"      {node.name}" for node in nodes if every_node]
    lines.append("Calibration data can still give a fragile or slow layer another precision.")
    return "\n".join([*lines, *_lacking(normalized, TARGETS[target], every_node)])


def _decisions(model: ir.Model, target: Target) -> Iterator[tuple[ir.Node, Decision]]:
    assignment = assign(model, target, QuantizeOptions())
    yield from ((node, assignment[edit.name(node)]) for node in model.graph)
    for subgraph in subgraphs_of(model.graph):
        yield from _decisions(normalize(subgraph.lifted(model)), target)


def _lacking(model: ir.Model, target: Target, every_node: bool) -> list[str]:
    if target.backend.toolchain is None:
        return []
    respelled = {
        node for match in fused_patterns(model.graph, target.operators) for node in match.nodes
    }
    nodes = [
        n
        for n in model.graph.all_nodes()
        if n not in respelled and n.op_type in target.operators.unsupported
    ]
    lines = [
        "",
        f"Operators that {target.name} lacks: {_tally(list(map(edit.kind, nodes))) or 'none'}.",
    ]
    lines += [f"      {node.name}" for node in nodes if every_node]
    if foreign := [
        edit.kind(n) for n in model.graph.all_nodes() if n.domain and n not in respelled
    ]:
        lines.append(f"Not standard ONNX, so only the runtime can tell: {_tally(foreign)}.")
    if any(not isinstance(n, int) for port in inputs_of(model) for n in port.shape or ["?"]):
        lines.append("An input has a free size. For a chip, fix it with export.input_shapes.")
    return lines


def _tally(kinds: list[str]) -> str:
    return listing((f"{count} {kind}" for kind, count in Counter(kinds).most_common()), 100)
