"""A project that a release laid down works under today's library, 0.1.0's once upgraded."""

import csv
import json
import shutil

import pytest
from nets import ROOT, sqnr
from projects import EVALUATE, Project
from released.frozen import each_release, unpack_project

import ptqflow
from ptqflow.cli import main
from ptqflow.data.samples import Samples
from ptqflow.workflow.config import build_config, read_params

SWEEP = ".ptqflow/sweeps/2000-01-01_00-00-00_1"


@pytest.fixture
def old(release, tmp_path):
    return Project(unpack_project(tmp_path / "old", release), ROOT / "src")


def test_the_scripts_of_0_1_0_ask_for_an_upgrade(tmp_path):
    old = Project(unpack_project(tmp_path / "old"), ROOT / "src")
    old.run("git", "init", "-q")
    assert "Run `ptqflow upgrade`" in old.run("dvc", "repro", ok=False)
    output = old.run(*EVALUATE, ok=False)
    assert "Run `ptqflow upgrade`" in output and output.count("\n") == 2
    # A new script that loads an old one says so too.
    shutil.copy(ROOT / "stages/configure.py", old.root / "stages")
    assert "preprocess.py is from an older" in old.run("python", "stages/configure.py", ok=False)


@each_release
def test_its_scripts_run_under_dvc_and_as_a_sweep(old, release, mlflow_db):
    shutil.copy(mlflow_db, old.root)
    old.run("git", "init", "-q")
    if release.name == "0.1.0":
        main(["upgrade", str(old.root)])
    for key in ("tensorrt_tables", "horizon"):
        old.edit("params.yaml", f"{key}: false", f"{key}: true")
    assert old.repro() == ["preprocess", "calibrate", "quantize", "evaluate", "export"]
    model, export = old.root / "colours.onnx", old.root / "models/export"
    feeds = [batch.feed for batch in Samples.open(release / "samples")]
    assert sqnr(model, export / "model.onnx", feeds) > 30
    recovered = ptqflow.recover(model, old.root / "build/quantized").mod
    assert sqnr(export / "model.onnx", recovered, feeds) > 200

    manifest = old.json("models/export/manifest.json")
    released = json.loads((release / "export/manifest.json").read_text())
    # `versions` names the libraries in use, and these two no longer are.
    for library in ("jiwer", "scikit-image"):
        released["versions"].pop(library, None)
    for section in ("files", "hashes", "parameters", "versions", "metrics"):
        assert manifest[section].keys() >= released[section].keys()
    assert {"tensorrt", "horizon"} <= {name.partition("/")[0] for name in manifest["files"]}
    figures = json.loads((release / "sweep/2/point.json").read_text())["point"]["figures"]
    assert old.json("models/report/metrics.json").keys() >= figures.keys()
    assert manifest["metrics"]["top1"] == 100
    assert any(run.data.metrics.get("top1") == 100 for run in old.runs())

    old.run(*EVALUATE, "-m", "quantize.mode=auto,weights", "tracking.enabled=false")
    assert [point["figures"]["variant"] for point in old.points()] == ["INT8", "W8"]
    assert old.models()[0] == manifest["hashes"]["quantized_model"]


@each_release
def test_compare_reads_its_sweep(old, release, monkeypatch, capsys):
    shutil.copytree(release / "sweep", old.root / SWEEP)
    monkeypatch.chdir(old.root)
    main(["compare", "--point", "1"])
    text = capsys.readouterr().out
    row = next(line for line in text.splitlines() if "mode=static weight_dtype=int8" in line)
    assert {"0.1.0": {"35.85", "elsewhere"}, "0.2.0": {"41.46"}}[release.name] <= set(row.split())
    assert "Point 3 (mode=static weight_dtype=int4) failed: No integer kernel" in text
    command = next(line for line in text.splitlines() if "dvc exp run" in line)
    assert set(command.split()[3:]) == {
        "-S",
        "quantize.mode=weights",
        "quantize.weight_dtype=int4",
        "tracking.enabled=false",
    }
    with (old.root / SWEEP / "points.csv").open(encoding="utf-8-sig") as file:
        assert [row["top1"] for row in csv.DictReader(file)] == ["100.0", "100.0", "100.0", ""]


@each_release
def test_a_key_that_params_yaml_lacks_takes_its_default(old):
    """The file spells out the released defaults, so this holds each of them too."""
    whole = build_config(read_params(old.root), old.root / "conf/recipe")
    (old.root / "params.yaml").write_text(
        "model: {path: colours.onnx}\n"
        "data: {calibration: data/calibration, evaluation: data/evaluation}\n"
        "recipe: vit\n"
        "quantize:\n"
    )
    assert build_config(read_params(old.root), old.root / "conf/recipe") == whole
