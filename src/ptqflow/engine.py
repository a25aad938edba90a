"""The one sequence of steps that the stages, the command line and ONNXModule all call."""

import dataclasses
import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ptqflow.base.errors import InputError, listing
from ptqflow.base.files import write_json
from ptqflow.base.parallel import single_threaded_blas
from ptqflow.calibration.options import CalibrateOptions
from ptqflow.calibration.result import Calibration
from ptqflow.data.samples import Samples
from ptqflow.emit.write import emit
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.task import Task
from ptqflow.evaluation.verify import check_loads, check_normalized, verify
from ptqflow.graph import edit
from ptqflow.graph.files import fingerprint, save_model, stamp
from ptqflow.graph.layer import WEIGHTED, Layer
from ptqflow.normalize.passes import normalize
from ptqflow.numerics.ranges import Method
from ptqflow.planning.fit import fit
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.placement import place
from ptqflow.planning.plan import HALF, Plan, Precision
from ptqflow.planning.solver import Solution
from ptqflow.refine.sequence import refine
from ptqflow.refine.solve import Techniques
from ptqflow.search.best import Variant
from ptqflow.search.careful import more_careful_solution
from ptqflow.search.goals import Search
from ptqflow.search.holdout import MOST_SAMPLES, Judge, Splits, split
from ptqflow.search.placer import best_placer
from ptqflow.search.plain import better_plain_plan
from ptqflow.search.runs import FloatRuns
from ptqflow.targets import TARGETS

log = logging.getLogger(__name__)

WORDING: dict[Precision, str] = {
    "integer": "static integer",
    "integer16": "static integer on 16 bits",
    "dynamic": "dynamic integer",
    "weights": "integer weights only",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float": "float",
}


@dataclass(frozen=True)
class Quantized:
    float_model: ir.Model
    model: ir.Model
    plan: Plan
    # JSON: each layer's precision and reason, the rescales, and what any search found.
    summary: dict[str, Any]

    def save(self, folder: Path) -> None:
        save_model(self.model, folder / "model.onnx")
        self.plan.save(folder)
        write_json(folder / "summary.json", self.summary)


def prepare(original: ir.Model, samples: Samples) -> ir.Model:
    """Normalize a model, and check on a sample that it still computes the same."""
    model = normalize(original)
    check_normalized(original, model, samples)
    return model


def calibrate_for(
    options: QuantizeOptions,
    model: ir.Model,
    samples: Samples,
    tuning: Samples | None,
    calibrating: CalibrateOptions,
) -> FloatRuns:
    """For a caller who knows how it will quantize, which saves a pass over the float model."""
    first = _first_fitting(split(samples, tuning, options), options)
    return FloatRuns.calibrating(model, samples, calibrating, first)


def _first_fitting(splits: Splits, options: QuantizeOptions) -> Samples | None:
    if options.effort == "fast":
        return None
    return splits.trial_fitting if options.uses_tuning_data else splits.fitting


def quantize_calibrated(
    calibration: Calibration,
    samples: Samples,
    tuning: Samples | None,
    target: str,
    options: QuantizeOptions,
    task: Task,
) -> Quantized:
    runs = FloatRuns(calibration, samples)
    return quantize_measured(runs, tuning, target, options, task)


