"""The order of the rewrites."""

import onnx_ir as ir

from ptqflow.graph.edit import rename_repeated_tensors
from ptqflow.graph.optional_inputs import optional_inputs
from ptqflow.transforms import order4 as v4
from ptqflow.transforms.names import note_repeated_node_names
from ptqflow.transforms.optional_inputs import (
    attach_defaults,
    detach_defaults,
    read_through_identities,
)


def normalize(original: ir.Model) -> ir.Model:
    model = original.clone()
    rename_repeated_tensors(model)
    note_repeated_node_names(model)
    defaults = detach_defaults(model, optional_inputs(model))
    model = v4.normalize(model)
    attach_defaults(model, defaults)
    read_through_identities(model)
    return model
