import functools
import operator

import numpy as np
import pytest

from ptqflow.core.quant_params import Scheme
from ptqflow.core.ranges import choose_range
from ptqflow.core.ranges.request import Use
from ptqflow.core.statistics import TensorStatistics

BYTE = Scheme("uint8", symmetric=False)


def merged(parts):
    return functools.reduce(operator.add, map(TensorStatistics.of, parts))


def assert_same(given, direct):
    assert vars(given) | {"histogram": 0} == vars(direct) | {"histogram": 0}
    assert given.histogram.exponent == direct.histogram.exponent
    assert np.array_equal(given.histogram.counts, direct.histogram.counts)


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
    given = TensorStatistics.joined(list(map(TensorStatistics.of, parts)))
    assert_same(given, TensorStatistics.of(np.concatenate(parts)))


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
    seen = TensorStatistics.of(np.float32([0, -0.0, np.nan, -np.inf, 2, np.finfo(np.float32).min]))
    assert (seen.zeros, seen.non_finite, seen.histogram.counts.sum(), seen.maximum) == (2, 2, 2, 2)


@pytest.fixture(scope="module")
def tailed():
    return np.float32(np.random.default_rng(0).laplace(0, 1, (20, 20_000)))


def test_minmax_average_and_percentile_are_numpys(tailed):
    seen = merged(tailed)
    assert choose_range(seen, "minmax", BYTE) == (tailed.min(), tailed.max())
    assert choose_range(seen, "average", BYTE) == pytest.approx(
        (tailed.min(1).mean(), tailed.max(1).mean())
    )
    assert choose_range(seen, "percentile", BYTE, 99) == pytest.approx(
        np.percentile(tailed, [1, 99]), abs=0.01
    )


def test_entropy_cuts_off_a_far_outlier(tailed):
    low, high = choose_range(merged([*tailed, np.float32([100])]), "entropy", BYTE)
    assert -15 < low < -5 and 5 < high < 30


def test_mse_rounds_better_than_minmax(tailed):
    def error(method):
        return np.square(
            BYTE.fit(*choose_range(merged(tailed), method, BYTE)).fake_quantize(tailed) - tailed
        ).mean()

    assert error("mse") < 0.9 * error("minmax")


def test_mse_keeps_pixels_exact():
    pixels = np.float32(np.minimum(np.random.default_rng(0).exponential(20, 500_000).round(), 255))
    pixels[0] = 255
    grid = BYTE.fit(*choose_range(merged([pixels]), "mse", BYTE))
    np.testing.assert_array_equal(grid.fake_quantize(pixels), pixels)


def test_mse_spends_no_codes_where_the_response_is_flat(tailed):
    silu = Use(lambda x: x / (1 + np.exp(-x)))
    low, high = choose_range(merged(tailed * 4), "mse", BYTE, use=silu)
    assert -9 < low < -3 and high > 30
