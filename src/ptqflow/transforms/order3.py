"""The order of the rewrites."""

import onnx_ir as ir

from ptqflow.transforms import order2 as v2
from ptqflow.transforms.order1 import infer_types
from ptqflow.transforms.pools import expose_global_pools


def normalize(original: ir.Model) -> ir.Model:
    model = v2.normalize(original)
    if expose_global_pools(model):
        infer_types(model)
    return model
