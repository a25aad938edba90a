import numpy as np
import pytest
import soundfile
from nets import Net
from scoring import evaluated, saved, scored, tone_model, tones

import ptqflow
from ptqflow.tasks.classification import Classification

SPOKEN = ["ab cab", "baa", "a b c", "cc ab"]


@pytest.fixture
def table(tmp_path):
    """Of its 8 words, the last is not the one that is spoken."""
    formats = ("wav", 16000, 1), ("flac", 44100, 2), ("WAV", 8000, 1), ("wav", 48000, 2)
    lines = ["file,transcript"]
    for text, written, (suffix, rate, channels) in zip(
        SPOKEN, ["Ab, cab!", *SPOKEN[1:3], "cc ba"], formats, strict=True
    ):
        soundfile.write(
            tmp_path / f"{text}.{suffix}", np.tile(tones(text, rate)[:, None], channels), rate
        )
        lines.append(f'{text}.{suffix},"{written}"')
    (tmp_path / "speech.csv").write_text("\n".join(lines))
    return tmp_path / "speech.csv"


def test_recordings_of_any_rate_give_a_word_error_rate(table, tmp_path):
    figures = evaluated(tone_model(tmp_path / "model"), table)
    assert figures["float_wer"] == figures["wer"] == 12.5 and figures["transcript_agreement"] == 100


def test_speakers_folders_are_no_transcripts(tmp_path):
    for speaker in "anna", "bob":
        (tmp_path / "sounds" / speaker).mkdir(parents=True)
        soundfile.write(tmp_path / f"sounds/{speaker}/0.wav", tones("ab"), 16000)
    figures = evaluated(tone_model(tmp_path / "model"), tmp_path / "sounds")
    assert "wer" not in figures and figures["transcript_agreement"] == 100


def test_a_budget_on_the_error_rate_is_met(table, tmp_path):
    model = tone_model(tmp_path / "model")
    tuning = ptqflow.quantize(model, table, tuning=table, budget_drop=0).summary["tuning"]
    assert tuning["meets_budget"] and tuning["drop"] == 0


@pytest.mark.parametrize("as_arrays", [False, True])
def test_transcripts_reach_an_own_metric_as_they_are_written(as_arrays, table, tmp_path):
    model, given = tone_model(tmp_path / "model"), []
    if as_arrays:
        np.save(tmp_path / "0.npy", tones("ab")[None].astype(np.float32))
        table.write_text('file,label\n0.npy,"Ab, cab!"')
    evaluated(model, table, scoring={"metrics": lambda _, labels: given.append(labels) or 0})
    assert given[0][0] == "Ab, cab!"


def test_without_its_tokens_a_model_cannot_be_scored(table, tmp_path):
    model = tone_model(tmp_path / "model")
    model.with_name("vocab.json").unlink()
    with pytest.raises(ptqflow.InputError, match=r"scores 5 tokens(.|\n)*vocab.json"):
        evaluated(model, table)


def test_sounds_in_class_folders_give_a_top1(tmp_path):
    net = Net((640,), batch=1)
    weights = np.stack([tones(letter)[:640] for letter in "ab"], 1)
    model = saved(net.model(net.op("MatMul", net.x, net.const(weights))), tmp_path / "model")
    for letter in "ab":
        (tmp_path / "sounds" / letter).mkdir(parents=True)
        soundfile.write(tmp_path / f"sounds/{letter}/0.wav", tones(letter)[:500], 16000)
    with pytest.raises(ptqflow.InputError, match="at what sample rate"):
        evaluated(model, tmp_path / "sounds")
    assert evaluated(model, tmp_path / "sounds", recipe={"sample_rate": 16000})["top1"] == 100


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b"RIFF" + bytes(40)), "damaged, or no recording"),
        (lambda path: soundfile.write(path, np.zeros(0), 16000), "holds no sound"),
        (
            lambda path: soundfile.write(path, np.zeros(601_000), 1000),
            "over the limit of 10 minutes",
        ),
    ],
)
def test_bad_recordings_are_named(write, message, tmp_path):
    write(tmp_path / "bad.wav")
    with pytest.raises(ptqflow.InputError, match=f"bad.wav .*{message}"):
        ptqflow.CalibrationReader(tone_model(tmp_path / "model"), tmp_path / "bad.wav")


def test_a_waveform_has_no_top1_agreement():
    noise = np.random.default_rng(0).normal(size=(2, 1, 2000))
    for outputs, has_classes in (
        (noise, True),
        (noise.cumsum(2), False),
        ([noise[0], noise[1, :, 9:]], False),
    ):
        assert (
            "agreement" in scored(Classification(), outputs, outputs, [None] * 2)
        ) == has_classes
