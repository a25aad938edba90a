"""The order of the rewrites."""

import onnx_ir as ir

from ptqflow.graph.v5 import optional_inputs, rename_repeated_tensors
from ptqflow.normalize.v4 import passes as v4
from ptqflow.normalize.v5.names import note_repeated_node_names
from ptqflow.normalize.v5.optional import attach_defaults, detach_defaults, read_through_identities


def normalize(original: ir.Model) -> ir.Model:
    model = original.clone()
    rename_repeated_tensors(model)
    note_repeated_node_names(model)
    defaults = detach_defaults(model, optional_inputs(model))
    model = v4.normalize(model)
    attach_defaults(model, defaults)
    read_through_identities(model)
    return model
