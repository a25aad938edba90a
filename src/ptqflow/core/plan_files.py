"""plan.json and plan.npz as a pair: both hold one id, and they are replaced together."""

import contextlib
import hashlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from ptqflow.utils.errors import ExistsError, InputError
from ptqflow.utils.files import (
    hash_json,
    read_arrays,
    read_document,
    scratch_beside,
    write_document,
)

Arrays = dict[str, np.ndarray]

ID_KEY = "pair_id"
STAGED_NAME = re.compile(r"plan-[0-9a-f]{16}\.npz")


def write_plan(folder: Path, content: dict[str, Any], arrays: Arrays) -> None:
    """The arrays wait under their id until plan.json names it, so a kill leaves a whole plan."""
    _check_destination(folder)
    digest = hashlib.sha256(hash_json(content).encode())
    for array in arrays.values():
        digest.update(array.tobytes())
    pair_id = digest.hexdigest()[:16]
    staged = _staged(folder, pair_id)
    with scratch_beside(staged) as scratch:
        np.savez(scratch / staged.name, allow_pickle=False, **arrays, **{ID_KEY: np.array(pair_id)})
        (scratch / staged.name).replace(staged)
    write_document(folder, "plan", content | {ID_KEY: pair_id})
    staged.replace(folder / "plan.npz")
    for leftover in folder.iterdir():
        if STAGED_NAME.fullmatch(leftover.name):
            leftover.unlink()


def read_plan(folder: Path) -> tuple[dict[str, Any], Arrays]:
    """Releases up to 0.2.0 wrote no id into either file."""
    content = read_document(folder, "plan")
    staged = _staged(folder, pair_id := content.get(ID_KEY))
    arrays = read_arrays(staged if staged.is_file() else folder / "plan.npz")
    if str(arrays.pop(ID_KEY, None)) != str(pair_id):
        raise InputError(
            f"plan.json and plan.npz in {folder} are from two different plans.\n"
            "Copy both again, from the same folder."
        )
    return content, arrays


def _staged(folder: Path, pair_id: object) -> Path:
    return folder / f"plan-{pair_id}.npz"


def _check_destination(folder: Path) -> None:
    with contextlib.suppress(InputError):
        read_document(folder, "plan")
        return
    for name in ("plan.json", "plan.npz"):
        if (folder / name).exists():
            raise ExistsError(
                f"{folder / name} exists, and is no part of a plan that ptqflow can read.\n"
                "Choose another folder, or move that file."
            )
