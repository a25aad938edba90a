"""Whisper's input features: the log-mel spectrogram of a waveform."""

import functools
from typing import NamedTuple

import numpy as np
import scipy

# The constants below are Whisper's own, and no config file states them.
MAX_HERTZ = 8000
MIN_POWER = 1e-10
# Powers more than this many decades below the recording's loudest are raised to that level.
DECADES = 8
# Slaney's mel scale is linear up to 1000 Hz, which is 15 mels. Then 27 mels span a factor of 6.4.
KNEE_HERTZ, KNEE_MELS, LOG_STEP = 1000, 15, np.log(6.4) / 27


class LogMel(NamedTuple):
    bins: int
    # The lengths, in samples, of a frame, of the step between frames, and of the whole waveform.
    window: int
    hop: int
    length: int

    def of(self, waveform: np.ndarray, rate: int) -> np.ndarray:
        """Return the features as bins x frames, with values of about -1 to 1."""
        centred = np.pad(waveform, self.window // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, self.window)[:: self.hop][:-1]
        spectra = np.fft.rfft(frames * scipy.signal.get_window("hann", self.window))
        powers = _mel_filters(self.bins, self.window, rate) @ np.abs(spectra.T) ** 2
        logs = np.log10(np.maximum(powers, MIN_POWER))
        return np.asarray((np.maximum(logs, logs.max() - DECADES) + 4) / 4, np.float32)


@functools.cache
def _mel_filters(bins: int, window: int, rate: int) -> np.ndarray:
    """Make triangular filters of equal area, evenly spaced in mels, as bins x frequencies."""
    mels = np.linspace(0, KNEE_MELS + np.log(MAX_HERTZ / KNEE_HERTZ) / LOG_STEP, bins + 2)
    ratios = np.where(mels < KNEE_MELS, mels / KNEE_MELS, np.exp(LOG_STEP * (mels - KNEE_MELS)))
    edges, hertz = KNEE_HERTZ * ratios, np.linspace(0, rate // 2, window // 2 + 1)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(hertz, c, [0, 2 / (c[2] - c[0]), 0]) for c in corners])
