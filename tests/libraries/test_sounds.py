"""Our waveforms and spectrograms equal those of transformers' feature extractors."""

import shutil

import numpy as np
import pytest
import soundfile
from scoring import ports_model

import ptqflow

pytestmark = pytest.mark.full

DEFAULT = "wav2vec2", "speecht5", "encodec", "dac"
CHANGED = "masked", "plain_left", "nested", "chunked"


def fed(references, case, folder, shape, rate, length=None):
    shutil.copytree(references / case, folder / "model", dirs_exist_ok=True)
    sound = np.load(references / "sound.npy")
    soundfile.write(folder / "sound.wav", np.resize(sound, length or len(sound)), rate, "FLOAT")
    model = ports_model(folder / "model", {"input_values": (shape, np.float32)})
    (feed,) = ptqflow.CalibrationReader(model, folder / "sound.wav", "auto")
    return feed["input_values"]


@pytest.mark.parametrize("case", [*DEFAULT, *(f"{case}_bare" for case in DEFAULT), *CHANGED])
def test_an_extractor_gives_the_same_waveform(case, references, tmp_path):
    wanted = dict(np.load(references / case / "wanted.npz"))
    free = ("batch", "channels", "length") if wanted["free"].ndim == 3 else ("batch", "length")
    for form, shape in ("free", free), ("fixed", wanted["fixed"].shape):
        ours = fed(references, case, tmp_path, shape, int(wanted["rate"]))
        np.testing.assert_allclose(ours, wanted[form], atol=1e-5, strict=True)


@pytest.mark.parametrize("case", ["whisper", "whisper_bare", "whisper_large", "whisper_odd"])
def test_whispers_extractor_gives_the_same_spectrogram(case, references, tmp_path):
    wanted = dict(np.load(references / case / "wanted.npz"))
    rate, seconds = int(wanted["rate"]), 2 if case == "whisper_odd" else 30
    for form, length in ("free", None), ("fixed", rate * seconds + 999):
        ours = fed(references, case, tmp_path, wanted[form].shape, rate, length)
        np.testing.assert_allclose(ours, wanted[form], atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("stereo", "feature_size"),
        ("dithered", "dither"),
        ("ast", "ASTFeatureExtractor"),
        ("seamless", "SeamlessM4TFeatureExtractor"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(case, name, references, tmp_path):
    with pytest.raises(ptqflow.InputError, match=name):
        fed(references, case, tmp_path, ("batch", "length"), 16000)
