"""A fusion barrier is a Sum of one input. Unlike an Identity, no optimizer pass removes it."""

from collections.abc import Collection

import onnx_ir as ir

from ptqflow.graph import edit


def add_barrier(editor: edit.Editor, value: ir.Value, consumers: Collection[ir.Node]) -> None:
    """Make `consumers` read `value` through a barrier."""
    barrier = editor.append_to(value, "Sum", [], f"{value.name}_apart")
    for node, index in list(value.uses()):
        if node in consumers:
            node.replace_input_with(index, barrier)
