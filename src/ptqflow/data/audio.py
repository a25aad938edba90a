"""Read audio files at the model's sample rate, as waveforms or as Whisper's spectrograms."""

import contextlib
import dataclasses
import logging
import math
from pathlib import Path

import numpy as np
import scipy

from ptqflow.data.entries import Entry
from ptqflow.data.files.limits import MAX_SOUND_SECONDS, MAX_SOUND_VALUES
from ptqflow.data.model_config.audio import Extractor, read_extractor
from ptqflow.data.model_config.huggingface import PREPROCESSOR
from ptqflow.data.samples import Batch, Samples
from ptqflow.data.source import ReadContext, Source
from ptqflow.graph.signature import Port
from ptqflow.utils.errors import InputError, listing

log = logging.getLogger(__name__)

# The mask inputs of speech models and of audio codecs.
MASKS = ("attention_mask", "padding_mask")
# Added to the variance, as wav2vec2's feature extractor does.
MIN_VARIANCE = 1e-7


class AudioSource(Source):
    is_parallel = True

    def __init__(self, context: ReadContext) -> None:
        super().__init__(context)
        config, recipe = context.model_config, context.recipe
        self._extractor = extractor = read_extractor(config)
        self._port = _audio_port(context.ports, extractor)
        self._masks = [port for port in context.ports if port.name in MASKS]
        self._rate = (recipe and recipe.sample_rate) or extractor.sample_rate or 0
        if self._rate < 1:
            cure = (
                f"Put its {PREPROCESSOR} beside it, or set the recipe's sample_rate, such as 16000."
            )
            raise InputError(f"Nothing says at what sample rate {config} takes audio.\n{cure}")
        chosen = recipe.standardize if recipe else None
        self._standardizes = extractor.standardize if chosen is None else chosen
        if self._standardizes is None:
            cause = f"Nothing says whether {config} takes its audio normalized (do_normalize)"
            raise InputError(f"{cause}.\nAdd its {PREPROCESSOR}, or the recipe's standardize.")
        self._outputs_frames = bool(config.outputs) and len(config.outputs[0].shape or ()) == 3
        self._truncated = set[str]()

    def expand(self, entries: list[Entry], as_running_text: bool) -> list[Entry]:
        """Cut Whisper's long recordings into windows. A rest under half a window is left out."""
        if not (self._outputs_frames and (log_mel := self._extractor.log_mel)):
            return entries
        counts = (round(_seconds(entry.path) * self._rate / log_mel.length) for entry in entries)
        return [
            dataclasses.replace(entry, row=row) if count > 1 else entry
            for entry, count in zip(entries, counts, strict=True)
            for row in range(max(count, 1))
        ]

    def load(self, entry: Entry) -> Batch:
        waveform, shape = read_audio(entry.path, self._rate), self._port.shape or ("?", "?")
        extractor, label = self._extractor, entry.transformed_label(None)
        length = math.ceil(len(waveform) / extractor.stride) * extractor.stride + extractor.overlap
        length = shape[-1] if isinstance(shape[-1], int) else length
        length = extractor.log_mel.length if extractor.log_mel else length
        if len(waveform) > length:
            self._truncated.add(entry.name)
            # Drop the transcript, or the words that were cut off would count as errors.
            label = None if self._outputs_frames and isinstance(label, str) else label
        waveform = waveform[(entry.row or 0) * length :][:length]
        gap = (length - len(waveform), 0) if extractor.pads_left else (0, length - len(waveform))
        padded = np.pad(waveform, gap, constant_values=extractor.padding_value)
        mask = np.pad(np.ones(len(waveform), bool), gap)
        if self._standardizes:
            counted = mask if extractor.returns_mask or self._masks else slice(None)
            values = padded[counted]
            padded[counted] = (values - values.mean()) / np.sqrt(values.var() + MIN_VARIANCE)
        if log_mel := extractor.log_mel:
            feed = {self._port.name: log_mel.of(padded, self._rate)[None]}
            mask = mask[:: log_mel.hop][: length // log_mel.hop]
        else:
            feed = {self._port.name: _with_rank(padded, self._port)}
        feed |= {port.name: _with_rank(mask, port).astype(port.dtype) for port in self._masks}
        name = entry.name if entry.row is None else f"{entry.name}[{entry.row}]"
        return self.context.checked(feed, None, name, label)

    def conclude(self, samples: Samples) -> None:
        if self._truncated:
            log.warning(
                f"{len(self._truncated)} recordings are longer than input {self._port}, and are "
                f"cut: {listing(sorted(self._truncated), 3)}."
                + " Their transcripts are not scored."
                * self._outputs_frames
            )


def read_audio(path: Path, rate: int) -> np.ndarray:
    """Read a file as mono values from -1 to 1, resampled to `rate`."""
    import soundfile

    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as recording:
            file_rate, values = recording.samplerate, recording.frames * recording.channels
            if recording.frames > MAX_SOUND_SECONDS * file_rate or values > MAX_SOUND_VALUES:
                limit = f"{MAX_SOUND_SECONDS // 60} minutes or {MAX_SOUND_VALUES:,} values"
                raise InputError(f"{path} is over the limit of {limit}.\nCut it into utterances.")
            waveform = recording.read(dtype="float32", always_2d=True).mean(1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.\nCheck the path.") from error
    except soundfile.SoundFileError as error:
        cure = "Replace it with a WAV or FLAC file."
        raise InputError(f"{path} is damaged, or is not a recording.\n{cure}") from error
    if not len(waveform):
        raise InputError(f"{path} holds no sound.\nReplace it, or remove it.")
    common = math.gcd(rate, file_rate)
    return np.asarray(scipy.signal.resample_poly(waveform, rate // common, file_rate // common))


def _seconds(path: Path) -> float:
    """Return a recording's length, or 0 for a file that `read_audio` will refuse."""
    import soundfile

    with contextlib.suppress(OSError, soundfile.SoundFileError), path.open("rb") as file:
        if (seconds := float(soundfile.info(file).duration)) <= MAX_SOUND_SECONDS:
            return seconds
    return 0


def _with_rank(values: np.ndarray, port: Port) -> np.ndarray:
    return values.reshape(*[1] * (len(port.shape or "??") - 1), -1)


def _audio_port(ports: list[Port], extractor: Extractor) -> Port:
    """Find the input for audio. Refuse a spectrogram input that no config file describes."""
    port, *others = [port for port in ports if port.name not in MASKS] or ports
    axes = () if extractor.log_mel else (port.shape or ())[1:-1]
    between = [n for n in axes if isinstance(n, int) or not extractor.has_channels]
    if others or not port.dtype.startswith("float") or set(between) - {1}:
        cure = f"For spectrograms, add Whisper's {PREPROCESSOR}, or give arrays or a function."
        cause = f"Recordings are fed as one waveform, and the model takes {listing(ports)}"
        raise InputError(f"{cause}.\n{cure}")
    return port
