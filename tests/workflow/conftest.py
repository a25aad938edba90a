import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from nets import ROOT

PIPELINE = """conf stages src data dvc.yaml params.yaml models/fashion.onnx
.dvc/config .dvc/.gitignore .dvcignore .gitignore"""
SMALLER = {
    "max_calibration: 512": "max_calibration: 40",
    "max_evaluation: 5000": "max_evaluation: 100",
}


class Project:
    """A copy of the repository, library included, under real git, DVC and MLflow."""

    def __init__(self, root):
        self.root = root
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(root / "src"),
            "DVC_SITE_CACHE_DIR": str(root.parent / "site"),
            **{f"GIT_{who}_NAME": "Test" for who in ("AUTHOR", "COMMITTER")},
            **{f"GIT_{who}_EMAIL": "test@example.invalid" for who in ("AUTHOR", "COMMITTER")},
        }

    def run(self, *command, ok=True, **options):
        options |= {"cwd": self.root, "env": self.environment, "text": True}
        result = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
        )
        assert (result.returncode == 0) == ok, result.stdout
        assert "Traceback" not in result.stdout
        return result.stdout

    def repro(self, *arguments):
        """The stages that ran."""
        output = self.run("dvc", "repro", *arguments)
        return [
            name for name in re.findall(r"Running stage '(\w+)'", output) if name != "configure"
        ]

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new, 1))

    def json(self, name):
        return json.loads((self.root / name).read_text())

    def files(self, folder):
        return {path.name: path.read_bytes() for path in (self.root / folder).iterdir()}


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("first") / "my project é")
    for name in PIPELINE.split():
        (project.root / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(
            ROOT / name, project.root / name
        )
    for old, new in SMALLER.items():
        project.edit("params.yaml", old, new)
    project.run("git", "init", "-q")
    project.first_run = project.repro()
    project.run("git", "add", "-A")
    project.run("git", "commit", "-qm", "First result")
    return project


@pytest.fixture
def project(finished, tmp_path):
    copy = Project(Path(shutil.copytree(finished.root, tmp_path / "copy")))
    (copy.root / "mlflow.db").unlink()
    return copy
