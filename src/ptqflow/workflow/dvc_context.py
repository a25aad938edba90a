"""What a process can learn about the DVC command that started it."""

import os
from pathlib import Path

from ptqflow.utils.files import read_json
from ptqflow.workflow.layout import STAGES


def dvc_stage() -> str | None:
    """The pipeline stage that DVC is running in this process, or None for a run by hand."""
    name = os.environ.get("DVC_STAGE", "").rpartition(":")[2]
    return name if name in STAGES else None


def dvc_flags(out: Path) -> set[str]:
    """The words of the DVC command that is writing `out`, which DVC records in its lock file."""
    lock = _repository() / ".dvc/tmp/rwlock"
    writers = read_json(lock).get("write", {}) if lock.is_file() else {}
    return set(writers.get(str(out.absolute()), {}).get("cmd", "").split())


def original_project() -> Path:
    """The project's lasting folder. `dvc exp run --temp` works in a copy that it then deletes."""
    root = Path(os.environ.get("DVC_ROOT", _repository())).absolute()
    return root / Path.cwd().relative_to(_repository())


def _repository() -> Path:
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if (folder / ".dvc").is_dir()), here)
