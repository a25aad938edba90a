"""Samples that refinement never sees, on which its result is judged."""

import logging
from typing import NamedTuple

import onnx_ir as ir

from ptqflow.base.errors import FaultyResultError, InputError
from ptqflow.data.samples import Samples
from ptqflow.emit.write import emit
from ptqflow.evaluation.accuracy import Comparison, Reference
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import Plan
from ptqflow.refine.sequence import unpaired_values
from ptqflow.targets import arithmetic_for

log = logging.getLogger(__name__)

SHARE, MOST_SAMPLES = 1 / 8, 8


class Splits(NamedTuple):
    held_out: Samples
    # What searches score on. The held-out samples are among them.
    tuning: Samples
    # What is left to fit to, beside each of those two.
    fitting: Samples
    trial_fitting: Samples


def split(samples: Samples, tuning: Samples | None, options: QuantizeOptions) -> Splits:
    if tuning is not None:
        return Splits(tuning.at_most(MOST_SAMPLES), tuning, samples, samples)
    if len(samples) < 2:
        if options.uses_tuning_data:
            raise InputError("Tuning needs samples of its own.\nGive more samples, or tuning data.")
        return Splits(samples, samples, samples, samples)
    share = min(SHARE, MOST_SAMPLES / len(samples.names), options.tuning_share)
    held_out, fitting = samples.split(share, options.tuning_seed)
    tuning, trial_fitting = samples.split(options.tuning_share, options.tuning_seed)
    return Splits(held_out, tuning, fitting, trial_fitting)


class Judge:
    """Compares plans on the held-out samples."""

    def __init__(self, model: ir.Model, held_out: Samples) -> None:
        self.reference = Reference(model, held_out).reusable()
        self._last: tuple[Plan, Comparison | None] | None = None

    def compare(self, model: ir.Model, plan: Plan) -> Comparison | None:
        """None if its model fails."""
        if self._last is None or self._last[0] is not plan:
            try:
                seen = self.reference.compare_in_detail(
                    emit(model, plan), arithmetic_for(plan.target)
                )
            except FaultyResultError:
                seen = None
            self._last = plan, seen
        return self._last[1]

    def is_harmful(self, model: ir.Model, plain: Plan, refined: Plan) -> bool:
        """Whether refinement took the outputs further from the float model's."""
        before, after = self.compare(model, plain), self.compare(model, refined)
        if before is None or after is None:
            return before is not None
        old, new = before.figures["sqnr_db"], after.figures["sqnr_db"]
        worst = {
            name for name, entry in after.figures["outputs"].items() if entry["sqnr_db"] == new
        }
        unpaired = (value.name for value in unpaired_values(model.graph, refined))
        if not worst.isdisjoint(unpaired) and not after.non_finite:
            # One changed pick or length outweighs all rounding, and which plan meets one is chance.
            pairs = zip(before.errors, after.errors, strict=True)
            if any(later < earlier for earlier, later in pairs):
                return False
        if new < old:
            log.info(
                "Refinement is undone: held-out samples have %.1f dB with it, %.1f without.",
                new,
                old,
            )
        return bool(new < old)
