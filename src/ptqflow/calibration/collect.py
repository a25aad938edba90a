"""Calibrate: make the rescales that cost nothing, then measure every activation and sensitivity."""

import dataclasses
from collections.abc import Callable, Container, Sequence

import onnx_ir as ir

from ptqflow.calibration.derived import Summarizer
from ptqflow.calibration.options import CalibrateOptions, RescaleOptions
from ptqflow.calibration.rescaling.choose import (
    changed_tensors,
    groups_to_rescale,
    is_proposed,
    replay,
    rescale,
)
from ptqflow.calibration.rescaling.survey import Survey
from ptqflow.calibration.result import Calibration, Statistics
from ptqflow.calibration.sensitivity.measure import measure_sensitivities
from ptqflow.data.samples import Arrays, Samples
from ptqflow.graph import edit
from ptqflow.runtime.observe import Observer, accumulate, observe
from ptqflow.runtime.session import CPU, choose_providers
from ptqflow.transforms.rescale import Entry
from ptqflow.utils.errors import InputError
from ptqflow.utils.parallel import single_threaded_blas

# Of so many, one is nearly always taken. That changes the model, whose next pass has the guest.
MANY_PROPOSALS = 16


def calibrate(
    model: ir.Model,
    samples: Samples,
    options: CalibrateOptions,
    make_observer: Callable[[ir.Model], Observer] | None = None,
) -> Calibration:
    """`invite` makes a guest for the rescaled model's pass. A GPU's last bits would differ."""
    providers = choose_providers(options.providers)
    model = model.clone()
    groups = groups_to_rescale(model.graph, options)
    survey, statistics = Survey(groups, samples), None
    if len(groups) >= MANY_PROPOSALS and all(is_proposed(group, options) for group in groups):
        # No weight will change, so one pass serves both.
        statistics = measure(model, samples, providers, observer=survey)
    else:
        survey.read(model, providers)
    with single_threaded_blas():
        rescales, proposals = rescale(model, survey, options)
    del survey
    if statistics is None:
        is_final = len(proposals) < MANY_PROPOSALS
        observer = (
            make_observer(model) if make_observer and is_final and providers == [CPU] else None
        )
        statistics = measure(model, samples, providers, observer=observer)
    rescaling = RescaleOptions(options.equalize, options.smooth, options.smooth_alpha)
    measured = Calibration(model, statistics, rescales, None, proposals, rescaling)
    return with_sensitivities(measured, samples, providers)


def with_sensitivities(
    calibration: Calibration, samples: Samples, providers: Sequence[str] = (CPU,)
) -> Calibration:
    """Measured only if they are missing."""
    if calibration.sensitivities:
        return calibration
    found = measure_sensitivities(calibration.model, samples, calibration.sizes, providers)
    return dataclasses.replace(calibration, sensitivities=found)


def with_rescales(calibration: Calibration, entries: list[Entry], samples: Samples) -> Calibration:
    return (
        complete_statistics(apply_rescales(calibration, entries), samples)
        if entries
        else calibration
    )


def apply_rescales(calibration: Calibration, entries: list[Entry]) -> Calibration:
    """After further rescales, without the statistics of the tensors that they change or add."""
    model = calibration.model.clone()
    changed = changed_tensors(model.graph, entries)
    replay(model, entries)
    kept = {name: seen for name, seen in calibration.statistics.items() if name not in changed}
    return Calibration(model, kept, calibration.rescales + entries)


def complete_statistics(
    partial: Calibration, samples: Samples, observer: Observer | None = None
) -> Calibration:
    known = partial.statistics
    found = measure(partial.model, samples, (CPU,), known, observer)
    return dataclasses.replace(partial, statistics=known | found)


def measure(
    model: ir.Model,
    samples: Samples,
    providers: Sequence[str],
    known: Container[str] = (),
    observer: Observer | None = None,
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

    shared = samples.indices_of(observer.samples) if observer else []
    summarizer = Summarizer(model.graph, tensors)

    def summarize(index: int, arrays: Arrays) -> Statistics:
        if observer and index in shared:
            observer.keep(shared.index(index), arrays)
        return summarizer(arrays)

    read = [*summarizer.read, *(observer.tensors if observer else [])]
    return accumulate(observe(model, read, samples, summarize, "Calibrating", providers))
