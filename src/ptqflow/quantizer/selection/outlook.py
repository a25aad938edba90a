"""What the solver predicts of the chosen placement and of others, and where the error is from."""

import math
from typing import Any

from ptqflow.calibration.sensitivity.saturation import saturation_factor
from ptqflow.data.samples import Samples
from ptqflow.quantizer.costs.solver import Cost, Solution
from ptqflow.quantizer.selection.placer import MAX_WEIGHT, MIN_WEIGHT, Placer

STEP = 4.0
MAX_SOURCES = 10


class Forecast:
    """For the summary. The solver's own costs stay as they are: steep slopes mark fragility."""

    def __init__(self, placer: Placer, chosen: Solution, samples: Samples, gain_db: float) -> None:
        """The costs count on refinement. That holds only up to the `gain_db` that it showed."""
        self._placer, self._chosen, self._share = placer, chosen, 1.0
        start, self._missed = placer.calibration, 0.0
        if placer.knows_ranges and (hoped := placer.refinement_gain(chosen)) > 0:
            left = (chosen.cost.noise + hoped) * 10 ** (-gain_db / 10)
            self._missed = min(max((left - chosen.cost.noise) / hoped, 0.0), 1.0)
        if placer.knows_ranges and start.sensitivities:
            sizes, noise = start.sizes, self._noise(chosen)
            self._share = saturation_factor(start.model, start.sensitivities, samples, sizes, noise)

    def prediction(self, solution: Solution) -> dict[str, float]:
        speedup = {"speedup": round(self._placer.speedup(solution), 2)}
        if not self._placer.knows_ranges:
            return speedup
        return {"sqnr_db": round(Cost(noise=self._noise(solution)).sqnr_db, 2)} | speedup

    def outlook(self) -> dict[str, Any]:
        if not self._placer.knows_ranges:
            return {}
        steps = range(round(math.log(MAX_WEIGHT / MIN_WEIGHT, STEP)) + 1)
        points: list[dict[str, float]] = []
        for step in steps:
            if not (solution := self._placer.solve(MIN_WEIGHT * STEP**step)).quantizes:
                break
            if (point := self.prediction(solution)) not in points:
                points.append(point)
        noises = self._placer.layer_noises(self._chosen)
        worst = sorted(noises, key=lambda name: -noises[name])[:MAX_SOURCES]
        total = sum(noises.values())
        sources = {name: round(noises[name] / total, 4) for name in worst if noises[name] > 0}
        return {"outlook": {"front": points, "error_shares": sources}}

    def _noise(self, solution: Solution) -> float:
        missed = self._missed and self._missed * self._placer.refinement_gain(solution)
        return self._share * (solution.cost.noise + missed)
