"""A trial: turn one solution into a plan (assign, fit, refine), and measure its model."""

import dataclasses
import logging
import math
from typing import NamedTuple

from ptqflow.backends.target import Target
from ptqflow.backends.writer.write import write_qdq
from ptqflow.calibration.result import Calibration, Statistics
from ptqflow.core.plan import Plan
from ptqflow.core.ranges import Method
from ptqflow.graph import edit
from ptqflow.graph.constants import constants_of
from ptqflow.quantizer.assignment.assign import assign
from ptqflow.quantizer.assignment.independence import SHARES_RUNS, may_choose_dynamic
from ptqflow.quantizer.costs.solver import Solution
from ptqflow.quantizer.costs.tradeoff import Tradeoff
from ptqflow.quantizer.fitting.fit import fit
from ptqflow.quantizer.graphs import Graph, Planned
from ptqflow.quantizer.masks.ranges import with_masks
from ptqflow.quantizer.refinement.sequence import refine
from ptqflow.quantizer.refinement.solve import Techniques
from ptqflow.quantizer.selection.compare import Measurement, is_clearly_better
from ptqflow.quantizer.selection.evaluator import Evaluator
from ptqflow.quantizer.shared_weights import with_shared_weights
from ptqflow.utils.parallel import single_threaded_blas
from ptqflow.utils.progress import step

log = logging.getLogger(__name__)

# Predicted times are rough, so two that differ by less than this share count as equal.
SAME_TIME = 0.01


class Candidate(NamedTuple):
    """One way to build a plan."""

    solution: Solution
    # How activation ranges are chosen.
    method: Method
    # Refine on more pixels or tokens, weighted by their gradients, and on mirrored images.
    thorough: bool = False
    # Make the layers dynamic, as other quantizers do. Applies only if no slower than `solution`.
    plain_dynamic: bool = False


class Trial(NamedTuple):
    candidate: Candidate
    planned: Planned
    measured: Measurement
    # The SQNR that refinement added, or 0 without refinement. Infinity marks a measurement too
    # erratic to use, and makes `Prediction` keep the gain that the solver assumed.
    refinement_gain_db: float = 0.0
    is_refinement_undone: bool = False


class TrialRunner:
    def __init__(
        self, graph: Graph, target: Target, tradeoff: Tradeoff, evaluator: Evaluator
    ) -> None:
        step("Fitting scales")
        self._graph, self._target = graph, target
        self._tradeoff, self._evaluator = tradeoff, evaluator
        with single_threaded_blas():
            self._rescaled = graph.float_runs.rescaled(
                tradeoff.calibration, tradeoff.rescales, graph.splits.fitting
            )
        # The rescaled model may be cached from a call with other settings.
        self._rescaled.model.graph.meta[SHARES_RUNS] = graph.model.graph.meta.get(SHARES_RUNS)
        self._statistics = with_masks(self._rescaled.model.graph, self._rescaled.statistics, target)

    @single_threaded_blas()
    def run(self, candidate: Candidate) -> Trial | None:
        """Return None if the candidate does not apply to this model."""
        if candidate.plain_dynamic:
            return self._run_plain_dynamic(candidate)
        graph, model, statistics = self._graph, self._rescaled.model, self._statistics
        options = dataclasses.replace(graph.options, method=candidate.method)

        decisions = self._tradeoff.decisions(candidate.solution)
        assignment = assign(model, self._target, options, statistics, decisions)
        plan = fit(model, assignment, statistics, self._target, options, self._tradeoff.costs.bits)
        plan = dataclasses.replace(
            with_shared_weights(plan, graph.shared),
            rescales=self._rescaled.rescales,
            unpacks_weights=self._tradeoff.unpacks_weights(candidate.solution),
        )
        if graph.splits.fitting is None or plan.layers.keys() <= plan.shared:
            return self._measured(candidate, self._rescaled, statistics, plan)

        step("Refining weights")
        references = graph.float_runs.references(model, graph.splits.fitting, candidate.thorough)
        # Importances take a backward pass for each sample. With 4-bit weights, that always pays.
        is_weighed = candidate.thorough or plan.variant == "W4"
        importances = graph.float_runs.importances(model, references) if is_weighed else {}
        refined = refine(model, plan, references, Techniques.of(options), importances)
        return _keep_or_undo_refinement(
            self._measured(candidate, self._rescaled, statistics, plan),
            self._measured(candidate, self._rescaled, statistics, refined),
        )

    def _run_plain_dynamic(self, candidate: Candidate) -> Trial | None:
        """Try plain dynamic quantization, so that the default is never worse than that baseline."""
        options, calibration = self._graph.options, self._tradeoff.calibration
        is_allowed = may_choose_dynamic(self._graph.model.graph, options, self._target)
        if options.operators or not is_allowed:
            return None
        options = dataclasses.replace(options, mode="dynamic")
        model, statistics = calibration.model, calibration.statistics
        # Keep embedding tables quantized. With float tables, a far larger model could win on SQNR.
        tables = set(map(edit.name, constants_of(model.graph)))
        decisions = self._tradeoff.decisions(candidate.solution)
        kept = {name: decision for name, decision in decisions.items() if name in tables}
        assignment = assign(model, self._target, options, statistics, kept)
        precisions = {name: decision.precision for name, decision in assignment.items()}
        if "dynamic" not in precisions.values():
            return None
        time = self._tradeoff.time_without_rescales(precisions)
        if time > (1 + SAME_TIME) * candidate.solution.cost.time:
            return None
        plan = fit(model, assignment, statistics, self._target, options)
        plan = dataclasses.replace(plan, rescales=calibration.rescales)
        return self._measured(candidate, calibration, statistics, plan)

    def _measured(
        self, candidate: Candidate, source: Calibration, statistics: Statistics, plan: Plan
    ) -> Trial:
        step("Measuring")
        plan = dataclasses.replace(plan, rewrites=self._tradeoff.costs.rewrites.names)
        written = write_qdq(source.model, plan)
        planned = Planned(source.model, plan, statistics=statistics, written=written)
        return Trial(candidate, planned, self._evaluator.measure(written, source.model, plan))


def _keep_or_undo_refinement(rounded: Trial, refined: Trial) -> Trial:
    """Refinement can overfit a few samples, so it is undone if plain rounding measures better."""
    before, after = rounded.measured, refined.measured
    if is_clearly_better(before, after):
        log.info(
            "Refinement is undone: held-out samples have %.1f dB with it, %.1f without.",
            after.sqnr_db,
            before.sqnr_db,
        )
        return rounded._replace(is_refinement_undone=True)
    gain_db = math.inf if after.is_erratic else after.sqnr_db - before.sqnr_db
    return refined._replace(refinement_gain_db=gain_db)
