"""Min-max calibration: the extremes over all runs, or the mean of each run's extremes."""

from ptqflow.core.ranges.request import Range, Request


def overall(request: Request) -> Range:
    return request.statistics.minimum, request.statistics.maximum


def mean_of_runs(request: Request) -> Range:
    statistics = request.statistics
    return statistics.sum_of_minima / statistics.runs, statistics.sum_of_maxima / statistics.runs
