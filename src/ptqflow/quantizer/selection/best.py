"""Effort `best`: a higher weight on error, and a more thorough refinement."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from ptqflow.core.ranges import Method
from ptqflow.quantizer.costs.solver import Solution

log = logging.getLogger(__name__)

# Smaller gains are within what another draw of tuning samples would move.
MIN_GAIN_DB = 0.1


class Variant(NamedTuple):
    solution: Solution
    method: Method
    thorough: bool = False


def find_best(
    start: Variant, slower: Solution, sqnr_db: Callable[[Variant], float]
) -> tuple[Variant, list[dict[str, Any]]]:
    """Each step is kept only if it wins on the tuning samples."""
    best = start
    record = sqnr_db(best)
    steps = [{"step": "standard", "sqnr_db": round(record, 3), "kept": True}]

    def attempt(step: str, variant: Variant) -> None:
        nonlocal best, record
        score = sqnr_db(variant)
        kept = score >= record + MIN_GAIN_DB
        steps.append({"step": step, "sqnr_db": round(score, 3), "kept": kept})
        log.info(
            "%s: %.1f dB against %.1f, %s.", step, score, record, "kept" if kept else "dropped"
        )
        best, record = (variant, score) if kept else (best, record)

    if start.method != "mse":
        attempt("ranges by mse", start._replace(method="mse"))
    if slower.cost.noise < start.solution.cost.noise:
        attempt("a higher weight on error", best._replace(solution=slower))
    attempt("more positions and mirror images", best._replace(thorough=True))
    return best, steps
