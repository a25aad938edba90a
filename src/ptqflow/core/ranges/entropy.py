"""Entropy calibration (Migacz, "8-bit Inference with TensorRT", 2017).

It chooses the clipping threshold with the least KL(P || Q) = sum(P log(P / Q)). P is the histogram
with the clipped counts added to its end bins. Q has only the counts within the threshold, spread
evenly over the non-empty bins that share a quantized value.
"""

import numpy as np

from ptqflow.core.ranges.request import FRACTIONS, Range, Request


def min_divergence(request: Request) -> Range:
    statistics, scheme = request.statistics, request.scheme
    x, counts = statistics.occupied()
    bin_width = float(np.diff(statistics.histogram.edges[:2])[0])
    best, best_divergence = (statistics.minimum, statistics.maximum), np.inf
    for threshold in max(-statistics.minimum, statistics.maximum) * FRACTIONS:
        low, high = max(statistics.minimum, -threshold), min(statistics.maximum, threshold)
        start, stop = np.searchsorted(x, low), np.searchsorted(x, high, side="right")
        qparams = scheme.fit(low, high)
        # A scale finer than the histogram's bins would look lossless, however much it clips.
        if stop <= start or qparams.scale < bin_width:
            break
        P = counts[start:stop].copy()
        P[0] += counts[:start].sum()
        P[-1] += counts[stop:].sum()
        level = np.unique(qparams.quantize(x[start:stop]), return_inverse=True)[1]
        Q = (np.bincount(level, counts[start:stop]) / np.bincount(level))[level]
        divergence = np.sum(P * np.log(P / Q))
        if divergence < best_divergence:
            best, best_divergence = (float(low), float(high)), divergence
    return best
