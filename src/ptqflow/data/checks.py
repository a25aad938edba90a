"""Catch data that would run without an error but give a wrong model or wrong figures."""

import logging
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ptqflow.data.samples import Arrays, Batch, Samples
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

# Warn below this number of distinct samples, since their ranges are unlikely to cover new data.
FEW_SAMPLES = 16
# The most broken files that one message lists, so that it does not flood the terminal.
MAX_LISTED = 200


def report_broken(broken: list[InputError], total: int, skip: bool) -> None:
    """Refuse all unusable files in one message, or with `skip` only warn of them."""
    if not broken:
        return
    causes = [str(error).partition("\n")[0] for error in broken]
    cure = str(broken[0]).partition("\n")[2]
    if len(broken) == total:
        others = f" None of the other {total - 1} can be used either." if total > 1 else ""
        raise InputError(f"{causes[0]}{others}\n{cure}")
    lines = "".join(f"\n  {cause}" for cause in causes[:MAX_LISTED])
    lines += f"\n  and {len(causes) - MAX_LISTED} more" if len(causes) > MAX_LISTED else ""
    if not skip:
        cure += " To go on without them, set skip_broken to true."
        raise InputError(f"{len(broken)} of {total} samples cannot be used:{lines}\n{cure}")
    log.warning("Skipping %d of %d samples:%s", len(broken), total, lines)


def check_calibration(samples: Samples) -> None:
    if (count := len(set(samples.digests))) < FEW_SAMPLES:
        cause = f"Only {count} different calibration samples"
        log.warning("%s: ranges may be too narrow for other data. Give 100 or more.", cause)


def holds_nan(arrays: Arrays) -> bool:
    floats = (a for a in arrays.values() if isinstance(a, np.ndarray) and a.dtype.kind == "f")
    return any(np.isnan(array).any() for array in floats)


def without_nan(
    samples: Iterable[Batch], role: str, accepts_nan: Callable[[Batch], bool]
) -> Iterator[Batch]:
    """Drop samples with a NaN that spreads to the outputs. Infinities stay: masks contain them."""
    dropped, is_any_left = [], False
    for sample in samples:
        if holds_nan(sample.feed) and not accepts_nan(sample):
            dropped += sample.names
        else:
            is_any_left = True
            yield sample
    names = listing(dropped, 3)
    if dropped and not is_any_left:
        raise InputError(f"All {role} samples hold NaN: {names}.\nCheck how they were made.")
    if dropped:
        log.warning("Leaving out %d %s samples that hold NaN: %s.", len(dropped), role, names)


def without_overlap(evaluation: Samples, fitted: Samples, role: str) -> Samples:
    """Drop the evaluation samples that the model was fitted to, which would inflate its score."""
    unseen = evaluation.apart_from(fitted)
    if not unseen:
        raise InputError(
            f"All evaluation samples are in the {role} data too, or in a batch with one that is, "
            "so they would prove nothing.\nGive evaluation data that has none of them. With no "
            "evaluation data, the calibration data is split in two: remove its duplicates."
        )
    if count := len(evaluation.names) - len(unseen.names):
        log.warning("Leaving out %d evaluation sample(s) that the %s data has too.", count, role)
    return unseen
