"""Write and read plan.json and plan.npz as a pair."""

import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from ptqflow.utils import files
from ptqflow.utils.errors import ExistsError, InputError

Arrays = dict[str, np.ndarray]

MAIN_GRAPH = "main"
STAGED_NAME = re.compile(r"plan-[0-9a-f]{16}\.npz")


def write_plan(folder: Path, content: dict[str, Any], arrays: Arrays) -> None:
    """Replace both files so that a kill at any point leaves either the old plan or the new one.

    The arrays are saved as plan-<hash>.npz, then plan.json records that hash, and only then are
    the arrays renamed to plan.npz. `read_plan` looks for them under both names.
    """
    _check_destination(folder)
    version = np.array(files.FORMAT_VERSIONS["plan"])
    with files.scratch_beside(folder / "plan.npz") as scratch:
        np.savez(scratch / "plan.npz", allow_pickle=False, format_version=version, **arrays)
        digest = files.hash_file(scratch / "plan.npz")
        staged = (scratch / "plan.npz").replace(_staged_path(folder, digest))
    files.write_document(folder, "plan", {"arrays_sha256": digest} | content)
    staged.replace(folder / "plan.npz")
    for leftover in folder.iterdir():
        if STAGED_NAME.fullmatch(leftover.name):
            leftover.unlink()


def read_plan(folder: Path) -> tuple[dict[str, Any], Arrays]:
    """Return the contents of plan.json and plan.npz. Refuse files from two different plans."""
    content, path = files.read_document(folder, "plan"), folder / "plan.npz"
    with files.parsing(folder / "plan.json"):
        if content["format_version"] < 3:
            # Formats 1 and 2 store no hash, and their plan.json is just the main graph's entry.
            # Their plan.npz has no "format_version", so a file that has one is from another plan.
            arrays = files.read_arrays(path)
            is_pair = "format_version" not in arrays
            content = {"passes": None, "graphs": {MAIN_GRAPH: content}}
        else:
            staged = _staged_path(folder, content["arrays_sha256"])
            path = staged if staged.is_file() else path
            arrays = files.read_arrays(path)
            is_pair = files.hash_file(path) == content["arrays_sha256"]
    if not is_pair:
        raise InputError(
            f"plan.json and plan.npz in {folder} are from two different plans, or plan.npz was "
            "changed.\nCopy both again, from the same folder."
        )
    return content, arrays


def _staged_path(folder: Path, digest: str) -> Path:
    return folder / f"plan-{digest[:16]}.npz"


def _check_destination(folder: Path) -> None:
    """Only a plan's files may be overwritten, not another program's files of the same names."""
    with contextlib.suppress(InputError):
        files.read_document(folder, "plan")
        return
    for name in ("plan.json", "plan.npz"):
        if (folder / name).exists():
            raise ExistsError(
                f"{folder / name} exists, and is not part of a plan that ptqflow can read.\n"
                "Choose another folder, or move that file."
            )
