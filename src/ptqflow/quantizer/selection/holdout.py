"""Samples that refinement never sees, on which its result is judged."""

import logging
import math
import weakref
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ptqflow.backends.targets import arithmetic_for
from ptqflow.backends.writer.write import write_qdq
from ptqflow.core.options import QuantizeOptions
from ptqflow.core.plan import Plan
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Comparison, Reference
from ptqflow.evaluation.fidelity import MIN_VALUES
from ptqflow.quantizer.refinement.sequence import unpaired_values
from ptqflow.utils.errors import FaultyResultError, InputError

log = logging.getLogger(__name__)

SHARE, MAX_SAMPLES = 1 / 8, 8
# Of a stream, whose error takes many frames to build up.
MAX_FRAMES = 128
# One sample's SQNR may be this far from the data's, so few held-out samples need a margin.
SPREAD_DB = 4


class Splits(NamedTuple):
    held_out: Samples
    # What searches score on. The held-out samples are among them.
    tuning: Samples
    # What is left to fit to, beside each of those two.
    fitting: Samples
    trial_fitting: Samples


def split(samples: Samples, tuning: Samples | None, options: QuantizeOptions) -> Splits:
    most = options.refine_samples
    if tuning is not None:
        fitting = samples.at_most(most)
        return Splits(some_of(tuning), tuning, fitting, fitting)
    if len(samples) < 2:
        if options.uses_tuning_data:
            raise InputError("Tuning needs samples of its own.\nGive more samples, or tuning data.")
        return Splits(samples, samples, samples, samples)
    most_held = MAX_FRAMES if samples.longest_sequence > MAX_SAMPLES else MAX_SAMPLES
    share = min(SHARE, most_held / len(samples.names), options.tuning_share)
    held_out, fitting = samples.split(share, options.tuning_seed)
    tuning, trial_fitting = samples.split(options.tuning_share, options.tuning_seed)
    return Splits(held_out, tuning, fitting.at_most(most), trial_fitting.at_most(most))


def some_of(samples: Samples) -> Samples:
    """As many as are held out."""
    if samples.longest_sequence > MAX_SAMPLES:
        return samples.select(range(min(len(samples), MAX_FRAMES)))
    return samples.at_most(MAX_SAMPLES)


def long_enough(held_out: Samples, samples: Samples) -> Samples:
    """To show a stream's drift, which a short held-out stretch of it does not."""
    is_short = samples.longest_sequence > MAX_SAMPLES and len(held_out) < MAX_FRAMES
    return max(held_out, some_of(samples), key=len) if is_short else held_out


def independent_samples(samples: Samples) -> int:
    """The frames of a stream that follow each other are one."""
    if samples.longest_sequence <= MAX_SAMPLES:
        return len(samples.names)
    frames = [batch.frame for batch in samples]
    pairs = zip([None, *frames], frames, strict=False)
    return sum(not (frame and frame.follows(before)) for before, frame in pairs)


class Judge:
    """Compares plans on the held-out samples."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self._last: tuple[Plan, ir.Model, Comparison | None] | None = None
        self._gains_db: list[tuple[weakref.ref[Plan], float]] = []

    def compare(self, model: ir.Model, plan: Plan) -> Comparison | None:
        """None if its model fails."""
        if self._last is None or self._last[0] is not plan:
            self._last = None
            emitted = write_qdq(model, plan)
            try:
                seen = self.reference.compare_in_detail(emitted, arithmetic_for(plan.target))
            except FaultyResultError:
                seen = None
            self._last = plan, emitted, seen
        return self._last[2]

    def emitted(self, plan: Plan) -> ir.Model | None:
        """Its model, if that is still at hand."""
        return self._last[1] if self._last and self._last[0] is plan else None

    def sqnr_db(self, model: ir.Model, plan: Plan) -> float:
        seen = self.compare(model, plan)
        return float(seen.figures["sqnr_db"]) if seen else -math.inf

    def follows_decision(self, model: ir.Model, plan: Plan) -> bool:
        """Whether the worst output is finite, and downstream of a pick or a predicted length."""
        if (seen := self.compare(model, plan)) is None or seen.non_finite:
            return False
        outputs, least = seen.figures["outputs"], seen.figures["sqnr_db"]
        worst = {name for name, entry in outputs.items() if entry["sqnr_db"] == least}
        return not worst.isdisjoint(value.name for value in unpaired_values(model.graph, plan))

    def is_harmful(self, model: ir.Model, plain: Plan, refined: Plan) -> bool:
        """Whether refinement took the outputs further from the float model's, beyond chance."""
        before, after = self.compare(model, plain), self.compare(model, refined)
        if before is None or after is None:
            return before is not None
        # One changed pick outweighs all rounding, and so does one sample in doubt among a few
        # scores. Which plan meets it is chance.
        has_few = after.values < MIN_VALUES and not after.non_finite
        pairs = zip(before.errors, after.errors, strict=True)
        is_mixed = any(later < earlier for earlier, later in pairs)
        is_chance = has_few or self.follows_decision(model, refined)
        if is_mixed and is_chance:
            return False
        old, new = before.figures["sqnr_db"], after.figures["sqnr_db"]
        if not is_chance:
            self._gains_db.append((weakref.ref(refined), new - old))
        if new >= old - (doubt_db(before, after) if is_mixed else 0):
            return False
        log.info(
            "Refinement is undone: held-out samples have %.1f dB with it, %.1f without.", new, old
        )
        return True

    def gain_db(self, refined: Plan) -> float:
        """What `is_harmful` saw of its refinement, or no limit where the samples cannot tell."""
        return next((gain for plan, gain in self._gains_db if plan() is refined), math.inf)


def doubt_db(before: Comparison, after: Comparison) -> float:
    """Twice the standard error of the samples' gains, but never enough to excuse a broken one."""
    gains = np.subtract(after.sqnrs_db, before.sqnrs_db)
    if len(gains) < 2 or after.non_finite:
        return 0.0
    return min(SPREAD_DB, 2 * float(gains.std(ddof=1))) / math.sqrt(len(gains))
