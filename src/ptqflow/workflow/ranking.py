"""Which of a sweep's points are worth choosing, and which differences are noise."""

import math
from dataclasses import dataclass

import numpy as np

from ptqflow.evaluation.classification import Z_95, paired_interval
from ptqflow.evaluation.report import task_metric
from ptqflow.runtime import host
from ptqflow.workflow.sweep import Point

LEAST_LATENCY_NOISE = 0.03
LEAST_SIZE_STEP = 0.01


@dataclass(frozen=True)
class Ranking:
    """Of evaluated points."""

    points: list[Point]

    @property
    def metric(self) -> str:
        metrics = {task_metric(point.figures) for point in self.points}
        return (metrics.pop() if len(metrics) == 1 else None) or "sqnr_db"

    @property
    def local(self) -> list[Point]:
        """Times from other machines say nothing about these."""
        return [point for point in self.points if point.figures["host"] == host.name()]

    @property
    def latency_noise(self) -> float:
        """The float model is timed at every point, so its spread is the machine's."""
        times: dict[object, list[float]] = {}
        for point in self.local:
            same = point.subject, point.figures["threads"]
            times.setdefault(same, []).append(point.figures["float_latency_ms"])
        return max([LEAST_LATENCY_NOISE, *(max(ms) / min(ms) - 1 for ms in times.values())])

    def accuracy(self, point: Point) -> tuple[float, float]:
        """The SQNR breaks ties."""
        return point.figures[self.metric], point.figures["sqnr_db"]

    def front(self) -> list[Point]:
        """The local points that no other beats in accuracy, latency and size at once.

        Points for other hardware count only if there are no others, and then without their times.
        """
        native = [point for point in self.local if not point.figures["latency_is_host_only"]]
        ranked = native or self.local

        def beats(a: Point, b: Point) -> bool:
            sizes = b.figures["size_mb"] / a.figures["size_mb"] - 1
            gains = (
                (self.accuracy(a) > self.accuracy(b)) - (self.accuracy(a) < self.accuracy(b)),
                b.figures["latency_ms"] - a.figures["latency_ms"] if native else 0,
                sizes if abs(sizes) > LEAST_SIZE_STEP else 0,
            )
            return bool(min(gains) >= 0 and max(gains) > 0)

        return [b for b in ranked if not any(beats(a, b) for a in ranked)]

    def within_noise(self, point: Point, best: Point) -> list[str]:
        """The figures in which a point cannot be told from `best`, by paired 95% intervals."""
        found = []
        if point.hashes["evaluation"] == best.hashes["evaluation"]:
            hits, errors = ([p.samples[key] for p in (point, best)] for key in ("hits", "errors"))
            if all(hits) and len(hits[0]) == len(hits[1]):
                low, high = paired_interval(*(np.array(list(text)) == "1" for text in hits))
                found += ["top1"] if low <= 0 <= high else []
            if point.subject == best.subject and len(errors[0]) == len(errors[1]) > 1:
                gaps = np.subtract(*errors) / (np.max(errors) or 1)
                margin = Z_95 * gaps.std(ddof=1) / math.sqrt(len(gaps))
                found += ["sqnr_db"] if abs(gaps.mean()) <= margin else []
        if point in self.local and best in self.local:
            fast, slow = sorted(p.figures["latency_ms"] for p in (point, best))
            found += ["latency_ms"] if slow / fast - 1 <= self.latency_noise else []
        return found
