"""Calibrate: rescale the float model's channels, then measure every activation."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ptqflow.base.errors import InputError
from ptqflow.base.parallel import single_threaded_blas
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.rescale import rescale
from ptqflow.calibration.result import Calibration, Statistics
from ptqflow.data.samples import Arrays, Samples
from ptqflow.graph import edit
from ptqflow.numerics.statistics import TensorStatistics
from ptqflow.runtime.observe import accumulate, observe
from ptqflow.runtime.session import choose_providers


def calibrate(model: ir.Model, samples: Samples, options: CalibrateOptions) -> Calibration:
    providers = choose_providers(options.providers)
    model = model.clone()
    with single_threaded_blas():
        rescales = rescale(model, samples, options, providers)
    return Calibration(model, measure(model, samples, providers), rescales)


def measure(model: ir.Model, samples: Samples, providers: Sequence[str]) -> Statistics:
    # A tensor whose type could not be inferred shows it when it arrives.
    tensors = [
        name
        for name, value in edit.values_of(model.graph).items()
        if value.type is None or value.type == ir.TensorType(ir.DataType.FLOAT)
    ]
    if not tensors:
        raise InputError(
            "The model computes nothing in float32.\nExport it with float32 or float16 weights."
        )

    def summarize(_: int, arrays: Arrays) -> Statistics:
        return {name: TensorStatistics.of(a) for name, a in arrays.items() if a.dtype == np.float32}

    return accumulate(observe(model, tensors, samples, summarize, "Calibrating", providers))
