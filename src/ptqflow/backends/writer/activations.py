"""Put each planned tensor on its grid.

An integer node's result is read through its grid by everyone. A float node's result is read
through it by integer nodes only. Nodes of another width read it through a second grid.
"""

import onnx_ir as ir

from ptqflow.backends.target import Target
from ptqflow.backends.targets import TARGETS
from ptqflow.core.plan import STATIC, Plan, Precision
from ptqflow.core.quant_params import QuantParams
from ptqflow.graph import edit, roles
from ptqflow.graph.qdq import qparams_constants
from ptqflow.runtime.emulation import SKIPPED


def quantize_activations(model: ir.Model, plan: Plan) -> None:
    graph, editor, target = model.graph, edit.Editor(model), TARGETS[plan.target]
    target.adapt_patterns(editor, plan)
    static = {node: plan.precision(node) for node in graph if plan.precision(node) in STATIC}
    values = edit.values_of(graph)
    tensor_qparams = {
        width: {v: own[name] for name, v in values.items() if name in own}
        for width in STATIC
        for own in [plan.tensor_qparams_of(width)]
    }
    for node, width in static.items():
        target.adapt_node(editor, node, tensor_qparams[width], plan)
    for value in skipped_in(graph, plan):
        del tensor_qparams["integer"][value]
    for value in values.values():
        if own := {
            width: tensor_qparams[width][value]
            for width in STATIC
            if value in tensor_qparams[width]
        }:
            _round(editor, value, own, static, target)
    target.finish_activations(editor, plan)


def skipped_in(graph: ir.Graph, plan: Plan) -> list[ir.Value]:
    """The tensors that have a grid, and that the target's compiler will not round on it."""
    skipped = TARGETS[plan.target].skipped_values(graph)
    return [
        value
        for value in edit.values_of(graph).values()
        if value in skipped
        and all(plan.precision(n) == "integer" for n in (edit.producer(value), *value.consumers()))
    ]


def write_skipped(model: ir.Model, values: list[ir.Value], plan: Plan) -> None:
    """Last, and under names by which a simulation leaves them out again."""
    editor = edit.Editor(model)
    for value in values:
        name = edit.name(value)
        qparams = qparams_constants(editor, name, plan.tensor_qparams[name])
        qvalues = editor.append_to(value, "QuantizeLinear", qparams, f"{name}_quantized")
        rounded = editor.append_to(qvalues, "DequantizeLinear", qparams, f"{name}{SKIPPED}")
        editor.substitute(value, rounded, except_in=[edit.producer(qvalues)])


def _round(
    editor: edit.Editor,
    value: ir.Value,
    tensor_qparams: dict[Precision, QuantParams],
    static: dict[ir.Node, Precision],
    target: Target,
) -> None:
    name, producer, uses = edit.name(value), value.producer(), list(value.uses())
    written = static[producer] if producer in static and target.gives_codes(producer) else None

    def width_of(node: ir.Node, index: int) -> Precision | None:
        return (
            "integer"
            if node in static and index in target.narrow_inputs(node)
            else static.get(node)
        )

    for width in sorted(tensor_qparams, key=lambda width: width != written):
        readers = [use for use in uses if width_of(*use) == width]
        if width != written and not readers:
            continue
        reading = writing = qparams_constants(editor, name, tensor_qparams[width])
        if producer in static and static[producer] == width:
            own = target.adapt_result(editor, producer, tensor_qparams[width])
            if own is not tensor_qparams[width]:
                writing = qparams_constants(editor, edit.name(producer), own)
        qvalues = editor.append_to(value, "QuantizeLinear", writing, f"{name}_quantized")
        rounded = editor.append_to(qvalues, "DequantizeLinear", reading, f"{name}_dequantized")
        if width == written:
            editor.substitute(value, rounded, except_in=[edit.producer(qvalues)])
            value, readers = rounded, uses
        for node, index in readers:
            reads_shape = edit.kind(node) in roles.SHAPE_OPERATORS
            node.replace_input_with(index, qvalues if reads_shape else rounded)
