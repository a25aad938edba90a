"""How far other data goes beyond what calibration saw."""

import logging
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ptqflow.calibration.result import Calibration
from ptqflow.data.samples import Arrays, Samples
from ptqflow.runtime.observe import observe

log = logging.getLogger(__name__)

MOST_SAMPLES = 32
# A peak counts as outside from this far over the calibrated one, so that last bits decide nothing.
MARGIN = 1.001


class Overshoot(NamedTuple):
    # By batch: the share of the tensors whose peak is over any that calibration saw.
    shares: dict[int, float]
    figures: dict[str, Any]


def measure_overshoot(
    calibration: Calibration, tensors: Collection[str], samples: Samples, chosen: Collection[int]
) -> Overshoot:
    """On evenly spread batches for the figures, and also on the `chosen` ones."""
    seen = {name: own for name, own in calibration.statistics.items() if name in tensors}
    if not seen:
        return Overshoot({}, {})
    peaks = {name: MARGIN * max(-own.minimum, own.maximum) for name, own in seen.items()}
    spread = samples.indices_of(samples.at_most(MOST_SAMPLES))
    indices = sorted({*spread, *chosen})

    def share(_: int, arrays: Arrays) -> float:
        finite = (
            np.abs(a).max(initial=0, where=np.isfinite(a)) > peaks[n] for n, a in arrays.items()
        )
        return sum(map(bool, finite)) / len(peaks)

    runs = observe(calibration.model, list(peaks), samples.select(indices), share, "Ranges")
    shares = dict(zip(indices, runs, strict=True))
    typical = np.array([shares[index] for index in spread])
    # Among n runs of like data and one more, each is the highest equally often.
    expected = 1 / (max(own.runs for own in seen.values()) + 1)
    doubt = 2 * typical.std() / math.sqrt(len(typical))
    figures = {
        "outside_range_share": float(typical.mean()),
        "expected_outside_range_share": expected,
        "calibration_is_narrow": bool(typical.mean() - doubt > 2 * expected),
    }
    if figures["calibration_is_narrow"]:
        log.warning("%s", describe_ranges(figures))
    return Overshoot(shares, figures)


def describe_ranges(figures: dict[str, Any]) -> str:
    text = (
        f"On these samples {figures['outside_range_share']:.1%} of the tensors peak outside their "
        f"calibrated range; data like the calibration's would give up to "
        f"{figures['expected_outside_range_share']:.1%}."
    )
    narrow = " So the calibration data is narrow: add samples like these to it."
    return text + narrow * bool(figures["calibration_is_narrow"])
