"""Recordings, as waveforms at the model's sample rate."""

import logging
import math
from pathlib import Path

import numpy as np
import scipy

from ptqflow.base.errors import InputError, listing
from ptqflow.data.card.huggingface import PROCESSOR, sound_fields
from ptqflow.data.entries import Entry
from ptqflow.data.limits import MOST_SOUND_SECONDS, MOST_SOUND_VALUES
from ptqflow.data.samples import Batch, Samples
from ptqflow.data.source import Intake, Source
from ptqflow.graph.signature import Port

log = logging.getLogger(__name__)

MASK = "attention_mask"
# As in wav2vec2's feature extractor.
LEAST_VARIANCE = 1e-7


class SoundSource(Source):
    is_parallel = True

    def __init__(self, intake: Intake) -> None:
        super().__init__(intake)
        self._port, recipe = _waveform_port(intake.ports), intake.recipe
        stated = sound_fields(intake.card)
        self._rate = (recipe and recipe.sample_rate) or stated["sample_rate"]
        if not isinstance(self._rate, int) or self._rate < 1:
            raise InputError(
                f"Nothing says at what sample rate {intake.card} takes its sound.\n"
                f"Put its {PROCESSOR} beside it, or set the recipe's sample_rate, such as 16000."
            )
        chosen = recipe.standardize if recipe else None
        self._standardizes = stated["standardize"] if chosen is None else chosen
        self._cut: list[str] = []

    def load(self, entry: Entry) -> Batch:
        sound, shape = read_sound(entry.path, self._rate), self._port.shape or ("?", "?")
        length = shape[-1] if isinstance(shape[-1], int) else len(sound)
        if len(sound) > length:
            self._cut.append(entry.name)
        sound = sound[:length]
        if self._standardizes:
            sound = (sound - sound.mean()) / np.sqrt(sound.var() + LEAST_VARIANCE)
        padded = np.pad(sound, (0, length - len(sound))).reshape(*[1] * (len(shape) - 1), -1)
        feed = {self._port.name: padded, MASK: (np.arange(length) < len(sound))[None]}
        return self.intake.checked(feed, None, entry.name, entry.placed_label(None))

    def conclude(self, samples: Samples) -> None:
        if self._cut:
            log.warning(
                "%d recordings are longer than input %s, and are cut: %s.",
                len(self._cut),
                self._port,
                listing(sorted(self._cut), 3),
            )


def read_sound(path: Path, rate: int) -> np.ndarray:
    """The mean of its channels, from -1 to 1."""
    import soundfile

    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as recording:
            own_rate, values = recording.samplerate, recording.frames * recording.channels
            if recording.frames > MOST_SOUND_SECONDS * own_rate or values > MOST_SOUND_VALUES:
                raise InputError(
                    f"{path} is over the limit of {MOST_SOUND_SECONDS // 60} minutes or "
                    f"{MOST_SOUND_VALUES:,} values.\nCut it into utterances."
                )
            sound = recording.read(dtype="float32", always_2d=True).mean(1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.\nCheck the path.") from error
    except soundfile.SoundFileError as error:
        raise InputError(
            f"{path} is damaged, or no recording.\nReplace it with a WAV or FLAC file."
        ) from error
    if not len(sound):
        raise InputError(f"{path} holds no sound.\nReplace it, or remove it.")
    common = math.gcd(rate, own_rate)
    return np.asarray(scipy.signal.resample_poly(sound, rate // common, own_rate // common))


def _waveform_port(ports: list[Port]) -> Port:
    port, *others = [port for port in ports if port.name != MASK] or ports
    between = (port.shape or ())[1:-1]
    if others or not port.dtype.startswith("float") or set(between) - {1}:
        raise InputError(
            f"Recordings are fed as one waveform, and the model takes {listing(ports)}.\n"
            "For spectrograms or frames, give arrays, or a preprocess.function."
        )
    return port
