"""The one sequence of steps that the stages, the command line and ONNXModule all call."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ptqflow.backends.settings import check_settings
from ptqflow.backends.targets import TARGETS
from ptqflow.backends.writer.write import write_qdq
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.result import Calibration
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Plan
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.verify import check_loads, check_normalized, verify
from ptqflow.graph.feeding import feeding_of
from ptqflow.graph.files import save_model
from ptqflow.graph.fingerprint import fingerprint, stamp
from ptqflow.quantizer.costs.size_budget import check_size
from ptqflow.quantizer.evidence import (
    mark_rare_branches,
    mark_unseen_inputs,
    min_samples,
    options_for,
)
from ptqflow.quantizer.float_runs import FloatRuns
from ptqflow.quantizer.graphs import Planned, first_fitting, plan_measured, plan_without_data
from ptqflow.quantizer.selection.goals import check_budget
from ptqflow.quantizer.selection.holdout import some_of, split
from ptqflow.quantizer.subgraphs import SubgraphPlanner, outside_subgraphs, within_share
from ptqflow.quantizer.summary import summarize
from ptqflow.tasks.task import Task
from ptqflow.transforms.normalize import normalize
from ptqflow.utils.errors import FaultyResultError, InputError
from ptqflow.utils.files import write_json
from ptqflow.utils.garbage import rare_collections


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
    check_settings(chip := TARGETS[target], options)
    options = options_for(options, runs.samples, chip)
    start, splits = runs.calibration, split(runs.samples, tuning, options)
    mark_unseen_inputs(start.model, runs.samples)
    mark_rare_branches(start.model, runs.samples, min_samples(runs.samples))

    def plan(own: QuantizeOptions) -> Planned:
        return plan_measured(runs, splits, chip, own, task, {}, is_main=True)

    share = outside_subgraphs(start.model, options)
    main = plan(options) if share is options else within_share(plan, share)
    planned = SubgraphPlanner(chip, start.rescaling, task).complete(main, runs.samples, options)
    emitted = _emitted(dataclasses.replace(planned, judged=None), main.judged)
    result = _checked(emitted, runs.outputs(splits.held_out), runs.samples)
    check_size(result.model, options.budget_mb)
    if planned.subgraphs and options.has_budget:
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
    check_settings(TARGETS[target], options)
    if options.needs_ranges:
        raise InputError("Static quantization needs ranges.\nCall calibrate() first.")
    if options.uses_tuning_data or options.sensitivity or options.budget_mb:
        raise InputError("Budgets, sensitivity and effort best need data.\nCalibrate first.")
    main = plan_without_data(model, TARGETS[target], options)
    return finish(SubgraphPlanner(TARGETS[target]).complete(main, None, options))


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
    quantized = write_qdq(planned.model, plan) if judged is None or plan.subgraphs else judged
    return Quantized(planned, stamp(quantized), plan, summary)


def _final(planned: Planned) -> Plan:
    subgraphs = {}
    for name, subgraph in planned.subgraphs.items():
        plan = _final(subgraph)
        subgraphs[name] = dataclasses.replace(plan, emitted=write_qdq(subgraph.model, plan))
    return dataclasses.replace(planned.plan, model=fingerprint(planned.model), subgraphs=subgraphs)
