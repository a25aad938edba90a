"""How far other data goes beyond what calibration saw."""

import logging
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ptqflow.calibration.result import Calibration
from ptqflow.data.samples import Arrays, Samples
from ptqflow.runtime.observe import observe

log = logging.getLogger(__name__)

MAX_SAMPLES = 32
# A peak counts as outside from this far over the calibrated one, so that last bits decide nothing.
MARGIN = 1.001
# A sample is poor with ten times the median one's error. This share of poor ones is no accident,
# and they are blamed on the ranges if they typically peak this far over one.
POOR_DB, MANY_POOR, FAR = 10, 0.02, 1.25


class Overshoot(NamedTuple):
    # By batch: the share of the tensors whose peak is over any that calibration saw.
    shares: dict[int, float]
    figures: dict[str, Any]


def measure_overshoot(
    calibration: Calibration,
    tensors: Collection[str],
    samples: Samples,
    sqnrs_db: Sequence[float],
    worst: Collection[int],
) -> Overshoot:
    """On evenly spread batches, and on the `worst` ones. `sqnrs_db` has every batch's."""
    seen = {name: own for name, own in calibration.statistics.items() if name in tensors}
    if not seen:
        return Overshoot({}, {})
    peaks = {name: MARGIN * max(-own.minimum, own.maximum) for name, own in seen.items()}
    spread = samples.indices_of(samples.at_most(MAX_SAMPLES))
    indices = sorted({*spread, *worst})

    def overshoot(_: int, arrays: Arrays) -> tuple[float, float]:
        found = {n: np.abs(a).max(initial=0, where=np.isfinite(a)) for n, a in arrays.items()}
        outside = [name for name, peak in found.items() if float(peak) > peaks[name]]
        ratios = (float(found[name]) / peaks[name] for name in outside if peaks[name])
        return len(outside) / len(peaks), max(ratios, default=1.0)

    runs = observe(calibration.model, list(peaks), samples.select(indices), overshoot, "Ranges")
    results = dict(zip(indices, runs, strict=True))
    shares = {index: share for index, (share, _) in results.items()}
    typical = np.array([shares[index] for index in spread])
    # Among n runs of like data and one more, each is the highest equally often.
    expected = 1 / (max(own.runs for own in seen.values()) + 1)
    doubt = 2 * typical.std() / math.sqrt(len(typical))
    figures = {
        "outside_range_share": float(typical.mean()),
        "expected_outside_range_share": expected,
        "calibration_is_narrow": bool(typical.mean() - doubt > 2 * expected),
    }
    # Few tensors leave their range in such a sample, but they leave it far behind.
    is_poor = np.array(sqnrs_db) <= np.median(sqnrs_db) - POOR_DB
    ratios = [results[index][1] for index in worst if is_poor[index]]
    if len(ratios) > 1 and is_poor.mean() >= MANY_POOR and np.median(ratios) >= FAR:
        figures |= {"worst_samples_overshoot": float(np.median(ratios))}
        figures |= {"calibration_is_narrow": True}
    if figures["calibration_is_narrow"]:
        log.warning("%s", describe_ranges(figures))
    return Overshoot(shares, figures)


def describe_ranges(figures: dict[str, Any]) -> str:
    text = (
        f"On these samples {figures['outside_range_share']:.1%} of the tensors peak outside their "
        f"calibrated range; data like the calibration's would give up to "
        f"{figures['expected_outside_range_share']:.1%}."
    )
    if ratio := figures.get("worst_samples_overshoot"):
        text += f" The worst samples peak at {ratio:.1f} times a tensor's calibrated range."
    narrow = " So the calibration data is narrow: add samples like these to it."
    return text + narrow * bool(figures["calibration_is_narrow"])
