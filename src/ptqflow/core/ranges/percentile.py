"""Percentile calibration: clip at most (100 - percentile)% of the non-zero values at each end."""

import numpy as np

from ptqflow.core.ranges.request import Range, Request


def without_tails(request: Request) -> Range:
    statistics, percentile = request.statistics, request.percentile
    counts, edges = statistics.histogram.counts, statistics.histogram.edges
    tail = counts.sum() * (1 - percentile / 100)
    low = edges[np.searchsorted(np.cumsum(counts), tail, side="right")]
    high = edges[::-1][np.searchsorted(np.cumsum(counts[::-1]), tail, side="right")]
    return max(float(low), statistics.minimum), min(float(high), statistics.maximum)
