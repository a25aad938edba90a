"""Our waveforms equal those of transformers' feature extractors."""

import shutil

import numpy as np
import pytest
import soundfile
from scoring import ports_model

import ptqflow

pytestmark = pytest.mark.full

DEFAULT = "wav2vec2", "speecht5", "encodec", "dac"
CHANGED = "masked", "plain_left", "nested", "chunked"


def fed(references, case, folder, shape, rate):
    shutil.copytree(references / case, folder / "model", dirs_exist_ok=True)
    soundfile.write(folder / "sound.wav", np.load(references / "sound.npy"), rate, "FLOAT")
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


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("stereo", "feature_size"),
        ("ast", "ASTFeatureExtractor"),
        ("seamless", "SeamlessM4TFeatureExtractor"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(case, name, references, tmp_path):
    with pytest.raises(ptqflow.InputError, match=name):
        fed(references, case, tmp_path, ("batch", "length"), 16000)
