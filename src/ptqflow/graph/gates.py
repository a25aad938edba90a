"""SiLU and hard-swish, which are x * gate(x) in a normalized graph."""

import onnx_ir as ir

from ptqflow.graph import edit, roles

GATES = ("Sigmoid", "HardSigmoid")


def gate_of(value: ir.Value) -> tuple[ir.Node | None, ir.Node | None]:
    """The gate through which alone a value is read, and the Mul that makes it x * gate(x)."""
    readers = [node for node in value.consumers() if edit.kind(node) not in roles.MEASURING]
    gate = next((node for node in readers if edit.kind(node) in GATES), None)
    if gate is None or value.is_graph_output():
        return None, None
    if readers == [gate]:
        return gate, None
    product = edit.only_reader(gate.outputs[0])
    is_gated = edit.kind(product) == "Mul" and set(readers) == {gate, product}
    return (gate, product) if is_gated else (None, None)


def is_under_silu(value: ir.Value) -> bool:
    """Also where equalization has put a Mul in front of the gate."""
    kinds = sorted(map(edit.kind, value.consumers()))
    ahead = (edit.kind(edit.only_reader(node.outputs[0])) for node in value.consumers())
    return kinds == ["Mul", "Sigmoid"] or (kinds == ["Mul", "Mul"] and "Sigmoid" in ahead)
