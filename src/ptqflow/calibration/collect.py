"""Calibrate: make the rescales that cost nothing, then measure every activation and sensitivity."""

import dataclasses
from collections.abc import Container, Sequence

import numpy as np
import onnx_ir as ir

from ptqflow.base.errors import InputError
from ptqflow.base.parallel import single_threaded_blas
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.result import Calibration, Statistics
from ptqflow.data.samples import Arrays, Samples
from ptqflow.graph import edit
from ptqflow.numerics.statistics import TensorStatistics
from ptqflow.rescaling.choose import changed_tensors, replay, rescale
from ptqflow.rescaling.v1.rewrite import Entry
from ptqflow.runtime.observe import accumulate, observe
from ptqflow.runtime.session import CPU, choose_providers
from ptqflow.sensitivity.measure import measure_sensitivities


def calibrate(model: ir.Model, samples: Samples, options: CalibrateOptions) -> Calibration:
    providers = choose_providers(options.providers)
    model = model.clone()
    with single_threaded_blas():
        rescales, proposals = rescale(model, samples, options, providers)
    measured = Calibration(model, measure(model, samples, providers), rescales, None, proposals)
    return with_sensitivities(measured, samples, providers)


def with_sensitivities(
    calibration: Calibration, samples: Samples, providers: Sequence[str] = (CPU,)
) -> Calibration:
    """Measured only if they are missing."""
    if calibration.sensitivities:
        return calibration
    elements = sum(seen.size for seen in calibration.statistics.values())
    found = measure_sensitivities(calibration.model, samples, elements, providers)
    return dataclasses.replace(calibration, sensitivities=found)


def with_rescales(calibration: Calibration, entries: list[Entry], samples: Samples) -> Calibration:
    """After further rescales. Only the tensors that they change are measured again."""
    if not entries:
        return calibration
    model = calibration.model.clone()
    changed = changed_tensors(model.graph, entries)
    replay(model, entries)
    kept = {name: seen for name, seen in calibration.statistics.items() if name not in changed}
    statistics = kept | measure(model, samples, (CPU,), kept.keys())
    return Calibration(model, statistics, calibration.rescales + entries)


def measure(
    model: ir.Model, samples: Samples, providers: Sequence[str], known: Container[str] = ()
) -> Statistics:
    # A tensor whose type could not be inferred shows it when it arrives.
    tensors = [
        name
        for name, value in edit.values_of(model.graph).items()
        if value.type in (None, ir.TensorType(ir.DataType.FLOAT)) and name not in known
    ]
    if not tensors:
        raise InputError(
            "The model computes nothing in float32.\nExport it with float32 or float16 weights."
        )

    def summarize(_: int, arrays: Arrays) -> Statistics:
        return {name: TensorStatistics.of(a) for name, a in arrays.items() if a.dtype == np.float32}

    return accumulate(observe(model, tensors, samples, summarize, "Calibrating", providers))
