"""The text of `ptqflow inspect`: a model's signature, and what a target would do with it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx_ir as ir

from ptqflow.backends.operators import fused_patterns
from ptqflow.backends.target import Target
from ptqflow.backends.targets import TARGETS
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Decision
from ptqflow.export.package import has_free_sizes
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
from ptqflow.utils.errors import InputError, listing


def describe_model(path: Path, target: str, every_node: bool) -> str:
    model = load_model(path)
    size = sum(file.stat().st_size for file in model_files(path))
    opsets = ", ".join(f"{domain} {n}".strip() for domain, n in model.opset_imports.items())
    lines = [f"{path.name}: {size / 1e6:.2f} MB, opset {opsets}, IR version {model.ir_version}"]
    lines += [f"Input     {port}" for port in inputs_of(model)]
    lines += [f"Optional  {port}" for port in optional_ports(model)]
    lines += [f"Output    {port}" for port in outputs_of(model)]
    lines.append(f"Operators {_tally(map(edit.kind, model.graph.all_nodes()))}")
    if is_quantized(model) and not has_float_weights(model):
        return "\n".join([*lines, "", "The model is already quantized."])
    normalized = normalize(model)
    lines += ["", *_describe_precisions(normalized, TARGETS[target], every_node)]
    if TARGETS[target].backend.ships_package:
        lines += ["", _describe_writable(normalized, TARGETS[target])]
    elif TARGETS[target].backend.toolchain:
        lines += ["", *_describe_unsupported(normalized, TARGETS[target], every_node)]
    return "\n".join(lines)


def _describe_precisions(model: ir.Model, target: Target, every_node: bool) -> Iterator[str]:
    yield f"For {target.name}, once constants and BatchNorm are folded:"
    if patterns := [match.name for match in find_patterns(model.graph)]:
        yield f"  patterns: {_tally(patterns)}"
    groups = {precision: defaultdict[str, list[ir.Node]](list) for precision in WORDING}
    for node, (precision, reason) in _decisions(model, target):
        # Nodes are listed by reason. Drop the name from "the bias of NAME" to get a single line.
        reason = "the bias of a MatMul" if reason.startswith("the bias of") else reason
        groups[precision][reason].append(node)
    for name, by_reason in groups.items():
        for reason, nodes in by_reason.items():
            yield f"  {WORDING[name]}: {_tally(map(edit.kind, nodes))} ({reason})"
            yield from (f"      {node.name}" for node in nodes if every_node)
    if target.capabilities.integers_only:
        yield "Calibration data can still leave a last Concat or a box decoding to the application."
    else:
        yield "Calibration data can still give a sensitive or slow layer another precision."


def _decisions(model: ir.Model, target: Target) -> Iterator[tuple[ir.Node, Decision]]:
    assignment = assign(model, target, QuantizeOptions())
    yield from ((node, assignment[edit.name(node)]) for node in model.graph)
    for subgraph in subgraphs_of(model.graph):
        yield from _decisions(normalize(subgraph.lifted(model)), target)


def _describe_writable(model: ir.Model, target: Target) -> str:
    if has_free_sizes(model):
        return "An input has free sizes. The samples will fix them, before the nodes are checked."
    try:
        target.backend.check_model(model, None)
    except InputError as error:
        return str(error)
    return f"Every node can be written to a {target.backend.suffix} file, or left out as listed."


def _describe_unsupported(model: ir.Model, target: Target, every_node: bool) -> Iterator[str]:
    # Skip the nodes of fused patterns. For example, qnn lacks Erf but runs a whole GELU.
    fused = {n for match in fused_patterns(model.graph, target.operators) for n in match.nodes}
    nodes = [node for node in model.graph.all_nodes() if node not in fused]
    unsupported = [node for node in nodes if node.op_type in target.operators.unsupported]
    yield f"Operators that {target.name} lacks: {_tally(map(edit.kind, unsupported)) or 'none'}."
    yield from (f"      {node.name}" for node in unsupported if every_node)
    if custom := [edit.kind(node) for node in nodes if node.domain]:
        yield f"Not standard ONNX, so the runtime may or may not support them: {_tally(custom)}."
    if any(not isinstance(n, int) for port in inputs_of(model) for n in port.shape or ["?"]):
        yield "An input has a dynamic dimension. For a chip, fix it with export.input_shapes."


def _tally(kinds: Iterable[str]) -> str:
    """Count each kind, and return a text such as "12 Conv, 3 Add"."""
    return listing((f"{count} {kind}" for kind, count in Counter(kinds).most_common()), 100)
