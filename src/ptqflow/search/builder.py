"""Make plans for one calibrated model, reading its float layers' outputs only once."""

from collections.abc import Mapping
from functools import cached_property

from ptqflow.calibration.result import Calibration
from ptqflow.data.samples import Samples
from ptqflow.evaluation.accuracy import Reference
from ptqflow.planning.fit import fit
from ptqflow.planning.options import QuantizeOptions
from ptqflow.planning.placement import place
from ptqflow.planning.plan import Plan
from ptqflow.planning.target import Target
from ptqflow.refine.references import References
from ptqflow.refine.sequence import refine
from ptqflow.refine.solve import Techniques
from ptqflow.search.holdout import is_harmful


class UnrefinedPlan(Plan):
    """A plan whose refinement was undone."""


class Builder:
    """A `thorough` builder refines on more positions, and on pictures' mirror images too."""

    def __init__(
        self,
        calibration: Calibration,
        samples: Samples,
        held_out: Reference,
        target: Target,
        most: int,
        thorough: bool = False,
    ) -> None:
        self.model, self.statistics = calibration.model, calibration.statistics
        self._held_out = held_out
        self._samples, self._target, self._thorough = samples.at_most(most), target, thorough

    @cached_property
    def _references(self) -> References:
        if self._thorough:
            return References(self.model, self._samples.with_mirror_images(), thoroughness=4)
        return References(self.model, self._samples)

    def build(
        self,
        options: QuantizeOptions,
        keep_float: Mapping[str, str] | None = None,
        apart: bool = False,
    ) -> Plan:
        placement = place(self.model, self._target, options, self.statistics, keep_float)
        plan = fit(self.model, placement, self.statistics, self._target, options)
        if options.effort == "fast" or not plan.layers:
            return plan
        compensated = options.rounding == "compensated"
        techniques = Techniques(compensated, True, compensated, options.bias_correction)
        refined = refine(self.model, plan, self._references, techniques, apart)
        if apart or not is_harmful(self.model, plan, refined, self._held_out):
            return refined
        return UnrefinedPlan(**vars(plan))
