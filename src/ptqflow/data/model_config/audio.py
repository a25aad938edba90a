"""How transformers' feature extractors turn a recording into a waveform input."""

import math
from dataclasses import dataclass
from typing import Any

from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.model_config.huggingface import task_of
from ptqflow.data.model_config.keys import refuse_unknown, typed, unsupported

EXTRACTOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
WAV2VEC2 = "Wav2Vec2FeatureExtractor"
NORMALIZING = {"sampling_rate": 16000, "do_normalize": True, "return_attention_mask": False}
# The keys that each class reads, with its defaults. Other classes give spectrograms.
DEFAULTS: dict[str, dict[str, Any]] = {
    WAV2VEC2: NORMALIZING,
    "SpeechT5FeatureExtractor": NORMALIZING
    | {"do_normalize": False, "return_attention_mask": True},
    "EncodecFeatureExtractor": {"sampling_rate": 24000, "chunk_length_s": None, "overlap": None},
    "DacFeatureExtractor": {"sampling_rate": 16000, "hop_length": 512},
}
# For a file that does not name its class, by the model's type.
CLASSES = dict.fromkeys(
    """wav2vec2 wav2vec2-conformer hubert wavlm data2vec-audio sew sew-d unispeech
    unispeech-sat moonshine""".split(),
    WAV2VEC2,
) | {
    "speecht5": "SpeechT5FeatureExtractor",
    "encodec": "EncodecFeatureExtractor",
    "mimi": "EncodecFeatureExtractor",
    "dac": "DacFeatureExtractor",
}
COMMON_KEYS = """feature_extractor_type processor_class _processor_class feature_size sampling_rate
padding_side padding_value return_attention_mask""".split()
# SpeechT5 reads these only for the spectrograms that it is trained to give.
TARGET_KEYS = """num_mel_bins hop_length win_length win_function frame_signal_scale fmin fmax
mel_floor reduction_factor sample_size sample_stride n_fft n_freqs""".split()


@dataclass(frozen=True)
class Extractor:
    sample_rate: int | None = None
    # None if the model may need it, and its files do not say.
    standardize: bool | None = False
    padding_value: float = 0.0
    pads_left: bool = False
    # Without a mask, the padding counts towards the mean and the variance.
    returns_mask: bool = True
    # Sounds are padded to a whole number of strides, and the overlap.
    stride: int = 1
    overlap: int = 0
    # A codec's input has an axis for channels.
    has_channels: bool = False

    def padded_length(self, length: int) -> int:
        return math.ceil(length / self.stride) * self.stride + self.overlap


def recipe_fields(model_config: ModelConfig) -> dict[str, Any] | None:
    """Only recordings need the extractor's other keys, so arrays are not refused for them."""
    file, given = _settings(model_config)
    is_sound = "sampling_rate" in given or "feature_size" in given or file == PROCESSOR
    name = _class_name(given, model_config)
    if not (is_sound or (given and name in DEFAULTS)):
        return None
    # One processor may serve a model's picture encoder too.
    if any(port.name.startswith("pixel_values") for port in model_config.inputs):
        return None
    rate = given.get("sampling_rate") or DEFAULTS.get(name, {}).get("sampling_rate")
    return {"task": task_of(model_config), "sample_rate": rate}


def read_extractor(model_config: ModelConfig) -> Extractor:
    file, given = _settings(model_config)
    name = _class_name(given, model_config)
    if not given:
        # Checkpoints of wav2vec2 and its relatives differ in this.
        return Extractor(standardize=None if "do_normalize" in DEFAULTS.get(name, {}) else False)
    if name and name not in DEFAULTS:
        cure = "Give arrays that this class has prepared, or a preprocess.function."
        raise unsupported(file, "feature_extractor_type", name, cure)
    defaults = DEFAULTS.get(name, {"do_normalize": None})
    ignored = TARGET_KEYS if name.startswith("SpeechT5") else []
    refuse_unknown(file, given, [*COMMON_KEYS, *defaults, *ignored])

    def value(key: str, kind: Any, default: Any = None) -> Any:
        return typed(file, given, key, kind, defaults.get(key, default))

    if value("feature_size", int, 1) != 1:
        raise unsupported(file, "feature_size", given["feature_size"])
    standardize = value("do_normalize", bool, False)
    side = value("padding_side", str, "right")
    # The library would standardize the padding in place of the sound.
    if side != "right" and (side != "left" or (standardize and _is_fixed(model_config))):
        raise unsupported(file, "padding_side", side)
    rate = value("sampling_rate", int)
    stride, overlap = value("hop_length", int) if "hop_length" in defaults else 1, 0
    seconds, share = value("chunk_length_s", int | float), value("overlap", int | float)
    if seconds is not None and share is not None:
        chunk = int(seconds * rate)
        stride = int((1 - share) * chunk)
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


def _settings(model_config: ModelConfig) -> tuple[str, dict[str, Any]]:
    """Transformers 5 nests them in the processor's file, and looks there first."""
    for key in ("feature_extractor", "audio_processor"):
        if nested := typed(PROCESSOR, model_config.read(PROCESSOR), key, dict):
            return PROCESSOR, nested
    return EXTRACTOR, model_config.read(EXTRACTOR)


def _class_name(given: dict[str, Any], model_config: ModelConfig) -> str:
    named = given.get("feature_extractor_type") or model_config.config.get("feature_extractor_type")
    return str(named or CLASSES.get(str(model_config.config.get("model_type")), ""))


def _is_fixed(model_config: ModelConfig) -> bool:
    return any(port.shape and isinstance(port.shape[-1], int) for port in model_config.inputs)
