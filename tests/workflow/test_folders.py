"""An export folder through `dvc repro`, a sweep and MLflow."""

import json

import folder_nets
from nets import ROOT
from projects import EVALUATE, Project

import ptqflow


def test_a_folder_is_swept_exported_registered_and_recovered(tmp_path):
    folder_nets.t5(folder := tmp_path / "t5", merged=False)
    folder_nets.write_texts(tmp_path / "texts")
    config = json.loads((folder / "config.json").read_text()) | {"_name_or_path": str(tmp_path)}
    (folder / "config.json").write_text(json.dumps(config))
    (tmp_path / "project").mkdir()
    project = Project(tmp_path / "project", ROOT / "src")
    project.run("ptqflow", "init", "--model", folder, "--calibration", tmp_path / "texts")
    project.edit("params.yaml", "latency_runs: 100", "latency_runs: 2")
    project.edit("params.yaml", "max_new_tokens: null", "max_new_tokens: 6")
    project.edit("params.yaml", "effort: standard", "effort: fast")
    project.edit("params.yaml", "register: null", "register: translator")

    table = project.run(*EVALUATE, "-m", "quantize.mode=auto,weights")
    assert "To promote point" in table and len(set(project.models())) == 2
    project.repro()
    exported = project.files("models/export")
    assert exported.keys() - {"manifest.json", "stage.json"} == {p.name for p in folder.iterdir()}
    assert not any(str(tmp_path).encode() in content for content in exported.values())
    ptqflow.recover(folder, project.root / "build/quantized").export(tmp_path / "again")
    for file in (tmp_path / "again").glob("*.onnx"):
        assert file.read_bytes() == exported[file.name]

    client = project.mlflow()
    (version,) = client.search_model_versions("name='translator'")
    assert client.get_run(version.run_id).data.metrics["divergence"] > 0
    place = version.source.rpartition("/")[2]
    uploaded = {file.path for file in client.list_artifacts(version.run_id, place)}
    assert {f"{place}/{path.name}" for path in folder.iterdir()} <= uploaded

    (folder / "generation_config.json").write_text('{"decoder_start_token_id": 0}')
    project.run("dvc", "repro", "configure")
    assert "the float model" in (project.root / "models/export/STALE.txt").read_text()
