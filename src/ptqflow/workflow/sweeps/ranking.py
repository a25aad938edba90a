"""Which of a sweep's points are worth choosing, and which differences are noise."""

import functools
import math
import statistics
from dataclasses import dataclass

import numpy as np

from ptqflow.tasks.intervals import Z_95, paired_interval
from ptqflow.tasks.metrics import Metric, judged_score
from ptqflow.workflow.results.machine import timed_here
from ptqflow.workflow.sweeps.sweep import Point

MIN_LATENCY_NOISE = 0.03
MIN_SIZE_STEP = 0.01
SQNR = Metric("sqnr_db", "SQNR", "dB", "dB")


@dataclass(frozen=True)
class Ranking:
    """Of evaluated points."""

    points: list[Point]

    @functools.cached_property
    def metric(self) -> Metric:
        metrics = {(score := judged_score(point.figures)) and score.metric for point in self.points}
        return (metrics.pop() if len(metrics) == 1 else None) or SQNR

    @functools.cached_property
    def local(self) -> list[Point]:
        """Times from other kinds of machine say nothing about these."""
        return [point for point in self.points if timed_here(point.figures)]

    @property
    def latency_noise(self) -> float:
        """As a share: how unsure the least sure speed-up is."""
        timed = (point.figures for point in self.local if "speedup_low" in point.figures)
        widths = ((own["speedup_high"] - own["speedup_low"]) / own["speedup"] for own in timed)
        return float(max([MIN_LATENCY_NOISE, *widths]))

    def latency(self, point: Point) -> float:
        """From the paired speed-up, since a point's own milliseconds follow the machine's load."""
        if point not in self.local:
            return float(point.figures["latency_ms"])
        return self._float_latencies[_timed_as(point)] / float(point.figures["speedup"])

    def float_latency(self, point: Point) -> float:
        own = point.figures["float_latency_ms"]
        return self._float_latencies[_timed_as(point)] if point in self.local else float(own)

    @functools.cached_property
    def _float_latencies(self) -> dict[object, float]:
        times: dict[object, list[float]] = {}
        for point in self.local:
            times.setdefault(_timed_as(point), []).append(point.figures["float_latency_ms"])
        return {key: statistics.median_low(own) for key, own in times.items()}

    def accuracy(self, point: Point) -> tuple[float, float]:
        """Higher is better. The SQNR breaks ties."""
        return self.metric.sign * point.figures[self.metric.key], point.figures["sqnr_db"]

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
                self.latency(b) - self.latency(a) if native else 0,
                sizes if abs(sizes) > MIN_SIZE_STEP else 0,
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
                found += [self.metric.key] if low <= 0 <= high else []
            draws = [p.samples.get("draws") or () for p in (point, best)]
            if all(draws) and len(draws[0]) == len(draws[1]):
                low, high = np.nanpercentile(np.subtract(*np.array(draws, float)), [2.5, 97.5])
                found += [self.metric.key] if low <= 0 <= high else []
            if point.subject == best.subject and len(errors[0]) == len(errors[1]) > 1:
                gaps = np.subtract(*errors) / (np.max(errors) or 1)
                margin = Z_95 * gaps.std(ddof=1) / math.sqrt(len(gaps))
                found += ["sqnr_db"] if abs(gaps.mean()) <= margin else []
        if point in self.local and best in self.local:
            fast, slow = sorted(map(self.latency, (point, best)))
            found += ["latency_ms"] if slow / fast - 1 <= self.latency_noise else []
        return found


def _timed_as(point: Point) -> object:
    """Equal for points whose float models were timed alike."""
    runtime = point.figures.get("runtime", {})
    timer = runtime.get("name") if runtime.get("kind") == "runtime" else None
    return point.subject, point.figures["threads"], timer
