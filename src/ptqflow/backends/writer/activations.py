"""Write a Q/DQ pair after each quantized activation.

If an integer node writes the tensor, every consumer reads it through the pair. If a float node
writes it, only integer consumers do. Consumers of another bit width get a second pair.
"""

import onnx_ir as ir

from ptqflow.backends.backend import Quantizers
from ptqflow.backends.targets import TARGETS
from ptqflow.core.plan import STATIC, Plan, Precision
from ptqflow.core.quant_params import QuantParams
from ptqflow.graph import edit, roles
from ptqflow.graph.qdq import qparams_constants
from ptqflow.runtime.emulation import SKIPPED


def quantize_activations(model: ir.Model, plan: Plan) -> list[ir.Value]:
    """Write the Q/DQ pairs. Return the tensors whose pairs are left for `write_skipped`."""
    editor, backend = edit.Editor(model), TARGETS[plan.target].backend
    values = list(edit.values_of(model.graph).values())
    activations = {}
    for precision in STATIC:
        by_name = plan.tensor_qparams_of(precision)
        activations[precision] = {v: by_name[v.name] for v in values if v.name in by_name}
    backend.prepare(editor, plan, activations)
    quantizers = backend.quantizers(model.graph)
    skipped = [node.outputs[0] for node in model.graph if _is_skipped(node, quantizers[node], plan)]
    for value in skipped:
        del activations["integer"][value]
    for value in values:
        if widths := {p: activations[p][value] for p in STATIC if value in activations[p]}:
            _write_pairs(editor, value, widths, quantizers, plan)
    backend.legalize(editor, plan)
    return skipped


def write_skipped(model: ir.Model, values: list[ir.Value], plan: Plan) -> None:
    """Add the Q/DQ pairs that the target's compiler demands, but then removes.

    The suffix SKIPPED tells the simulation in ONNX Runtime not to round at these pairs.
    """
    editor = edit.Editor(model)
    for value in values:
        name = edit.name(value)
        qparams = qparams_constants(editor, name, plan.tensor_qparams[name])
        qvalues = editor.append_to(value, "QuantizeLinear", qparams, f"{name}_quantized")
        dequantized = editor.append_to(qvalues, "DequantizeLinear", qparams, f"{name}{SKIPPED}")
        editor.substitute(value, dequantized, except_in=[edit.producer(qvalues)])


def _is_skipped(node: ir.Node, quantizers: Quantizers, plan: Plan) -> bool:
    nodes = (node, *node.outputs[0].consumers())
    return quantizers.output_is_skipped and all(plan.precision(n) == "integer" for n in nodes)


def _write_pairs(
    editor: edit.Editor,
    value: ir.Value,
    widths: dict[Precision, QuantParams],
    quantizers: dict[ir.Node, Quantizers],
    plan: Plan,
) -> None:
    """Write one pair for each bit width in which `value` is written or read."""
    name, producer, uses = edit.name(value), value.producer(), list(value.uses())
    written = plan.precision(producer) if producer and quantizers[producer].outputs else None

    def width_read(node: ir.Node, index: int) -> Precision | None:
        if node not in quantizers or plan.precision(node) not in STATIC:
            return None
        return "integer" if index in quantizers[node].inputs_8bit else plan.precision(node)

    # Write the pair of the producer's bit width first, since it feeds the pair of the other width.
    for width in sorted(widths, key=lambda width: width != written):
        readers = [use for use in uses if width_read(*use) == width]
        if width != written and not readers:
            continue
        q_params = dq_params = qparams_constants(editor, name, widths[width])
        if width == written and producer and (rewrite := quantizers[producer].rewrite):
            rewritten = rewrite(editor, producer, widths[width])
            q_params = qparams_constants(editor, edit.name(producer), rewritten)
        qvalues = editor.append_to(value, "QuantizeLinear", q_params, f"{name}_quantized")
        result = editor.append_to(qvalues, "DequantizeLinear", dq_params, f"{name}_dequantized")
        if width == written:
            editor.substitute(value, result, except_in=[edit.producer(qvalues)])
            value, readers = result, uses
        for node, index in readers:
            reads_shape = edit.kind(node) in roles.SHAPE_OPERATORS
            node.replace_input_with(index, qvalues if reads_shape else result)
