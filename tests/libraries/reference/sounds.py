"""Feature extractors as transformers saves them, and what they make of a recording."""

import json

import numpy as np
import transformers

FIXED_LENGTH = 3072
ODD = {"sampling_rate": 22050, "n_fft": 512, "hop_length": 200, "chunk_length": 2}
ODD |= {"padding_value": 0.25, "feature_size": 40}
# The class, and its arguments.
EXTRACTORS = {
    "wav2vec2": ("Wav2Vec2", {}),
    "masked": ("Wav2Vec2", {"return_attention_mask": True, "padding_value": 0.5}),
    "plain_left": ("Wav2Vec2", {"do_normalize": False, "padding_side": "left"}),
    "nested": ("Wav2Vec2", {"sampling_rate": 8000}),
    "speecht5": ("SpeechT5", {}),
    "encodec": ("Encodec", {}),
    "chunked": ("Encodec", {"chunk_length_s": 0.05, "overlap": 0.1}),
    "dac": ("Dac", {}),
    "stereo": ("Encodec", {"feature_size": 2}),
    "whisper": ("Whisper", {}),
    "whisper_large": ("Whisper", {"feature_size": 128}),
    "whisper_odd": ("Whisper", ODD),
    "dithered": ("Whisper", {"dither": 0.1}),
    "ast": ("AST", {}),
    "seamless": ("SeamlessM4T", {}),
}
REFUSED = ("stereo", "dithered", "ast", "seamless")


def save(made, folder):
    if folder.name != "nested":
        made.save_pretrained(folder)
        return
    folder.mkdir()
    (folder / "vocab.json").write_text('{"<pad>": 0}')
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    transformers.Wav2Vec2Processor(made, tokenizer).save_pretrained(folder)


def write_wanted(folder, sound):
    loaded = transformers.AutoFeatureExtractor.from_pretrained(folder)
    options = {"sampling_rate": loaded.sampling_rate, "return_tensors": "np"}
    if folder.name.startswith("whisper"):
        # The second recording is a little longer than the model's window.
        sounds = {"free": sound, "fixed": np.resize(sound, loaded.n_samples + 999)}
        features = {key: loaded(x, **options)["input_features"] for key, x in sounds.items()}
        np.savez(folder / "wanted.npz", rate=loaded.sampling_rate, **features)
        return
    np.savez(
        folder / "wanted.npz",
        rate=loaded.sampling_rate,
        free=loaded(sound, **options)["input_values"],
        fixed=loaded(sound, padding="max_length", max_length=FIXED_LENGTH, **options)[
            "input_values"
        ],
    )


def write(folder):
    sound = np.random.default_rng(0).normal(0.01, 0.05, 2500).astype(np.float32)
    np.save(folder / "sound.npy", sound)
    for case, (name, arguments) in EXTRACTORS.items():
        save(getattr(transformers, f"{name}FeatureExtractor")(**arguments), folder / case)
        if case in REFUSED:
            continue
        write_wanted(folder / case, sound)
        if not arguments:
            # A file that leaves every key to its class.
            (bare := folder / f"{case}_bare").mkdir()
            named = {"feature_extractor_type": f"{name}FeatureExtractor"}
            (bare / "preprocessor_config.json").write_text(json.dumps(named))
            write_wanted(bare, sound)
