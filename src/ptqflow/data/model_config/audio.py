"""Read the settings of a transformers feature extractor for audio."""

from typing import Any, NamedTuple

from ptqflow.data.log_mel import LogMel
from ptqflow.data.model_config.config import ModelConfig, refuse_unknown, typed, unsupported
from ptqflow.data.model_config.huggingface import PROCESSOR, processor_settings, task_of

SECTIONS = ("feature_extractor", "audio_processor")
WAV2VEC2, DAC = "Wav2Vec2FeatureExtractor", "DacFeatureExtractor"
SPEECHT5, ENCODEC = "SpeechT5FeatureExtractor", "EncodecFeatureExtractor"
WHISPER = "WhisperFeatureExtractor"
# The extractor classes, with the keys that each reads and their defaults.
DEFAULTS: dict[str, dict[str, Any]] = {
    WAV2VEC2: {"sampling_rate": 16000, "do_normalize": True, "return_attention_mask": False},
    SPEECHT5: {"sampling_rate": 16000, "do_normalize": False, "return_attention_mask": True},
    ENCODEC: {"sampling_rate": 24000, "chunk_length_s": None, "overlap": None},
    DAC: {"sampling_rate": 16000, "hop_length": 512},
    WHISPER: {"sampling_rate": 16000, "feature_size": 80, "n_fft": 400, "hop_length": 160}
    | {"chunk_length": 30, "dither": 0},
}
WAV2VEC2_TYPES = """wav2vec2 wav2vec2-conformer hubert wavlm data2vec-audio sew sew-d unispeech
unispeech-sat moonshine""".split()
# The class for each model type, for files that do not name their class.
CLASSES = dict.fromkeys(WAV2VEC2_TYPES, WAV2VEC2)
CLASSES |= {
    "speecht5": SPEECHT5,
    "encodec": ENCODEC,
    "mimi": ENCODEC,
    "dac": DAC,
    "whisper": WHISPER,
}
COMMON_KEYS = """feature_extractor_type processor_class _processor_class feature_size sampling_rate
padding_side padding_value return_attention_mask""".split()
# SpeechT5 uses these keys only for its training targets, so they are accepted and ignored.
TARGET_KEYS = """num_mel_bins hop_length win_length win_function frame_signal_scale fmin fmax
mel_floor reduction_factor sample_size sample_stride n_fft n_freqs""".split()
# Whisper's extractor saves these keys, but computes them again from the others.
DERIVED_KEYS = ["mel_filters", "n_samples", "nb_max_frames"]


class Extractor(NamedTuple):
    sample_rate: int | None = None
    # Whether to normalize to zero mean and unit variance. None if the config files do not say.
    standardize: bool | None = False
    padding_value: float = 0.0
    pads_left: bool = False
    # If false, there is no attention mask, and padding is included in the mean and the variance.
    returns_mask: bool = True
    # Pad a waveform's length to a multiple of `stride`, then add `overlap` samples.
    stride: int = 1
    overlap: int = 0
    # True for an audio codec such as EnCodec, whose input has a channel axis.
    has_channels: bool = False
    # Set if the model takes a spectrogram in place of the waveform.
    log_mel: LogMel | None = None


def recipe_fields(config: ModelConfig) -> dict[str, Any] | None:
    """Return only the task and the sample rate. Other keys are checked when audio is read."""
    file, settings = processor_settings(config, *SECTIONS)
    is_audio = "sampling_rate" in settings or "feature_size" in settings or file == PROCESSOR
    name = _class_name(settings, config)
    if not (is_audio or (settings and name in DEFAULTS)):
        return None
    # A multimodal model's image encoder shares this file, but takes no audio.
    if any(port.name.startswith("pixel_values") for port in config.inputs):
        return None
    rate = settings.get("sampling_rate") or DEFAULTS.get(name, {}).get("sampling_rate")
    return {"task": task_of(config), "sample_rate": rate}


def read_extractor(config: ModelConfig) -> Extractor:
    file, settings = processor_settings(config, *SECTIONS)
    name = _class_name(settings, config)
    if not settings:
        # Checkpoints of the wav2vec2 family differ in do_normalize, so leave `standardize` open.
        return Extractor(standardize=None if "do_normalize" in DEFAULTS.get(name, {}) else False)
    if name and name not in DEFAULTS:
        cure = "Give arrays that this class has prepared, or a preprocess.function."
        raise unsupported(file, "feature_extractor_type", name, cure)
    defaults = DEFAULTS.get(name, {"do_normalize": None})
    ignored = {SPEECHT5: TARGET_KEYS, WHISPER: DERIVED_KEYS}.get(name, [])
    refuse_unknown(file, settings, [*COMMON_KEYS, *defaults, *ignored])

    def value(key: str, kind: Any, default: Any = None) -> Any:
        return typed(file, settings, key, kind, defaults.get(key, default))

    if name != WHISPER and value("feature_size", int, 1) != 1:
        raise unsupported(file, "feature_size", settings["feature_size"])
    standardize = value("do_normalize", bool, False)
    side = value("padding_side", str, "right")
    is_fixed = any(port.shape and isinstance(port.shape[-1], int) for port in config.inputs)
    # Left padding is refused if a fixed-length input is also normalized, since transformers would
    # then compute the mean and the variance from the padding.
    if side != "right" and (side != "left" or (standardize and is_fixed)):
        raise unsupported(file, "padding_side", side)
    rate = value("sampling_rate", int)
    stride, overlap, log_mel = value("hop_length", int) if name == DAC else 1, 0, None
    if name == WHISPER:
        if value("dither", int | float):
            raise unsupported(file, "dither", settings["dither"])
        bins, window, hop = (value(key, int) for key in ("feature_size", "n_fft", "hop_length"))
        log_mel = LogMel(bins, window, hop, value("chunk_length", int) * rate)
    seconds, overlap_fraction = value("chunk_length_s", int | float), value("overlap", int | float)
    if seconds is not None and overlap_fraction is not None:
        chunk = int(seconds * rate)
        stride = int((1 - overlap_fraction) * chunk)
        overlap = chunk - max(stride, 1)
    return Extractor(
        sample_rate=rate,
        standardize=standardize,
        padding_value=value("padding_value", int | float, 0.0),
        pads_left=side == "left",
        returns_mask=value("return_attention_mask", bool, True),
        stride=max(stride, 1),
        overlap=overlap,
        has_channels="do_normalize" not in defaults,
        log_mel=log_mel,
    )


def _class_name(settings: dict[str, Any], config: ModelConfig) -> str:
    named = settings.get("feature_extractor_type") or config.json.get("feature_extractor_type")
    return str(named or CLASSES.get(str(config.json.get("model_type")), ""))
