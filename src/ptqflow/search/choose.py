"""From the quantize settings to one plan, by way of whatever searches they ask for."""

import dataclasses
import functools
import logging
from typing import Any

from ptqflow.base.errors import InputError
from ptqflow.calibration.result import Calibration
from ptqflow.data.samples import Samples
from ptqflow.emit.write import emit
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.chance import is_near_chance
from ptqflow.evaluation.task import Task
from ptqflow.numerics.ranges import Method
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import Plan
from ptqflow.planning.target import Target
from ptqflow.search.best import Variant, find_best
from ptqflow.search.builder import Builder, UnrefinedPlan
from ptqflow.search.holdout import hold_out
from ptqflow.search.sensitivity import MOST_SAMPLES, measure_sensitivity
from ptqflow.search.tuning import Tuner
from ptqflow.targets import arithmetic_for

log = logging.getLogger(__name__)


class Search:
    """`findings` collects what the searches saw: sensitivity, best and tuning."""

    def __init__(
        self,
        calibration: Calibration,
        samples: Samples,
        tuning: Samples | None,
        target: Target,
        options: QuantizeOptions,
        task: Task,
    ) -> None:
        self.findings: dict[str, Any] = {}
        self._calibration, self._target, self._options, self._task = (
            calibration,
            target,
            options,
            task,
        )
        held_out, self._all = hold_out(samples, tuning, options)
        self.held_out = Reference(calibration.model, held_out).reusable()
        self._fitting = self._all
        self._tuning = tuning or samples
        if options.uses_tuning_data and tuning is None:
            if len(samples) < 2:
                raise InputError(
                    "Tuning needs samples of its own.\nGive more samples, or tuning data."
                )
            self._tuning, self._fitting = samples.split(options.tuning_share, options.tuning_seed)
        self._builder = functools.cache(self._new_builder)
        self._ranking = functools.cache(self._rank_layers)

    def run(self) -> Plan:
        options, variant = self._options, Variant(self._options)
        if options.budget_drop is not None:
            self._check_metric()
        if options.effort == "best":
            variant, self.findings["best"] = find_best(
                variant, self._builder, lambda plan: self._score(plan)[0], self._ranking
            )
        if options.has_budget:
            plan = self._tune(variant)
        else:
            # The choices are made, so most of the tuning share can be fitted to as well.
            plan = self._new_builder(variant.thorough, self._all).build(
                variant.options, variant.keep_float
            )
        if isinstance(plan, UnrefinedPlan):
            self.findings["refinement_undone"] = True
        if options.sensitivity and "sensitivity" not in self.findings:
            self._ranking(variant.options)
        return plan

    def _tune(self, variant: Variant) -> Plan:
        def with_method(method: Method) -> QuantizeOptions:
            return dataclasses.replace(variant.options, method=method)

        def build(method: Method, names: tuple[str, ...]) -> Plan:
            floats = variant.keep_float | dict.fromkeys(
                names, "put back to meet the accuracy budget"
            )
            return self._builder(variant.thorough).build(with_method(method), floats)

        tuner = Tuner(variant.options, build, self._score, lambda m: self._ranking(with_method(m)))
        plan, self.findings["tuning"] = tuner.run()
        return plan

    def _new_builder(self, thorough: bool, samples: Samples | None = None) -> Builder:
        most = self._options.refine_samples
        fitting = samples or self._fitting
        return Builder(self._calibration, fitting, self.held_out, self._target, most, thorough)

    def _rank_layers(self, options: QuantizeOptions) -> list[str]:
        model, plan = self._calibration.model, self._builder(False).build(options, apart=True)
        reference = Reference(model, self._tuning.at_most(MOST_SAMPLES)).reusable()
        sqnr = measure_sensitivity(model, plan, reference)
        self.findings["sensitivity"] = {name: round(db, 2) for name, db in sqnr.items()}
        return list(sqnr)

    @functools.cached_property
    def _reference(self) -> Reference:
        task = None if self._options.budget_drop is None else self._task
        return Reference(self._calibration.model, self._tuning, task).reusable()

    def _check_metric(self) -> None:
        predictions, samples = self._reference.predictions, self._tuning
        figures = self._task.compare(predictions, predictions, samples.labels, samples.names)
        if self._task.metric not in figures:
            raise InputError(
                "quantize.budget_drop needs labels on the tuning data, and it has none.\n"
                "Give labelled calibration or tuning data, or use quantize.budget_sqnr_db."
            )
        if is_near_chance(figures, predictions, samples.labels):
            log.warning(
                "A ruined model could score as well on the tuning labels, and so meet "
                "quantize.budget_drop. Check the recipe and the class order, or use budget_sqnr_db."
            )
        log.info(
            "Tuning on %d samples, where each is %.1f points.",
            len(predictions),
            100 / len(predictions),
        )

    def _score(self, plan: Plan) -> tuple[float, float | None]:
        model = emit(self._calibration.model, plan)
        figures = self._reference.compare(model, arithmetic_for(plan.target))
        change = figures.get(f"{self._task.metric}_change")
        return figures["sqnr_db"], None if change is None else round(0.0 - change, 9)
