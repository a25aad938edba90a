"""From what the settings ask for to one plan: the default, effort `best`, or a budget."""

import dataclasses
import functools
import logging
from dataclasses import dataclass
from typing import Any, Protocol

import onnx_ir as ir

from ptqflow.backends.target import Target
from ptqflow.backends.targets import arithmetic_for
from ptqflow.backends.writer.write import write_qdq
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Plan
from ptqflow.core.ranges import Method
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.fidelity import FLOOR_DB
from ptqflow.quantizer.costs.solver import Solution
from ptqflow.quantizer.selection.best import Variant, find_best
from ptqflow.quantizer.selection.holdout import Splits
from ptqflow.quantizer.selection.placer import Placer
from ptqflow.quantizer.selection.tuning import Tuner
from ptqflow.tasks.metrics import judged_score
from ptqflow.tasks.task import Task
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)

NO_LABELS = (
    "quantize.budget_drop needs labels on the tuning data, and it has none.\n"
    "Give labelled calibration or tuning data, or use quantize.budget_sqnr_db."
)


class Build(Protocol):
    """A `trial` is not fitted to the tuning samples."""

    def __call__(self, variant: Variant, trial: bool) -> Plan: ...


@dataclass
class Search:
    model: ir.Model
    placer: Placer
    build: Build
    splits: Splits
    options: QuantizeOptions
    task: Task[Any]

    def run(self) -> tuple[Plan, Variant, dict[str, Any]]:
        """The plan, how it was built, and what was found on the way."""
        options, placer, findings = self.options, self.placer, dict[str, Any]()
        variant = Variant(self._fast_enough(), options.method)
        if options.budget_drop is not None and not self._labels_show_ruin():
            least_db = FLOOR_DB if options.budget_sqnr_db is None else options.budget_sqnr_db
            options = dataclasses.replace(options, budget_sqnr_db=least_db)
        if options.effort == "best":
            variant, findings["best"] = find_best(
                variant,
                variant.solution if options.budget_speedup else placer.slightly_slower(),
                lambda candidate: self._score(self.build(candidate, trial=True))[0],
            )
        if options.has_budget:

            def build(method: Method, solution: Solution) -> Plan:
                return self.build(Variant(solution, method, variant.thorough), trial=True)

            tuner = Tuner(options, placer, build, self._score)
            plan, solution, findings["tuning"] = tuner.run(variant.solution, variant.method)
        else:
            plan, solution = self.build(variant, trial=False), variant.solution
        if placer.speedup(solution) < (options.budget_speedup or 0):
            log.warning(
                "quantize.budget_speedup is %g, and by the time table this model reaches %.2f.",
                options.budget_speedup,
                placer.speedup(solution),
            )
        if options.sensitivity or options.uses_tuning_data:
            findings["sensitivity"] = placer.layer_sqnr_db()
        return plan, variant._replace(solution=solution), findings

    def _fast_enough(self) -> Solution:
        least, placer = self.options.budget_speedup, self.placer
        if least is None or self.options.has_budget:
            return placer.default
        return placer.most_faithful(lambda solution: placer.speedup(solution) >= least)

    @functools.cached_property
    def _reference(self) -> Reference:
        task = None if self.options.budget_drop is None else self.task
        return Reference(self.model, self.splits.tuning, task).reusable()

    def _labels_show_ruin(self) -> bool:
        """If not, the fastest model that meets budget_drop may be a ruined one."""
        comparison, samples = self._reference.against_itself(), self.splits.tuning
        if comparison.judged is None:
            raise InputError(NO_LABELS)
        if is_near_chance := comparison.is_near_chance(samples):
            log.warning(
                "A ruined model could score as well on the tuning labels, so the SQNR has a "
                "budget too. Check the recipe and the class order."
            )
        count = len(samples.names)
        is_share = self.task.hits(comparison.seen, samples.labels) is not None
        step = f", where each is {100 / count:.1f} points" if is_share else ""
        log.info("Tuning on %d samples%s.", count, step)
        return not (is_near_chance or comparison.figures.get("has_unscored_outputs"))

    def _score(self, plan: Plan) -> tuple[float, float | None]:
        figures = self._reference.compare(write_qdq(self.model, plan), arithmetic_for(plan.target))
        score = judged_score(figures)
        return figures["sqnr_db"], score.loss if score else None


def check_budget(
    quantized: ir.Model,
    model: ir.Model,
    tuning: Samples,
    target: Target,
    options: QuantizeOptions,
    task: Task[Any],
) -> None:
    """For a model with bodies, where each graph was tuned on its own and their errors add up."""
    reference = Reference(model, tuning, None if options.budget_drop is None else task)
    figures = reference.compare(quantized, target.backend.runtime().arithmetic)
    missed = []
    if options.budget_sqnr_db is not None and figures["sqnr_db"] < options.budget_sqnr_db:
        missed.append(f"has {figures['sqnr_db']:.1f} dB")
    if options.budget_drop is not None:
        if (score := judged_score(figures)) is None:
            raise InputError(NO_LABELS)
        if score.loss > options.budget_drop:
            missed.append(f"loses {score.metric.amount(score.loss)}")
    if missed:
        log.warning(
            "The budget is not met: with its If, Loop and Scan bodies quantized, the model %s. "
            "Raise quantize.budget_sqnr_db, or keep a body float with quantize.exclude.",
            " and ".join(missed),
        )
