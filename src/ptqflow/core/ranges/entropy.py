"""The threshold whose grid is nearest to the clipped values in Kullback-Leibler divergence.

It follows Migacz 2017, "8-bit inference with TensorRT".
"""

import numpy as np

from ptqflow.core.ranges.request import FRACTIONS, Range, Request


def least_divergence(request: Request) -> Range:
    statistics, scheme = request.statistics, request.scheme
    x, count = statistics.occupied()
    bin_width = float(np.diff(statistics.histogram.edges[:2])[0])
    best, least = (statistics.minimum, statistics.maximum), np.inf
    for threshold in max(-statistics.minimum, statistics.maximum) * FRACTIONS:
        low, high = max(statistics.minimum, -threshold), min(statistics.maximum, threshold)
        start, stop = np.searchsorted(x, low), np.searchsorted(x, high, side="right")
        qparams = scheme.fit(low, high)
        # A grid finer than the histogram would look lossless, whatever it clips.
        if stop <= start or qparams.scale < bin_width:
            break
        kept = count[start:stop]
        clipped = kept.copy()
        clipped[0] += count[:start].sum()
        clipped[-1] += count[stop:].sum()
        cell = np.unique(qparams.quantize(x[start:stop]), return_inverse=True)[1]
        coarse = (np.bincount(cell, kept) / np.bincount(cell))[cell]
        divergence = np.sum(clipped * np.log(clipped / coarse))
        if divergence < least:
            best, least = (float(low), float(high)), divergence
    return best
