"""Today's normalizer, which is the newest version.

A stored plan fits the graph that one version gave. So a new or changed pass goes into a new
version, which is called here and listed in `recovery.VERSIONS`.
"""

import onnx_ir as ir

from ptqflow.graph.constants import has_float_weights
from ptqflow.graph.roles import is_quantized
from ptqflow.graph.subgraphs import refuse_hidden_weights
from ptqflow.transforms import order5 as v5
from ptqflow.utils.errors import InputError


def normalize(original: ir.Model) -> ir.Model:
    """A copy that computes the same outputs from the same inputs."""
    refuse_if_quantized(original)
    model = v5.normalize(original)
    refuse_hidden_weights(model.graph)
    return model


def refuse_if_quantized(model: ir.Model) -> None:
    """A model that is quantized only in part is taken."""
    if is_quantized(model) and not has_float_weights(model):
        raise InputError(
            "The model is already quantized.\nStart from the float model that it was made from."
        )
