"""Which inputs are timed, and how timings are summarized. Nothing here reads a clock."""

import numpy as np
import pytest

from ptqflow.data.samples import Batch, Samples
from ptqflow.evaluation import speed


def test_latency_is_timed_on_typical_sizes_and_not_on_the_first():
    lengths = [1, *range(10, 29)]
    varied = Samples.write(Batch({"x": np.zeros((1, n))}, ["a"], [None]) for n in lengths)
    assert [feed["x"].size for feed in speed.typical_feeds(varied)] == [19, 15, 23, 11, 27]
    alike = Samples.write(Batch({"x": np.full((1, 8), n)}, ["a"], [None]) for n in range(40))
    assert len(speed.typical_feeds(alike)) == 1


def test_a_timing_is_noisy_if_its_runs_scatter_but_not_if_its_shapes_differ():
    steady = speed.latency_figures([[2, 1], [30, 10]] * 20, ["1x8", "1x80"] * 20)
    assert not steady["latency_is_noisy"]
    assert steady["latency_shapes"] == [
        {"shape": "1x8", "speedup": 2},
        {"shape": "1x80", "speedup": 3},
    ]
    noisy = speed.latency_figures([[2, 1], [30, 10]] * 20, ["1x8"] * 40)
    assert noisy["latency_is_noisy"] and (noisy["speedup_low"], noisy["speedup_high"]) == (2, 3)


@pytest.mark.parametrize(("runs", "interval"), [(1, (1, 1)), (5, (1, 5)), (100, (40, 61))])
def test_the_speedups_interval_is_the_medians_or_else_the_whole_range(runs, interval):
    """Tables of the sign test give ranks 40 and 61 for 100 values."""
    figures = speed.latency_figures([[rank, 1] for rank in range(1, runs + 1)])
    assert (figures["speedup_low"], figures["speedup_high"]) == pytest.approx(interval)
