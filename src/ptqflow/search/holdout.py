"""Samples that refinement never sees, on which its result is judged."""

import logging

import onnx_ir as ir

from ptqflow.base.errors import FaultyResultError
from ptqflow.data.samples import Samples
from ptqflow.emit.write import emit
from ptqflow.evaluation.accuracy import Comparison, Reference
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.plan import Plan
from ptqflow.refine.sequence import unpaired_values
from ptqflow.targets import arithmetic_for

log = logging.getLogger(__name__)

SHARE, MOST_SAMPLES = 1 / 8, 8


def hold_out(
    samples: Samples, tuning: Samples | None, options: QuantizeOptions
) -> tuple[Samples, Samples]:
    """The held-out samples, and those left to fit. A lone batch has to serve as both."""
    if tuning is not None:
        return tuning.at_most(MOST_SAMPLES), samples
    if len(samples) < 2:
        return samples, samples
    # With the tuning split's seed and no larger share, these are among its samples.
    share = min(SHARE, MOST_SAMPLES / len(samples.names), options.tuning_share)
    return samples.split(share, options.tuning_seed)


def is_harmful(model: ir.Model, plain: Plan, refined: Plan, held_out: Reference) -> bool:
    """Whether refinement took the outputs further from the float model's."""

    def compare(plan: Plan) -> Comparison | None:
        try:
            return held_out.compare_in_detail(emit(model, plan), arithmetic_for(plan.target))
        except FaultyResultError:
            return None

    before, after = compare(plain), compare(refined)
    if before is None or after is None:
        return before is not None
    old, new = before.figures["sqnr_db"], after.figures["sqnr_db"]
    unpaired = unpaired_values(model.graph, refined)
    worst = {name for name, entry in after.figures["outputs"].items() if entry["sqnr_db"] == new}
    if not worst.isdisjoint(value.name for value in unpaired) and not after.non_finite:
        # One changed pick or length outweighs all rounding, and which plan meets one is chance.
        pairs = list(zip(before.errors, after.errors, strict=True))
        if any(later < earlier for earlier, later in pairs):
            return False
    if new < old:
        log.info(
            "Refinement is undone: held-out samples have %.1f dB with it, %.1f without.", new, old
        )
    return bool(new < old)
