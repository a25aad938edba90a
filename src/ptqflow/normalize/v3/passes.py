"""The order of the rewrites."""

import onnx_ir as ir

from ptqflow.normalize.v1.passes import infer_types
from ptqflow.normalize.v2 import passes as v2
from ptqflow.normalize.v3.pools import expose_global_pools


def normalize(original: ir.Model) -> ir.Model:
    model = v2.normalize(original)
    if expose_global_pools(model):
        infer_types(model)
    return model
