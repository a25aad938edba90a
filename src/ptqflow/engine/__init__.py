"""The one sequence of steps that the stages, the command line and ONNXModule all call."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ptqflow.base.errors import FaultyResultError, InputError
from ptqflow.base.files import write_json
from ptqflow.base.garbage import rare_collections
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.result import Calibration
from ptqflow.data.samples import Samples
from ptqflow.emit.write import emit
from ptqflow.engine.bodies import BodyPlanner, outside_bodies, within_share
from ptqflow.engine.evidence import mark_rare_branches, mark_unseen_inputs, min_samples, options_for
from ptqflow.engine.graphs import Planned, first_fitting, plan_measured, plan_without_data
from ptqflow.engine.summary import summarize
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.verify import check_loads, check_normalized, verify
from ptqflow.graph.feeding import feeding_of
from ptqflow.graph.files import fingerprint, save_model, stamp
from ptqflow.normalize.passes import normalize
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import Plan
from ptqflow.planning.size_budget import check_size
from ptqflow.search.goals import check_budget
from ptqflow.search.holdout import some_of, split
from ptqflow.search.runs import FloatRuns
from ptqflow.targets import TARGETS
from ptqflow.tasks.task import Task


@dataclass(frozen=True)
class Quantized:
    planned: Planned
    model: ir.Model
    plan: Plan
    summary: dict[str, Any]

    @property
    def float_model(self) -> ir.Model:
        return self.planned.model

    def save(self, folder: Path) -> None:
        save_model(self.model, folder / "model.onnx")
        self.plan.save(folder)
        write_json(folder / "summary.json", self.summary)


@rare_collections()
def prepare(original: ir.Model, samples: Samples) -> ir.Model:
    """Normalize a model, and check on a sample that it still computes the same."""
    model = normalize(original)
    check_normalized(original, model, samples)
    return model


@rare_collections()
def calibrate_for(
    options: QuantizeOptions,
    model: ir.Model,
    samples: Samples,
    tuning: Samples | None,
    calibrating: CalibrateOptions,
) -> FloatRuns:
    """For a caller who knows how it will quantize, which saves a pass over the float model."""
    mark_unseen_inputs(model, samples)
    first = first_fitting(split(samples, tuning, options), options)
    return FloatRuns.calibrating(model, samples, calibrating, first)


def quantize_calibrated(
    calibration: Calibration,
    samples: Samples,
    tuning: Samples | None,
    target: str,
    options: QuantizeOptions,
    task: Task[Any],
) -> Quantized:
    runs = FloatRuns(calibration, samples)
    return quantize_measured(runs, tuning, target, options, task)


@rare_collections()
def quantize_measured(
    runs: FloatRuns, tuning: Samples | None, target: str, options: QuantizeOptions, task: Task[Any]
) -> Quantized:
    """Plan the main graph and then its bodies, emit and verify."""
    (chip := TARGETS[target]).check(options)
    options = options_for(options, runs.samples, chip)
    start, splits = runs.calibration, split(runs.samples, tuning, options)
    mark_unseen_inputs(start.model, runs.samples)
    mark_rare_branches(start.model, runs.samples, min_samples(runs.samples))

    def plan(own: QuantizeOptions) -> Planned:
        return plan_measured(runs, splits, chip, own, task, {}, is_main=True)

    share = outside_bodies(start.model, options)
    main = plan(options) if share is options else within_share(plan, share)
    planned = BodyPlanner(chip, start.rescaling, task).complete(main, runs.samples, options)
    emitted = _emitted(dataclasses.replace(planned, judged=None), main.judged)
    result = _checked(emitted, runs.outputs(splits.held_out), runs.samples)
    check_size(result.model, options.budget_mb)
    if planned.bodies and options.has_budget:
        check_budget(result.model, start.model, splits.tuning, chip, options, task)
    return result


def checked_on(result: Quantized, samples: Samples) -> Quantized:
    """For a result whose weights were not fitted to these samples."""
    return _checked(result, Reference(result.float_model, some_of(samples)), samples)


def _checked(result: Quantized, held_out: Reference, further: Samples) -> Quantized:
    """The result, once it has run on samples, with what they showed in its summary."""
    seen = verify(result.float_model, result.model, result.plan, held_out, further)
    return dataclasses.replace(result, summary=result.summary | {"check": seen})


def quantize_without_data(model: ir.Model, target: str, options: QuantizeOptions) -> Quantized:
    """For the modes that need no ranges. Weights are rounded to the nearest code."""
    TARGETS[target].check(options)
    if options.needs_ranges:
        raise InputError("Static quantization needs ranges.\nCall calibrate() first.")
    if options.uses_tuning_data or options.sensitivity or options.budget_mb:
        raise InputError("Budgets, sensitivity and effort best need data.\nCalibrate first.")
    main = plan_without_data(model, TARGETS[target], options)
    return finish(BodyPlanner(TARGETS[target]).complete(main, None, options))


def finish(planned: Planned) -> Quantized:
    """For a result that is not verified on samples."""
    result = _emitted(planned)
    try:
        check_loads(result.model)
    except FaultyResultError:
        # If the float model does not load either, that is the error to tell.
        check_loads(planned.model)
        raise
    return result


def _emitted(planned: Planned, judged: ir.Model | None = None) -> Quantized:
    plan = dataclasses.replace(_final(planned), feeding=feeding_of(planned.model))
    summary = summarize(planned, plan.variant)
    quantized = emit(planned.model, plan) if judged is None or plan.bodies else judged
    return Quantized(planned, stamp(quantized), plan, summary)


def _final(planned: Planned) -> Plan:
    bodies = {}
    for name, body in planned.bodies.items():
        plan = _final(body)
        bodies[name] = dataclasses.replace(plan, emitted=emit(body.model, plan))
    return dataclasses.replace(planned.plan, model=fingerprint(planned.model), bodies=bodies)
