"""Give a Gather a separate copy of an embedding table that is also a layer's weight.

The layer can then be rescaled and refined like any other. The plan ties the two together again, so
the quantized model stores the table once.
"""

import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.graph.layer import layers_of


def untie_tables(model: ir.Model) -> int:
    """Return the number of tables that were copied."""
    editor, count = edit.Editor(model), 0
    for layer in layers_of(model.graph):
        weight = layer.weight
        lookups = [n for n, index in weight.uses() if edit.kind(n) == "Gather" and index == 0]
        if lookups and (table := edit.constant(weight)) is not None:
            copy = editor.constant(f"{weight.name}_table", table)
            for node in lookups:
                node.replace_input_with(0, copy)
            count += 1
    return count
