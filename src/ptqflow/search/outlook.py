"""What the solver predicts of the placements that were not chosen, and where the error is from."""

import math
from typing import Any

from ptqflow.planning.solver import Solution
from ptqflow.search.placer import LEAST_WEIGHT, MOST_WEIGHT, Placer

STEP = 4.0
MOST_SOURCES = 10


def outlook(placer: Placer, chosen: Solution) -> dict[str, Any]:
    """For the summary."""
    if "sqnr_db" not in placer.prediction(chosen):
        return {}
    steps = range(round(math.log(MOST_WEIGHT / LEAST_WEIGHT, STEP)) + 1)
    points: list[dict[str, float]] = []
    for step in steps:
        if not (solution := placer.solve(LEAST_WEIGHT * STEP**step)).quantizes:
            break
        if (point := placer.prediction(solution)) not in points:
            points.append(point)
    noises = placer.layer_noises(chosen)
    worst = sorted(noises, key=lambda name: -noises[name])[:MOST_SOURCES]
    sources = {
        name: round(noises[name] / sum(noises.values()), 4) for name in worst if noises[name] > 0
    }
    return {"outlook": {"front": points, "error_shares": sources}}
