import functools
import operator

import numpy as np
import pytest

from ptqflow.core.statistics import TensorStatistics


def merged(parts):
    return functools.reduce(operator.add, map(TensorStatistics.of, parts))


def assert_same(derived, direct):
    assert vars(derived) | {"histogram": 0} == vars(direct) | {"histogram": 0}
    assert derived.histogram.exponent == direct.histogram.exponent
    assert np.array_equal(derived.histogram.counts, direct.histogram.counts)


@pytest.mark.parametrize("ceiling", [np.inf, 6.0, 0.25])
@pytest.mark.parametrize("seed", range(20))
def test_a_relus_statistics_follow_exactly_from_its_input(seed, ceiling):
    rng = np.random.default_rng(seed)
    x = np.float32(rng.normal(0, 1, 300_000 if seed == 0 else 500))
    x *= np.float32(np.where(x < 0, *10 ** rng.uniform(-12, 12, 2)))
    x[:3] = [(0, 0, -0.0), (np.inf, -np.inf, 0), (np.nan, 1, 1), (-1e30, 0, 1)][seed % 8 // 2]
    for tensor in (x, np.abs(x), -np.abs(x), x[:0]):
        wanted = map(TensorStatistics.of, (tensor, np.clip(tensor, 0, ceiling)))
        for pair in zip(TensorStatistics.around_relu(tensor, ceiling), wanted, strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("seed", range(10))
def test_a_concats_statistics_follow_exactly_from_its_inputs(seed):
    rng = np.random.default_rng(seed)
    parts = [np.float32(rng.normal(seed, 10 ** rng.uniform(-3, 3), size)) for size in (40, 0, 9)]
    parts += [np.float32([[0, 0], [np.nan], [-np.inf, 1]][seed % 3])]
    derived = TensorStatistics.joined(list(map(TensorStatistics.of, parts)))
    assert_same(derived, TensorStatistics.of(np.concatenate(parts)))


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
