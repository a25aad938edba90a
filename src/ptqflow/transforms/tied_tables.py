"""Give a Gather its own name for a table that is also a layer's weight.

The layer can then be rescaled and refined like any other. The plan ties the two again.
"""

import onnx_ir as ir

from ptqflow.graph import edit
from ptqflow.transforms.layers_v1 import layer_of


def untie_tables(model: ir.Model) -> int:
    editor, count = edit.Editor(model), 0
    for layer in filter(None, map(layer_of, model.graph)):
        weight = layer.weight
        lookups = [n for n, index in weight.uses() if edit.kind(n) == "Gather" and index == 0]
        if lookups and (table := edit.constant(weight)) is not None:
            own = editor.constant(f"{weight.name}_table", table)
            for node in lookups:
                node.replace_input_with(0, own)
            count += 1
    return count
