import shutil

import pytest
from nets import ROOT
from projects import EVALUATE, POINTS, Project

PIPELINE = """conf stages src data dvc.yaml params.yaml models/fashion.onnx
.dvc/config .dvc/.gitignore .dvcignore .gitignore"""


def clone(root):
    """A copy of the repository, library included."""
    for name in PIPELINE.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, root / name)
    project = Project(root)
    project.shrink()
    project.run("git", "init", "-q")
    project.commit()
    return project


@pytest.fixture
def cold(tmp_path):
    return clone(tmp_path / "cold")


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    project = clone(tmp_path_factory.mktemp("first") / "my project é")
    project.first_run = project.repro()
    project.commit()
    return project


@pytest.fixture
def project(finished, tmp_path):
    return finished.copy_to(tmp_path / "copy")


@pytest.fixture(scope="session")
def quickly_finished(tmp_path_factory):
    project = clone(tmp_path_factory.mktemp("quick") / "project")
    project.edit("params.yaml", "enabled: true", "enabled: false")
    project.edit("params.yaml", "effort: standard", "effort: fast")
    project.repro()
    project.commit()
    return project


@pytest.fixture
def quick(quickly_finished, tmp_path):
    """Without MLflow or refinement, for tests of what runs and what is kept."""
    return quickly_finished.copy_to(tmp_path / "copy")


@pytest.fixture(scope="session")
def swept(tmp_path_factory):
    project = clone(tmp_path_factory.mktemp("swept") / "a sweep")
    project.run(*EVALUATE, "-m", *POINTS)
    return project
