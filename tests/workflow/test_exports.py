import hashlib
import os

import numpy as np
import onnx
import pytest
from litert_use import predictor
from nets import EXAMPLE, FASHION, metadata, run

import ptqflow
from ptqflow.data.files.text import read_yaml

IMAGES = ptqflow.data.list_images(FASHION / "evaluation")[::100]
FEEDS = list(ptqflow.CalibrationReader(EXAMPLE, IMAGES, "fashion"))


def test_the_export_is_an_mlflow_model_that_its_plan_recovers(finished):
    import mlflow

    export = finished.root / "models/export"
    (scores,) = mlflow.pyfunc.load_model(str(export)).predict(FEEDS[0]).values()
    np.testing.assert_array_equal(scores[0], run(export / "model.onnx", FEEDS[:1])[0])
    recovered = ptqflow.recover(EXAMPLE, finished.root / "build/quantized").mod
    assert recovered.SerializeToString() == (export / "model.onnx").read_bytes()
    assert metadata(recovered)["ptqflow.uuid"][14] == "5"


def test_horizon_tensorrt_and_raw_pixels(project):
    export = project.root / "models/export"
    wanted = run(export / "model.onnx", FEEDS)
    for key in ("fold_preprocessing", "tensorrt_tables", "horizon"):
        project.edit("params.yaml", f"{key}: false", f"{key}: true")
    assert project.repro() == ["export"]
    pixels = [{"image": ptqflow.data.read_image(path)[None, None, ..., 0]} for path in IMAGES]
    np.testing.assert_array_equal(run(export / "model.onnx", pixels), wanted)
    assert project.json("models/export/recipe.json")["std"] == [1]
    for name, digest in project.json("models/export/manifest.json")["files"].items():
        assert hashlib.sha256((export / name).read_bytes()).hexdigest() == digest
    assert (export / "tensorrt/calibration.cache").read_text().startswith("TRT-100001-Entropy")

    horizon = export / "horizon"
    config = read_yaml(horizon / "config.yaml")
    inputs = config["input_parameters"]
    assert (horizon / config["model_parameters"]["onnx_model"]).read_bytes() == EXAMPLE.read_bytes()
    assert (inputs["input_type_train"], inputs["input_shape"]) == ("gray", "1x1x28x28")
    mean, scale = float(inputs["mean_value"]), float(inputs["scale_value"])
    assert (mean, scale) == pytest.approx((255 * 0.286, 1 / (255 * 0.353)), rel=1e-12)
    dumps = sorted((horizon / config["calibration_parameters"]["cal_data_dir"]).iterdir())
    sources = {
        ptqflow.data.read_image(path)[..., 0].astype("<f4").tobytes()
        for path in ptqflow.data.list_images(FASHION / "calibration")
    }
    assert len(dumps) == 40 and {dump.read_bytes() for dump in dumps} <= sources

    (tool := project.root / "bin/hb_mapper").parent.mkdir()
    tool.write_text('#!/bin/sh\ntest -f "$3" && echo "$@"\n')
    tool.chmod(0o755)
    project.environment["PATH"] += f"{os.pathsep}{tool.parent}"
    assert project.run(horizon / "build.sh") == "makertbin --config config.yaml --model-type onnx\n"


def test_an_encrypted_export_keeps_its_password_and_its_weights_to_itself(project):
    plain = onnx.load(project.root / "models/export/model.onnx")
    project.edit("params.yaml", "encrypt: false", "encrypt: true")
    assert "PTQFLOW_PASSWORD" in project.run("dvc", "repro", ok=False)
    project.edit("params.yaml", "experiment: ptqflow", "experiment: secret")
    (remote := project.root.parent / "remote").mkdir()
    project.run("dvc", "remote", "add", "-d", "shelf", str(remote))
    # The cache and dvc.lock still hold the plain results, and a plain export.
    project.run("dvc", "push", "--run-cache")
    for password, stages in (
        ("first-secret", ["evaluate", "export"]),
        ("second-secret", ["export"]),
    ):
        project.environment["PTQFLOW_PASSWORD"] = password
        assert project.repro() == stages
        assert ptqflow.load_encrypted(project.root / "models/export/model.onnx", password) == plain
    assert project.repro() == []
    project.run("dvc", "push")
    pushed = {path.read_bytes() for path in remote.rglob("*") if path.is_file()}
    assert (project.root / "models/export/model.onnx").read_bytes() in pushed
    weights = [*project.root.glob("build/*/model.onnx"), project.root / "build/quantized/plan.npz"]
    assert len(weights) == 4 and not pushed & {path.read_bytes() for path in weights}
    files = (path for path in project.root.rglob("*") if path.is_file())
    assert not [path for path in files if b"second-secret" in path.read_bytes()]
    (logged,) = project.runs(experiment="secret")
    assert "model.onnx" not in {a.path for a in project.mlflow().list_artifacts(logged.info.run_id)}


@pytest.mark.full
def test_a_tflite_reaches_the_export_and_mlflow(project):
    project.edit("params.yaml", "target: x86", "target: litert")
    project.edit("params.yaml", "runtime: auto", "runtime: simulation")
    project.edit("params.yaml", "effort: standard", "effort: fast")
    project.edit("params.yaml", "fold_preprocessing: false", "fold_preprocessing: true")
    output = project.run("dvc", "repro", ok=False)
    assert "takes no export.fold_preprocessing" in output and "stage 'quantize'" not in output
    project.edit("params.yaml", "fold_preprocessing: true", "fold_preprocessing: false")
    assert project.repro() == ["quantize", "evaluate", "export"]
    key = project.json("build/settings.json")["evaluate"]
    assert key["interpreter"] == project.json("models/report/metrics.json")["runtime"]["version"]

    export, manifest = project.root / "models/export", project.json("models/export/manifest.json")
    assert {"model.tflite", "model.tflite.json", "README.md"} <= manifest["files"].keys()
    assert manifest["metrics"]["size_mb"] == (export / "model.tflite").stat().st_size / 1e6
    predict = predictor(export / "README.md")
    got = [predict(ptqflow.data.read_image(path)[None, ..., :1])[0].argmax() for path in IMAGES]
    assert got == run(EXAMPLE, FEEDS)[0].reshape(-1, 10).argmax(1).tolist()
    assert list(project.root.glob("mlruns/**/export-*/model.tflite"))
