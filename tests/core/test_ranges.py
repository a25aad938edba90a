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


@pytest.fixture(scope="module")
def tailed():
    return np.float32(np.random.default_rng(0).laplace(0, 1, (20, 20_000)))


def test_minmax_average_and_percentile_are_numpys(tailed):
    statistics = merged(tailed)
    assert choose_range(statistics, "minmax", BYTE) == (tailed.min(), tailed.max())
    assert choose_range(statistics, "average", BYTE) == pytest.approx(
        (tailed.min(1).mean(), tailed.max(1).mean())
    )
    assert choose_range(statistics, "percentile", BYTE, 99) == pytest.approx(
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
    qparams = BYTE.fit(*choose_range(merged([pixels]), "mse", BYTE))
    np.testing.assert_array_equal(qparams.fake_quantize(pixels), pixels)


def test_mse_clips_where_the_following_function_is_flat(tailed):
    silu = Use(lambda x: x / (1 + np.exp(-x)))
    low, high = choose_range(merged(tailed * 4), "mse", BYTE, use=silu)
    assert -9 < low < -3 and high > 30
