import json
import shutil

import pytest
from nets import ROOT
from projects import EVALUATE, POINTS, Project

PIPELINE = """conf stages src data dvc.yaml params.yaml models/fashion.onnx
.dvc/config .dvc/.gitignore .dvcignore .gitignore"""


def clone(root, all_images=False):
    """A copy of the repository, library included. Fewer images make each `dvc repro` faster."""
    for name in PIPELINE.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, root / name)
    project = Project(root)
    project.shrink()
    if not all_images:
        project.keep_images("data/fashion/evaluation", per_class=10)
    project.run("git", "init", "-q")
    project.commit()
    return project


@pytest.fixture
def cold(tmp_path):
    """A project in which nothing has run yet."""
    return clone(tmp_path / "cold")


@pytest.fixture(scope="session")
def finished(built_once, mlflow_db):
    """A project after its first `dvc repro`. A test that changes it takes `project` instead."""

    def build(folder):
        project = clone(folder / "my project é", all_images=True)
        shutil.copy(mlflow_db, project.root)
        (folder / "first_run.json").write_text(json.dumps(project.repro()))
        project.commit()

    return Project(built_once("finished", build) / "my project é")


@pytest.fixture
def project(finished, tmp_path):
    return finished.copy_to(tmp_path / "copy")


@pytest.fixture(scope="session")
def quickly_finished(built_once):
    def build(folder):
        project = clone(folder / "project")
        project.edit("params.yaml", "enabled: true", "enabled: false")
        project.edit("params.yaml", "effort: standard", "effort: fast")
        project.repro()
        project.commit()

    return Project(built_once("quick", build) / "project")


@pytest.fixture
def quick(quickly_finished, tmp_path):
    """A finished project without MLflow or refinement, for tests of what runs and what is kept."""
    return quickly_finished.copy_to(tmp_path / "copy")


@pytest.fixture(scope="session")
def swept(built_once, mlflow_db):
    """A project after a sweep over POINTS, and no `dvc repro`."""

    def build(folder):
        project = clone(folder / "a sweep")
        shutil.copy(mlflow_db, project.root)
        project.run(*EVALUATE, "-m", *POINTS)

    return Project(built_once("swept", build) / "a sweep")
