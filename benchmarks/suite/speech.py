"""Samples for the speech models. espeak-ng turns generated sentences into audio or phonemes."""

import io
import json
import random
import wave
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import get_window, resample

from benchmarks.suite.making import Sources, run
from benchmarks.suite.samples import CALIBRATION_COUNT, Feed, Samples, fingerprint, session
from benchmarks.suite.sentences import sentences

RATE = 16000
SILERO_HOP, SILERO_WINDOW = 512, 576
WHISPER_HOP, WHISPER_WINDOW, WHISPER_FRAMES = 160, 400, 3000


def recordings(texts: list[str]) -> list[bytes]:
    rng, voices = random.Random(0), ["en-us", "en-gb", "en-us+m3", "en-us+f3"]
    styles = [("-v", rng.choice(voices), "-s", str(rng.randint(145, 175))) for _ in texts]
    return [
        run("espeak-ng", "--stdout", *style, text)
        for style, text in zip(styles, texts, strict=True)
    ]


def waveform(recording: bytes) -> np.ndarray:
    with wave.open(io.BytesIO(recording)) as file:
        audio = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        return np.float32(resample(audio, len(audio) * RATE // file.getframerate()))


def for_wav2vec2(folder: Path, sources: Sources, count: int) -> Samples:
    """Normalized waveforms. Each label holds the sentence and the model's CTC alphabet."""
    texts = sentences(CALIBRATION_COUNT + count)
    spoken = recordings(texts)
    feeds = [{"input_values": (x - x.mean())[None] / x.std()} for x in map(waveform, spoken)]
    vocabulary = json.loads((folder / "vocab.json").read_text())
    truth = [(text, sorted(vocabulary, key=vocabulary.get)) for text in texts[-count:]]
    return Samples(feeds[:-count], feeds[-count:], truth, fingerprint(spoken))


def for_whisper(folder: Path, sources: Sources, count: int) -> Samples:
    """Log-mel spectrograms of four sentences each, padded to 30 s."""
    filters = np.load(folder / "mel_filters.npy")
    spoken = recordings(sentences(4 * (CALIBRATION_COUNT + count)))

    def feed(part: list[bytes]) -> Feed:
        audio = np.concatenate([*map(waveform, part), np.zeros(WHISPER_FRAMES * WHISPER_HOP)])
        padded = np.pad(audio, WHISPER_WINDOW // 2, "reflect")
        frames = sliding_window_view(padded, WHISPER_WINDOW)[::WHISPER_HOP][:WHISPER_FRAMES]
        power = np.abs(np.fft.rfft(frames * get_window("hann", WHISPER_WINDOW))) ** 2
        mel = np.log10(np.maximum(power @ filters, 1e-10))
        scaled = (np.maximum(mel, mel.max() - 8) + 4) / 4
        return {"input_features": np.ascontiguousarray(scaled.T[None], np.float32)}

    feeds = [feed(spoken[at : at + 4]) for at in range(0, len(spoken), 4)]
    return Samples(feeds[:-count], feeds[-count:], [None] * count, fingerprint(spoken))


def for_silero(folder: Path, sources: Sources, count: int) -> Samples:
    """Frames of speech padded with silence. The float model supplies each `state` input."""
    model, spoken = session(folder / "model.onnx"), recordings(sentences(2 + count))

    def frames(part: list[bytes]) -> tuple[list[Feed], list[bool]]:
        feeds, is_speech, state = [], [], np.zeros((2, 1, 128), np.float32)
        for recording in part:
            audio = np.pad(waveform(recording), RATE // 2)
            first, last = np.flatnonzero(abs(audio) > 0.01)[[0, -1]]
            for at in range(0, len(audio) - SILERO_WINDOW, SILERO_HOP):
                window = audio[None, at : at + SILERO_WINDOW]
                feeds.append({"input": window, "state": state, "sr": np.array(RATE)})
                is_speech.append(first <= at + SILERO_WINDOW // 2 <= last)
                state = model.run(None, feeds[-1])[1]
        return feeds, is_speech

    return Samples(frames(spoken[:2])[0], *frames(spoken[2:]), fingerprint(spoken))


def for_piper(folder: Path, sources: Sources, count: int) -> Samples:
    """Phoneme ids. `scales` turns Piper's random noise off, so that two runs can be compared."""
    id_map = json.loads((folder / "config.json").read_text(encoding="utf-8"))["phoneme_id_map"]
    texts = sentences(CALIBRATION_COUNT // 2 + count)
    ipa = [run("espeak-ng", "-q", "--ipa", "-v", "en-us", text).strip() for text in texts]

    def feed(phonemes: bytes) -> Feed:
        known = [phoneme for phoneme in phonemes.decode() if phoneme in id_map]
        ids = [id_map[symbol][0] for symbol in "_".join(["^", *known, "$"])]
        return {
            "input": np.int64([ids]),
            "input_lengths": np.int64([len(ids)]),
            "scales": np.float32([0, 1, 0]),
        }

    feeds = [feed(phonemes) for phonemes in ipa]
    return Samples(feeds[:-count], feeds[-count:], texts[-count:], fingerprint(ipa))
