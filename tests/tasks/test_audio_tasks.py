import json

import numpy as np
import onnx
import pytest
import soundfile
from nets import Net
from scoring import evaluated, ports_model, saved, scored, tone_model, tones

import ptqflow
from ptqflow.tasks.classification import Classification
from ptqflow.tasks.speech import word_errors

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
def test_transcripts_reach_a_custom_metric_as_they_are_written(as_arrays, table, tmp_path):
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
        (lambda path: path.write_bytes(b"RIFF" + bytes(40)), "damaged, or is not a recording"),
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


SOUND = np.linspace(0.1, 0.5, 100, dtype=np.float32)
STANDARD = (SOUND - SOUND.mean()) / np.sqrt(SOUND.var() + 1e-7)
WAV2VEC2 = {"feature_extractor_type": "Wav2Vec2FeatureExtractor"}


def fed(folder, rate=16000, recipe=None, **files):
    model = ports_model(folder, {"input_values": (("batch", "length"), np.float32)}, **files)
    soundfile.write(folder / "sound.wav", SOUND, rate, "FLOAT")
    (feed,) = ptqflow.CalibrationReader(model, folder / "sound.wav", recipe)
    return feed["input_values"][0]


@pytest.mark.parametrize("recipe", [None, "auto"])
@pytest.mark.parametrize(
    ("extractor", "rate", "wanted"),
    [
        (WAV2VEC2, 16000, STANDARD),
        ({"feature_extractor_type": "EncodecFeatureExtractor"}, 24000, SOUND),
        ({"feature_extractor_type": "DacFeatureExtractor"}, 16000, np.pad(SOUND, (0, 412))),
    ],
)
def test_absent_keys_take_their_class_defaults(extractor, rate, wanted, recipe, tmp_path):
    got = fed(tmp_path, rate, recipe, preprocessor_config=extractor)
    np.testing.assert_allclose(got, wanted, atol=1e-6)


def whisper_features(folder, sound, rate=16000, bins=80, **settings):
    settings |= {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": bins}
    inputs = {"input_features": (("batch", bins, "frames"), np.float32)}
    model = ports_model(folder, inputs, preprocessor_config=settings)
    proto = onnx.load(model)
    proto.graph.output[0].CopyFrom(proto.graph.input[0])
    onnx.save(proto, model)
    soundfile.write(folder / "sound.wav", sound, rate, "FLOAT")
    reader = ptqflow.CalibrationReader(model, folder / "sound.wav", "auto")
    return np.concatenate([feed["input_features"] for feed in reader])


# The values are those of transformers, for three bins of the first, tenth and last frames.
@pytest.mark.parametrize(
    ("bins", "wanted"),
    [
        (80, [[0.6669, 0.6620, -1.2798], [0.6543, 0.3777, -1.2798], [0.5086, 0.5019, -1.2798]]),
        (128, [[0.5912, 0.5862, -1.2142], [0.7468, 0.2733, -1.2142], [0.5046, 0.4756, -1.2142]]),
    ],
)
def test_whisper_gets_its_log_mel_features(bins, wanted, tmp_path):
    sound = np.random.default_rng(0).normal(0.01, 0.05, 2500)
    (features,) = whisper_features(tmp_path, sound, bins=bins)
    assert features.shape == (bins, 3000)
    np.testing.assert_allclose(features[np.ix_([0, 30, -1], [0, 9, -1])], wanted, atol=1e-4)


def test_a_long_stereo_recording_is_resampled_and_cut_into_windows(tmp_path, warnings_of):
    def tune(rate, pitches):
        return np.sin(2 * np.pi * np.outer(pitches, np.arange(rate)) / rate).ravel()

    stereo = np.outer(tune(44100, [300, 900, 2700, 500])[:140_000], [0.2, 0.6])
    windows = whisper_features(tmp_path, stereo, 44100, chunk_length=1)
    assert "1 recordings are longer" in warnings_of()
    for window, pitch in zip(windows, [300, 900, 2700], strict=True):
        (alone,) = whisper_features(tmp_path, 0.4 * tune(16000, [pitch]), chunk_length=1)
        np.testing.assert_allclose(window[:, 2:-2], alone[:, 2:-2], atol=2e-3)


def test_an_extractor_nested_in_the_processors_file_comes_first(tmp_path):
    nested = {"feature_extractor": WAV2VEC2 | {"do_normalize": False}}
    got = fed(tmp_path, 16000, "auto", processor_config=nested, preprocessor_config=WAV2VEC2)
    np.testing.assert_array_equal(got, SOUND)


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"preprocessor_config": WAV2VEC2 | {"preemphasis": 0.97}}, "preemphasis"),
        ({"preprocessor_config": {"feature_extractor_type": "MyExtractor"}}, "MyExtractor"),
        ({"preprocessor_config": {"sampling_rate": 16000}}, "do_normalize"),
        ({"config": {"model_type": "wav2vec2"}}, "do_normalize"),
    ],
)
def test_what_is_not_known_of_the_audio_is_refused_by_name(files, name, tmp_path):
    with pytest.raises(ptqflow.InputError, match=name):
        fed(tmp_path, recipe={"sample_rate": 16000}, **files)


def test_the_transcripts_of_cut_recordings_are_not_scored(table, tmp_path, warnings_of):
    model = tone_model(tmp_path / "model")
    proto = onnx.load(model)
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_value = len(tones("a b c"))
    onnx.save(proto, model)
    # Left are "baa", "a b c", and "cc ab", which has one wrong word.
    assert evaluated(model, table)["float_wer"] == pytest.approx(100 / 6, abs=1e-3)
    assert "1 recordings are longer" in warnings_of()


def test_the_tokenizers_own_blank_word_mark_and_language_are_followed(table, tmp_path):
    model = tone_model(tmp_path / "model")
    tokens = {token: number for number, token in enumerate(["k", "x", "A", "B", "C"])}
    settings = {"pad_token": "k", "word_delimiter_token": "x", "target_lang": "eng"}
    model.with_name("vocab.json").write_text(json.dumps({"deu": {}, "eng": tokens}))
    model.with_name("tokenizer_config.json").write_text(json.dumps(settings))
    assert evaluated(model, table)["float_wer"] == 12.5


@pytest.mark.parametrize(
    ("truth", "transcript", "errors"),
    [("a b c", "a b c", 0), ("a b c", "a c", 1), ("a b", "b a c", 2), ("a b", "", 2), ("", "a", 1)],
)
def test_word_errors_are_the_fewest_edits(truth, transcript, errors):
    assert word_errors(truth, transcript) == errors
