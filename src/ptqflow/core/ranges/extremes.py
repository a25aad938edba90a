"""Ranges from a tensor's extremes."""

from ptqflow.core.ranges.request import Range, Request


def overall(request: Request) -> Range:
    return request.statistics.minimum, request.statistics.maximum


def mean_of_runs(request: Request) -> Range:
    seen = request.statistics
    return seen.sum_of_minima / seen.runs, seen.sum_of_maxima / seen.runs
