"""`ptqflow init` and `dvc repro` alone, for models other than image classifiers."""

import numpy as np
import soundfile
from nets import ROOT, Net
from PIL import Image
from projects import EVALUATE, Project
from scoring import saved, tone_model, tones

from ptqflow.data.files.text import read_yaml


def created(root, model, data, *flags):
    root.mkdir()
    project = Project(root, ROOT / "src")
    project.said = project.run("ptqflow", "init", "--model", model, "--calibration", data, *flags)
    project.shrink()
    project.edit("params.yaml", "enabled: true", "enabled: false")
    return project


def test_speech_is_gated_swept_and_exported_with_its_own_files(tmp_path):
    texts = ["ab cab", "baa", "a b c", "cc ab", "b", "ca"]
    for number, text in enumerate(texts):
        soundfile.write(tmp_path / f"{number}.flac", tones(text, 22050), 22050)
    (table := tmp_path / "all.csv").write_text(
        "".join(f"{n}.flac,{t}\n" for n, t in enumerate(texts))
    )
    project = created(tmp_path / "project", model := tone_model(tmp_path / "model"), table)
    assert read_yaml(project.root / "params.yaml")["recipe"] == "auto"
    project.repro()
    manifest = project.json("models/export/manifest.json")
    assert (
        manifest["metrics"]["float_wer"] == 0
        and manifest["parameters"]["preprocess.sample_rate"] == 16000
    )
    assert {"vocab.json", "preprocessor_config.json"} <= manifest["files"].keys()
    table = project.run(
        *EVALUATE,
        "-m",
        "recipe=auto",
        "preprocess.sample_rate=12000,16000",
        "evaluate.score=metric",
    )
    assert "Word error rate" in table and "To promote point 1" in table
    assert [point["figures"]["tuning_score"] < 0 for point in project.points()] == [True, False]
    model.with_name("vocab.json").write_text('{"<pad>": 0, "|": 1, "B": 2, "A": 3, "C": 4}')
    project.run("dvc", "repro", "evaluate")
    assert project.json("models/report/metrics.json")["float_wer"] > 50


def test_masks_are_found_and_watched(tmp_path):
    masks = np.random.default_rng(0).integers(0, 3, (4, 2, 2), np.uint8).repeat(8, 1).repeat(8, 2)
    for kind, arrays in ("images", np.uint8(np.eye(3) * 255)[masks]), ("masks", masks):
        (tmp_path / kind).mkdir()
        for number, array in enumerate(arrays):
            Image.fromarray(array).save(tmp_path / f"{kind}/{number}.png")
    net = Net((3, 16, 16))
    model = saved(
        net.model(net.op("Conv", net.x, net.const(np.eye(3)[..., None, None]))), tmp_path / "m"
    )
    project = created(tmp_path / "project", model, tmp_path / "images", "--recipe", "imagenet")
    project.run("dvc", "repro", "evaluate")
    assert project.json("models/report/metrics.json")["float_miou"] > 80
    for file in (tmp_path / "masks").iterdir():
        Image.open(file).point(lambda index: (index + 1) % 3).save(file)
    assert "one class everywhere" in project.run("dvc", "repro", "evaluate")
