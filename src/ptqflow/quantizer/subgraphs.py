"""Plan the bodies of If, Loop and Scan, each as a model of its own, on the inputs that reach it."""

import dataclasses
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ptqflow.backends.node_settings import options_inside
from ptqflow.backends.target import Target
from ptqflow.calibration.collect import calibrate
from ptqflow.calibration.options import CalibrateOptions, RescaleOptions
from ptqflow.core.options import Mode, QuantizeOptions
from ptqflow.data.samples import Samples
from ptqflow.evaluation.verify import check_normalized
from ptqflow.graph import edit
from ptqflow.graph.files import weight_bytes
from ptqflow.graph.signature import port_of
from ptqflow.graph.subgraphs import Subgraph, subgraphs_of
from ptqflow.graph.uncalibrated import why_uncalibrated
from ptqflow.quantizer.costs.size_budget import TooSmallError, node_bytes, share_of
from ptqflow.quantizer.evidence import count_different, mark_rare_branches, min_samples
from ptqflow.quantizer.float_runs import FloatRuns
from ptqflow.quantizer.graphs import Planned, plan_measured, plan_without_data
from ptqflow.quantizer.selection.holdout import split
from ptqflow.quantizer.shared_weights import Pool, with_precisions, with_shared_weights
from ptqflow.runtime.recording import Reached, inputs_reaching, typed
from ptqflow.tasks.task import Task
from ptqflow.transforms.normalize import normalize
from ptqflow.transforms.rescale import Entry, replay
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)

NO_RESCALES = RescaleOptions("none", "none")


def outside_subgraphs(model: ir.Model, options: QuantizeOptions) -> QuantizeOptions:
    """Each graph gets its share of a size budget. The bodies are still float at that point."""
    if not (options.budget_mb and subgraphs_of(model.graph)):
        return options
    bare = model.clone()
    for subgraph in subgraphs_of(bare.graph):
        subgraph.clear()
    own = sum(
        value.const_value.nbytes
        for value in bare.graph.initializers.values()
        if value.const_value is not None and value.uses()
    )
    inside, share = weight_bytes(model) - own, share_of(options.budget_mb, model)
    return dataclasses.replace(options, budget_mb=(node_bytes(model) + inside + share * own) / 1e6)


def within_share(plan: Callable[[QuantizeOptions], Planned], share: QuantizeOptions) -> Planned:
    """A share is an estimate. Only the whole model's size can show that a budget is too small."""
    try:
        return plan(share)
    except TooSmallError as error:
        return plan(dataclasses.replace(share, budget_mb=error.min_mb))


