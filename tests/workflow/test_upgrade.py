"""`ptqflow upgrade` refreshes a project, and loses nothing of the user's."""

import pytest
from nets import ROOT
from projects import Project
from released.frozen import unpack_project

from ptqflow.cli import main
from ptqflow.data.files.text import read_yaml

RELEASED_STAGES = read_yaml(ROOT / "dvc.yaml")["stages"]
USERS_STAGE = "  # My training.\n  train:\n    cmd: 'make model'  # slow\n\nmetrics:"


@pytest.fixture
def old(tmp_path):
    return Project(unpack_project(tmp_path / "old"))


def snapshot(project):
    files = (path for path in project.root.rglob("*") if path.is_file())
    return {path.relative_to(project.root).as_posix(): path.read_bytes() for path in files}


def upgrade(project):
    main(["upgrade", str(project.root)])
    return snapshot(project)


def test_only_the_scripts_are_replaced_and_each_leaves_a_copy(old, capsys):
    (old.root / "stages/mine.py").write_text("mine")
    before, after = snapshot(old), upgrade(old)
    said = capsys.readouterr().err
    scripts = {f"stages/{stage}.py" for stage in RELEASED_STAGES}
    assert {name for name in before if before[name] != after[name]} == scripts
    for name in scripts:
        (copy,) = old.root.glob(f"kept/*/{name}.old")
        assert after[name] == (ROOT / name).read_bytes() and copy.read_bytes() == before[name]
        assert f"Replaced {name}. Your copy is {copy.relative_to(old.root).as_posix()}" in said
    assert len(after) == len(before) + len(scripts)
    assert upgrade(old) == after and "is up to date" in capsys.readouterr().err


def test_a_later_upgrade_keeps_the_earlier_copies(old, monkeypatch):
    first = upgrade(old)
    (old.root / "stages/export.py").write_text("edited")
    monkeypatch.chdir(old.root / "data")
    main(["upgrade"])
    second = snapshot(old)
    assert first.items() < second.items()
    assert [second[name] for name in second.keys() - first.keys()] == [b"edited"]


def test_stage_definitions_are_restored_among_the_users_stages_and_comments(old):
    old.edit("dvc.yaml", "metrics:", USERS_STAGE)
    old.edit("dvc.yaml", "title: SQNR layer by layer", "title: Mine")
    wanted = read_yaml(old.root / "dvc.yaml")
    old.edit("dvc.yaml", "python stages/quantize.py", "python quantize.py")
    old.edit("dvc.yaml", "    always_changed: true\n", "")
    old.edit("dvc.yaml", "      - build/prepared\n      - build/cal", "      - build/cal")
    old.edit("dvc.yaml", "models/export:\n          persist: true", "models/export")
    text = (old.root / "dvc.yaml").read_text()
    text = text[: text.index("  calibrate:")] + text[text.index("  quantize:") :]
    (old.root / "dvc.yaml").write_text(text)

    after = upgrade(old)
    assert read_yaml(old.root / "dvc.yaml") == wanted and wanted["stages"]["train"]
    for line in (line for line in text.splitlines() if "#" in line):
        assert line in after["dvc.yaml"].decode()
    assert [copy.read_text() for copy in old.root.glob("kept/*/dvc.yaml.old")] == [text]
    assert upgrade(old) == after


def test_the_users_additions_to_a_stage_stay(old):
    old.edit("dvc.yaml", "python stages/export.py", "python3 stages/export.py export.encrypt=true")
    old.edit(
        "dvc.yaml", "outs:\n      - build/prepared", "outs:\n      - build/prepared: {push: false}"
    )
    old.edit("dvc.yaml", "    always_changed: true\n", "    deps: [trained.onnx]\n")
    wanted = read_yaml(old.root / "dvc.yaml")
    wanted["stages"]["configure"]["always_changed"] = True
    upgrade(old)
    assert read_yaml(old.root / "dvc.yaml") == wanted


def test_missing_files_are_added(old):
    for name in ("dvc.yaml", "stages/export.py"):
        (old.root / name).unlink()
    after = upgrade(old)
    for name in ("dvc.yaml", "stages/export.py"):
        assert after[name] == (ROOT / name).read_bytes()


@pytest.mark.parametrize(
    ("folder", "pipeline", "cause"),
    [
        ("data", "stages: {}", "is not a ptqflow project"),
        ("absent", "stages: {}", "is not a ptqflow project"),
        (".", "stages: [", "dvc.yaml"),
        (".", "", "has no `stages` section"),
    ],
)
def test_a_refusal_gives_cause_and_cure_and_writes_nothing(old, folder, pipeline, cause, capsys):
    (old.root / "dvc.yaml").write_text(pipeline)
    before = snapshot(old)
    with pytest.raises(SystemExit, match="1"):
        main(["upgrade", str(old.root / folder)])
    error = capsys.readouterr().err
    assert cause in error and error.count("\n") == 2 and snapshot(old) == before
