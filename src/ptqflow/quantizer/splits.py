"""Split the calibration samples into those that fit the weights and those that score the model.

A stream is a long sequence of frames for a model that carries state, such as a speech denoiser.
"""

from typing import NamedTuple

from ptqflow.core.options import QuantizeOptions
from ptqflow.data.samples import Samples
from ptqflow.utils.errors import InputError

# Hold out only a few samples, since each one is lost for fitting the weights.
HELD_OUT_SHARE, MAX_HELD_OUT = 1 / 8, 8
# A stream's error takes many frames to build up, so more frames are held out.
MAX_HELD_OUT_FRAMES = 128


class Splits(NamedTuple):
    # The finished model is verified on these.
    held_out: Samples
    # Candidate plans are compared on these. By default they are the held-out samples.
    tuning: Samples
    # Refinement fits the weights to these. Effort `fast` has no refinement.
    fitting: Samples | None


def split(samples: Samples, tuning: Samples | None, options: QuantizeOptions) -> Splits:
    if tuning is not None:
        held_out, fitting = few_of(tuning), samples
    elif len(samples) < 2:
        if options.uses_tuning_data:
            raise InputError("Tuning needs samples of its own.\nGive more samples, or tuning data.")
        held_out = tuning = fitting = samples
    else:
        count = MAX_HELD_OUT_FRAMES if _is_stream(samples) else MAX_HELD_OUT
        share = min(HELD_OUT_SHARE, count / len(samples.names), options.tuning_share)
        held_out, fitting = samples.split(share, options.tuning_seed)
        tuning = held_out
        if options.has_budget:
            tuning, fitting = samples.split(options.tuning_share, options.tuning_seed)
    if not options.uses_tuning_data:
        tuning = _long_enough(held_out, samples)
    fitting = fitting.at_most(options.refine_samples)
    return Splits(held_out, tuning, None if options.effort == "fast" else fitting)


def few_of(samples: Samples) -> Samples:
    """Take a few evenly spaced samples, or the first frames of a stream."""
    if _is_stream(samples):
        return samples.select(range(min(len(samples), MAX_HELD_OUT_FRAMES)))
    return samples.at_most(MAX_HELD_OUT)


def count_independent(samples: Samples) -> int:
    """Count the independent samples. A run of consecutive frames counts as one sample."""
    if not _is_stream(samples):
        return len(samples.names)
    frames = [batch.frame for batch in samples]
    pairs = zip([None, *frames], frames, strict=False)
    return sum(not (frame and frame.follows(previous)) for previous, frame in pairs)


def _long_enough(held_out: Samples, samples: Samples) -> Samples:
    """If too few frames are held out, take the stream's first frames, even if used for fitting."""
    is_short = _is_stream(samples) and len(held_out) < MAX_HELD_OUT_FRAMES
    return max(held_out, few_of(samples), key=len) if is_short else held_out


def _is_stream(samples: Samples) -> bool:
    return samples.longest_sequence > MAX_HELD_OUT