@dataclass
class SubgraphPlanner:
    target: Target
    rescaling: RescaleOptions = NO_RESCALES
    # Only a search on labels would use it, and a body has none.
    task: Task[Any] | None = None
    pool: Pool = field(default_factory=Pool)
    # A body that fewer samples reach is planned as if none had.
    min_samples: int = 1

    def complete(self, main: Planned, samples: Samples | None, options: QuantizeOptions) -> Planned:
        """The main graph with its bodies. It never rescales a weight that a body reads too."""
        if subgraphs_of(main.model.graph):
            self.min_samples = min_samples(samples) if samples else 1
            self.pool.add(main.model, main.model, dataclasses.replace(main.plan, rescales=[]))
        return self._with_subgraphs(main, samples, options)

    def _with_subgraphs(
        self, outer: Planned, samples: Samples | None, options: QuantizeOptions
    ) -> Planned:
        """The body that computes most goes first, since others may take its codes."""
        model, planned = outer.model, {}
        settings = {
            subgraph: own
            for subgraph in subgraphs_of(model.graph)
            if (own := options_inside(subgraph, options))
        }
        reached = {b: inputs_reaching(model, b, samples) if samples else None for b in settings}
        for subgraph in sorted(reached, key=lambda subgraph: -_rows(reached[subgraph])):
            try:
                planned[subgraph.name] = self._plan(
                    outer, subgraph, reached[subgraph], settings[subgraph]
                )
            except InputError as error:
                raise type(error)(f"In {subgraph.name}: {error}") from error
        return dataclasses.replace(outer, subgraphs=dict(sorted(planned.items())))

    def _plan(
        self, outer: Planned, subgraph: Subgraph, reached: Reached | None, options: QuantizeOptions
    ) -> Planned:
        lifted, cause = subgraph.lifted(outer.model), self._why_unmeasured(subgraph, reached)
        samples = reached.samples if reached and not cause else None
        if options.budget_mb:
            weights = share_of(options.budget_mb, outer.model) * weight_bytes(lifted)
            options = dataclasses.replace(options, budget_mb=(node_bytes(lifted) + weights) / 1e6)
        normalized = normalize(lifted)
        model, own = normalized.clone(), outside_subgraphs(normalized, options)
        if (rescales := self.pool.rescales_for(model)) is not None:
            replay(model, rescales)
        if samples:
            planned = within_share(
                lambda share: self._measured(lifted, model, samples, share, rescales), own
            )
        else:
            planned = self._unmeasured(model, own, cause)
        plan = planned.plan
        plan = dataclasses.replace(
            plan,
            rescales=plan.rescales if rescales is None else rescales,
            block_kernels=plan.block_kernels or outer.plan.block_kernels,
        )
        if planned.note:
            log.info("%s: %s.", subgraph.name, planned.note)
        planned = dataclasses.replace(planned, plan=plan, runs=reached.runs if reached else 1.0)
        self.pool.add(normalized, planned.model, plan)
        return self._with_subgraphs(planned, samples, options)

    def _why_unmeasured(self, subgraph: Subgraph, reached: Reached | None) -> str:
        """Empty if the samples that reach it are fit to calibrate on."""
        if reached is None or not reached.runs:
            return "no sample reached it"
        if reached.samples is None:
            return "it reads a sequence"
        # Scales from a few samples clip the others, and no sample is left over to show that.
        if (count := count_different(reached.samples)) < self.min_samples:
            return f"only {count} different sample(s) reached it"
        carried = edit.activations(subgraph.node) if subgraph.graph.inputs else ()
        reason = why_uncalibrated(*subgraph.captured, *carried)
        return f"it {reason}" if reason else ""

    def _measured(
        self,
        lifted: ir.Model,
        model: ir.Model,
        samples: Samples,
        options: QuantizeOptions,
        rescales: list[Entry] | None,
    ) -> Planned:
        given, fits = self.pool.given_to(model), _keeps_declared_shapes(lifted, samples)
        lifted, model = (typed(each, samples[0].feed, fits) for each in (lifted, model))
        check_normalized(lifted, model, samples)
        options = dataclasses.replace(
            with_precisions(options, given, self.target), budget_drop=None
        )
        if len(samples) < 2:
            effort = "standard" if options.effort == "best" else options.effort
            options = dataclasses.replace(options, effort=effort, budget_sqnr_db=None)
        rescaling = self.rescaling if rescales is None else NO_RESCALES
        calibration = calibrate(model, samples, CalibrateOptions(**vars(rescaling), providers=()))
        mark_rare_branches(calibration.model, samples, self.min_samples)
        runs, splits = FloatRuns(calibration, samples), split(samples, None, options)
        assert self.task is not None
        return plan_measured(runs, splits, self.target, options, self.task, given)

    def _unmeasured(self, model: ir.Model, options: QuantizeOptions, cause: str) -> Planned:
        given, note = self.pool.given_to(model), ""
        unpacks = self.target.capabilities.unpacks_weights and options.mode != "weights"
        if options.needs_ranges:
            mode: Mode = "weights" if "weights" in self.target.capabilities.modes else "float"
            note = f"{cause}, so it {'gets weights only' if mode == 'weights' else 'stays float'}"
            if mode in self.target.capabilities.modes:
                options = options.without_ranges(mode)
            else:
                options = dataclasses.replace(options, exclude=("*",))
        elif options.budget_mb:
            options = dataclasses.replace(options, weight_dtype="int4")
        floats = {name: shared for name, shared in given.items() if shared.weights is None}
        options = with_precisions(options, floats, self.target)
        plan = with_shared_weights(plan_without_data(model, self.target, options).plan, given)
        affected = plan.layers if "weights" in self.target.capabilities.modes else plan.assignment
        assignment = {
            name: own._replace(reason=note) if note and name in affected else own
            for name, own in plan.assignment.items()
        }
        blocks = plan.block_kernels and not (note and unpacks)
        plan = dataclasses.replace(
            plan, assignment=assignment, unpacks_weights=unpacks, block_kernels=blocks
        )
        return Planned(model, plan, note=note)


def _rows(reached: Reached | None) -> int:
    """About how many positions its layers see. A cache adds none, so the least input counts."""
    batches = reached.samples if reached and reached.samples else ()
    shapes = ([a.shape for a in batch.feed.values() if a.ndim > 1 and a.size] for batch in batches)
    return sum(min(map(math.prod, own), default=1) for own in shapes)


def _keeps_declared_shapes(lifted: ir.Model, samples: Samples) -> bool:
    """Exporters may give a loop's inputs the shapes of its first iteration."""
    ports = list(map(port_of, lifted.graph.inputs))
    return all(port.fits(batch.feed[port.name].shape) for batch in samples for port in ports)
