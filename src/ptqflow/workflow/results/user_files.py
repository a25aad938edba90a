"""Move a user's files out of a stage's folder, to kept/, before the folder is replaced."""

import contextlib
import datetime
import logging
import re
import shutil
from pathlib import Path

from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import hash_file, read_document, read_json
from ptqflow.workflow.layout import RECORD, STALE_NOTE

log = logging.getLogger(__name__)

KEPT = Path("kept")
# The files that the stages of releases 0.1.0 and 0.2.0 wrote. Their stage.json does not list them.
OLD_RESULT_FILES = re.compile(
    r"(model|pinned)\.onnx(\.data)?|companions/.+|(calibration|tuning|evaluation)/samples\.(bin|json)"
    r"|(data|statistics|plan|summary|evaluation|metrics|samples)\.json"
    r"|(histograms|sensitivities|plan)\.npz|layers\.csv|report\.html"
)


def files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def new_kept_folder() -> Path:
    """A folder under kept/ that is named by the time, so that no earlier copy is overwritten."""
    return KEPT / f"{datetime.datetime.now():%Y-%m-%d_%H-%M-%S_%f}"


def move_out(folder: Path, edited_too: bool = False) -> None:
    if not (names := users_files(folder, edited_too)):
        return
    kept = new_kept_folder() / folder.name
    for name in names:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(folder / name, kept / name)
    moved = listing(names)
    log.warning("%s is replaced whole, so your files were moved to %s: %s.", folder, kept, moved)


def users_files(folder: Path, edited_too: bool = False) -> list[str]:
    """The files that no stage wrote. With `edited_too`, also exported files the user has edited."""
    written, exported = {RECORD, STALE_NOTE}, dict[str, str]()
    with contextlib.suppress(InputError):
        exported = read_document(folder, "manifest")["files"]
        written |= {"manifest.json", *exported}
    with contextlib.suppress(InputError):
        if "files" in (record := read_json(folder / RECORD)):
            written.update(record["files"])
        elif not exported:
            written.update(filter(OLD_RESULT_FILES.fullmatch, files_in(folder)))
    names = files_in(folder)
    checked = [n for n in names if edited_too and n in exported and (folder / n).is_file()]
    edited = {name for name in checked if hash_file(folder / name) != exported[name]}
    return [name for name in names if name not in written or name in edited]
