"""The order of the rewrites."""

import onnx_ir as ir

from ptqflow.normalize.v1 import passes as v1
from ptqflow.normalize.v1.opset import LOWEST_OPSET
from ptqflow.normalize.v2 import opset
from ptqflow.normalize.v2.axes import spell_out_axes


def normalize(original: ir.Model) -> ir.Model:
    model = original.clone()
    if model.opset_imports.get("", LOWEST_OPSET) < LOWEST_OPSET:
        opset.hide_unofficial(model)
    model = opset.reveal_unofficial(v1.normalize(model))
    if model.opset_imports.get("", 0) > opset.HIGHEST_OPSET:
        model = v1.normalize(opset.change_opset(model, opset.HIGHEST_OPSET))
    return v1.normalize(model) if spell_out_axes(model) else model