def quantize_measured(
    runs: FloatRuns, tuning: Samples | None, target: str, options: QuantizeOptions, task: Task
) -> Quantized:
    """Price, rescale, place, fit, refine, emit and verify. Only a search repeats a step."""
    (chip := TARGETS[target]).check(options)
    splits, refines = split(runs.samples, tuning, options), options.effort != "fast"
    judge, undone = Judge(runs.outputs(splits.held_out)), list[Plan]()

    with single_threaded_blas():
        placer = best_placer(runs.calibration, runs.samples, chip, options)
        first = _first_fitting(splits, options)
        rescaled = runs.rescaled(placer.calibration, placer.rescales, first)
        model = rescaled.model
        statistics = chip.as_rounded(model.graph, rescaled.statistics)

        def unrefined(solution: Solution, method: Method = options.method) -> Plan:
            own = dataclasses.replace(options, method=method)
            placement = place(model, chip, own, statistics, placer.decisions(solution))
            plan = fit(model, placement, statistics, chip, own)
            unpacks = placer.unpacks_weights(solution)
            return dataclasses.replace(plan, rescales=rescaled.rescales, unpacks_weights=unpacks)

        def build(variant: Variant, trial: bool) -> Plan:
            plan = unrefined(variant.solution, variant.method)
            if not refines or not plan.layers:
                return plan
            fitting = splits.trial_fitting if trial else splits.fitting
            references = runs.references(model, fitting, variant.thorough)
            fitted = refine(model, plan, references, Techniques.of(options))
            if judge.is_harmful(model, plan, fitted):
                undone.append(plan)
                return plan
            return fitted

        def refined(solution: Solution) -> Plan:
            return build(Variant(solution, options.method), trial=False)

        plan, solution, findings = Search(model, placer, build, splits, options, task).run()
        if careful := more_careful_solution(
            placer, solution, model, plan, unrefined, refined, options, judge
        ):
            (plan, solution), findings["error_weight_raised"] = careful, True
        if plain := better_plain_plan(placer, solution, model, plan, chip, options, judge):
            model, plan, findings["plain_dynamic"] = placer.calibration.model, plain, True
        else:
            findings["predicted"] = placer.prediction(solution)
        if any(plan is other for other in undone):
            findings["refinement_undone"] = True
    return _checked(finish(model, plan, findings), judge.reference, runs.samples)


def checked_on(result: Quantized, samples: Samples) -> Quantized:
    """For a result whose weights were not fitted to these samples."""
    return _checked(result, Reference(result.float_model, samples.at_most(MOST_SAMPLES)), samples)


def _checked(result: Quantized, held_out: Reference, further: Samples) -> Quantized:
    """The result, once it has run on samples, with what they showed in its summary."""
    seen = verify(result.float_model, result.model, result.plan, held_out, further)
    return dataclasses.replace(result, summary=result.summary | {"check": seen})


def quantize_without_data(model: ir.Model, target: str, options: QuantizeOptions) -> Quantized:
    """For the modes that need no ranges. Weights are rounded to the nearest code."""
    TARGETS[target].check(options)
    if options.needs_ranges:
        raise InputError("Static quantization needs ranges.\nCall calibrate() first.")
    if options.uses_tuning_data or options.sensitivity:
        raise InputError("Budgets, sensitivity and effort best need data.\nCalibrate first.")
    placement = place(model, TARGETS[target], options)
    return finish(model, fit(model, placement, {}, TARGETS[target], options), {})


def finish(model: ir.Model, plan: Plan, findings: dict[str, Any]) -> Quantized:
    weighted = [node for node in model.graph if edit.kind(node) in (*WEIGHTED, "LSTM")]
    if not plan.layers and plan.variant not in HALF:
        reasons = Counter(plan.placement[edit.name(node)].reason for node in weighted)
        found = listing(f"{count} x {reason}" for reason, count in reasons.items())
        found = found or "there is no Conv, Gemm or MatMul outside If and Loop"
        raise InputError(
            f"No layer can be quantized: {found}.\n"
            "`ptqflow inspect MODEL` gives each node's reason. Check quantize.include and exclude."
        )
    names = [edit.name(node) for node in weighted if Layer.of(node) or node.op_type == "LSTM"]
    summary = {
        "target": plan.target,
        "variant": plan.variant,
        "layers": {name: plan.placement[name]._asdict() for name in names},
        "rescales": [{k: v for k, v in e.items() if k != "factors"} for e in plan.rescales],
    }
    counts = Counter(plan.placement[name].precision for name in names)
    log.info(
        "Layers: %s.",
        listing(f"{counts[key]} {text}" for key, text in WORDING.items() if counts[key]),
    )
    final = dataclasses.replace(plan, model=fingerprint(model))
    quantized = stamp(emit(model, plan))
    check_loads(quantized)
    return Quantized(model, quantized, final, summary | findings)
