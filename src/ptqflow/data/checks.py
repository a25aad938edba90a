"""Warnings about data that runs without an error, and gives a wrong model or wrong figures."""

import logging

import numpy as np

from ptqflow.base.errors import InputError, listing
from ptqflow.data.samples import Samples

log = logging.getLogger(__name__)

FEW_SAMPLES = 16


def check_calibration(samples: Samples) -> None:
    if (count := len(set(samples.digests))) < FEW_SAMPLES:
        log.warning(
            "Only %d different calibration samples: ranges may be too narrow for other data. "
            "Give 100 or more.",
            count,
        )


def without_nan(samples: Samples, role: str) -> Samples:
    """Infinity stays, since masks use it."""
    spoiled = {
        index: batch.names
        for index, batch in enumerate(samples)
        if any(array.dtype.kind == "f" and np.isnan(array).any() for array in batch.feed.values())
    }
    names = [name for names in spoiled.values() for name in names]
    if len(spoiled) == len(samples):
        raise InputError(
            f"All {role} samples hold NaN: {listing(names, 3)}.\nCheck how they were made."
        )
    if names:
        log.warning(
            "Leaving out %d %s samples that hold NaN: %s.", len(names), role, listing(names, 3)
        )
    return samples.select(index for index in range(len(samples)) if index not in spoiled)


def check_overlap(fitted: Samples, evaluation: Samples, role: str) -> None:
    seen = set(fitted.digests)
    pairs = zip(evaluation.names, evaluation.digests, strict=True)
    shared = [name for name, digest in pairs if digest in seen]
    if shared:
        log.warning(
            "%d evaluation samples are also in the %s data, so the figures will flatter the "
            "model: %s. Keep the two apart.",
            len(shared),
            role,
            listing(shared, 3),
        )
