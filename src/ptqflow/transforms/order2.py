"""The order of the rewrites."""

import onnx_ir as ir

from ptqflow.transforms import opset
from ptqflow.transforms import order1 as v1
from ptqflow.transforms.axes import spell_out_axes
from ptqflow.transforms.opset import MIN_OPSET


def normalize(original: ir.Model) -> ir.Model:
    model = original.clone()
    if model.opset_imports.get("", MIN_OPSET) < MIN_OPSET:
        opset.hide_unofficial(model)
    model = opset.reveal_unofficial(v1.normalize(model))
    if model.opset_imports.get("", 0) > opset.MAX_OPSET:
        model = v1.normalize(opset.change_opset(model, opset.MAX_OPSET))
    return v1.normalize(model) if spell_out_axes(model) else model
