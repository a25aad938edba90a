"""Let a stage under DVC copy the result that a sweep, or a run by hand, left in the store."""

import filecmp
import os
from collections.abc import Iterable
from pathlib import Path

from ptqflow.workflow.layout import OUTS
from ptqflow.workflow.results import store
from ptqflow.workflow.stages.user_stages import flags_of_caller

RECOMPUTING = {"-f", "--force", "--no-run-cache"}


def stored_result(name: str, key: str, upstream: Iterable[str]) -> Path | None:
    here = Path.cwd()
    repository = next((f for f in (here, *here.parents) if (f / ".dvc").is_dir()), here)
    if flags_of_caller(repository / ".dvc/tmp", OUTS[name]) & RECOMPUTING:
        return None
    # `dvc exp run --temp` works in a copy that has no store. DVC_ROOT names the original.
    project = Path(os.environ.get("DVC_ROOT", repository), here.relative_to(repository))
    # An out that was pulled from another kind of CPU has the same key and other bytes.
    for earlier in upstream:
        twin = project / store.place_of(earlier, store.key_of(OUTS[earlier]) or "")
        if twin.is_dir() and not _same_files(twin, OUTS[earlier]):
            return None
    folder = project / store.place_of(name, key)
    return folder if store.key_of(folder) == key else None


def _same_files(folder: Path, other: Path) -> bool:
    names = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return len(filecmp.cmpfiles(folder, other, names, shallow=False)[0]) == len(names)
