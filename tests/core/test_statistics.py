import functools
import operator

import numpy as np
import pytest

from ptqflow.core.statistics import TensorStatistics


def merged(parts):
    return functools.reduce(operator.add, map(TensorStatistics.of, parts))


@pytest.mark.parametrize("seed", range(10))
def test_statistics_merge_exactly_in_any_order(seed):
    rng = np.random.default_rng(seed)
    parts = [np.float32(rng.normal(0, 10 ** rng.uniform(-3, 3), 500)) for _ in range(6)]
    parts += [np.zeros(7, np.float32), np.maximum(parts[0], 0)]
    whole = TensorStatistics.of(np.concatenate(parts))
    expected, _ = np.histogram([x for x in np.concatenate(parts) if x], whole.histogram.edges)
    np.testing.assert_array_equal(whole.histogram.counts, expected)
    for order in (parts, parts[::-1]):
        total = merged(order)
        np.testing.assert_array_equal(total.histogram.counts, expected)
        assert (total.minimum, total.maximum, total.zeros) == (
            whole.minimum,
            whole.maximum,
            whole.zeros,
        )


def test_zeros_and_non_finite_values_are_counted_apart():
    statistics = TensorStatistics.of(
        np.float32([0, -0.0, np.nan, -np.inf, 2, np.finfo(np.float32).min])
    )
    assert (
        statistics.zeros,
        statistics.non_finite,
        statistics.histogram.counts.sum(),
        statistics.maximum,
    ) == (2, 2, 2, 2)
