"""Each test_NAME.py here compares ptqflow with what reference/NAME.py wrote in other libraries."""

import subprocess
import tempfile
from pathlib import Path

import pytest
from chip_nets import python_of
from filelock import FileLock


def name_of(node):
    return node.path.stem.removeprefix("test_")


@pytest.fixture(scope="session")
def all_references(request, tmp_path_factory, worker_id):
    """PyTorch is slow to import, so one process writes them for all tests and workers."""
    root = tmp_path_factory.getbasetemp()
    folder = (root if worker_id == "master" else root.parent) / "references"
    names = {name_of(item) for item in request.session.items if "references" in item.fixturenames}
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            draft = Path(tempfile.mkdtemp(dir=folder.parent))
            script = Path(__file__).with_name("write_references.py")
            subprocess.run([python_of("libraries"), script, draft, *sorted(names)], check=True)
            draft.rename(folder)
    return folder


@pytest.fixture(scope="module")
def references(request, all_references):
    """The folder that this test file's reference script filled."""
    return all_references / name_of(request.node)
