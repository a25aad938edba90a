"""Read the settings of a transformers feature extractor whose model takes a raw waveform."""

from typing import Any, NamedTuple

from ptqflow.data.model_config.config import ModelConfig, refuse_unknown, typed, unsupported
from ptqflow.data.model_config.huggingface import PROCESSOR, processor_settings, task_of

SECTIONS = ("feature_extractor", "audio_processor")
WAV2VEC2, DAC = "Wav2Vec2FeatureExtractor", "DacFeatureExtractor"
SPEECHT5, ENCODEC = "SpeechT5FeatureExtractor", "EncodecFeatureExtractor"
# The extractor classes that output a waveform, with the keys that each reads and their defaults.
DEFAULTS: dict[str, dict[str, Any]] = {
    WAV2VEC2: {"sampling_rate": 16000, "do_normalize": True, "return_attention_mask": False},
    SPEECHT5: {"sampling_rate": 16000, "do_normalize": False, "return_attention_mask": True},
    ENCODEC: {"sampling_rate": 24000, "chunk_length_s": None, "overlap": None},
    DAC: {"sampling_rate": 16000, "hop_length": 512},
}
WAV2VEC2_TYPES = """wav2vec2 wav2vec2-conformer hubert wavlm data2vec-audio sew sew-d unispeech
unispeech-sat moonshine""".split()
# The class for each model type, for files that do not name their class.
CLASSES = dict.fromkeys(WAV2VEC2_TYPES, WAV2VEC2)
CLASSES |= {"speecht5": SPEECHT5, "encodec": ENCODEC, "mimi": ENCODEC, "dac": DAC}
COMMON_KEYS = """feature_extractor_type processor_class _processor_class feature_size sampling_rate
padding_side padding_value return_attention_mask""".split()
# SpeechT5 uses these keys only for its training targets, so they are accepted and ignored.
TARGET_KEYS = """num_mel_bins hop_length win_length win_function frame_signal_scale fmin fmax
mel_floor reduction_factor sample_size sample_stride n_fft n_freqs""".split()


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
    ignored = TARGET_KEYS if name == SPEECHT5 else []
    refuse_unknown(file, settings, [*COMMON_KEYS, *defaults, *ignored])

    def value(key: str, kind: Any, default: Any = None) -> Any:
        return typed(file, settings, key, kind, defaults.get(key, default))

    if value("feature_size", int, 1) != 1:
        raise unsupported(file, "feature_size", settings["feature_size"])
    standardize = value("do_normalize", bool, False)
    side = value("padding_side", str, "right")
    is_fixed = any(port.shape and isinstance(port.shape[-1], int) for port in config.inputs)
    # Left padding is refused if a fixed-length input is also normalized, since transformers would
    # then compute the mean and the variance from the padding.
    if side != "right" and (side != "left" or (standardize and is_fixed)):
        raise unsupported(file, "padding_side", side)
    rate = value("sampling_rate", int)
    stride, overlap = value("hop_length", int) if "hop_length" in defaults else 1, 0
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
    )


def _class_name(settings: dict[str, Any], config: ModelConfig) -> str:
    named = settings.get("feature_extractor_type") or config.json.get("feature_extractor_type")
    return str(named or CLASSES.get(str(config.json.get("model_type")), ""))
