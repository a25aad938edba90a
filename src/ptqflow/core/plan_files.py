"""Write and read plan.json and plan.npz as a pair, and bring older formats up to format 3."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from ptqflow.utils.errors import ExistsError, InputError
from ptqflow.utils.files import (
    FORMAT_VERSIONS,
    hash_file,
    parsing,
    read_arrays,
    read_document,
    scratch_beside,
    write_document,
)

Arrays = dict[str, np.ndarray]

MAIN_GRAPH = "main"
STAGED_NAME = re.compile(r"plan-[0-9a-f]{16}\.npz")


def write_plan(folder: Path, content: dict[str, Any], arrays: Arrays) -> None:
    """Replace both files so that a kill at any point leaves either the old plan or the new one.

    The arrays are first staged under a name made from their hash. Once plan.json holds that hash,
    `read_plan` finds them under either name.
    """
    _check_destination(folder)
    version = np.array(FORMAT_VERSIONS["plan"])
    with scratch_beside(folder / "plan.npz") as scratch:
        np.savez(scratch / "plan.npz", allow_pickle=False, format_version=version, **arrays)
        digest = hash_file(scratch / "plan.npz")
        staged = (scratch / "plan.npz").replace(_staged_path(folder, digest))
    write_document(folder, "plan", {"arrays_sha256": digest} | content)
    staged.replace(folder / "plan.npz")
    for leftover in folder.iterdir():
        if STAGED_NAME.fullmatch(leftover.name):
            leftover.unlink()


def read_plan(folder: Path) -> tuple[dict[str, Any], Arrays]:
    """Return plan.json in the layout of format 3, and the arrays that belong to it."""
    content, path = read_document(folder, "plan"), folder / "plan.npz"
    with parsing(folder / "plan.json"):
        if content["format_version"] < 3:
            # These formats have no hash, but their arrays have no "format_version" either.
            arrays = read_arrays(path)
            is_pair = "format_version" not in arrays
            graphs: dict[str, Any] = {}
            _flatten(content, MAIN_GRAPH, "", graphs)
            content = {"passes": None, "graphs": graphs}
        else:
            staged = _staged_path(folder, content["arrays_sha256"])
            path = staged if staged.is_file() else path
            arrays = read_arrays(path)
            is_pair = hash_file(path) == content["arrays_sha256"]
    if not is_pair:
        raise InputError(
            f"plan.json and plan.npz in {folder} are from two different plans, or plan.npz was "
            "changed.\nCopy both again, from the same folder."
        )
    return content, arrays


def unused_graph_key(name: str, taken: Collection[str]) -> str:
    """Subgraphs of different parents may have the same name, so a repeated name gets a number."""
    return f"{name}#{len(taken)}" if name in taken else name


def _flatten(entry: dict[str, Any], name: str, prefix: str, graphs: dict[str, Any]) -> str:
    """Add a graph of format 1 or 2, which nested its subgraphs, to `graphs`. Return its key."""
    key = unused_graph_key(name, graphs)
    graphs[key] = entry | {"array_prefix": prefix}
    graphs[key]["bodies"] = {
        child_name: _flatten(child, child_name, f"{prefix}{number}_", graphs)
        for number, (child_name, child) in enumerate(entry.get("bodies", {}).items())
    }
    return key


def _staged_path(folder: Path, digest: str) -> Path:
    return folder / f"plan-{digest[:16]}.npz"


def _check_destination(folder: Path) -> None:
    """Only a plan's files may be overwritten, not another program's files of the same names."""
    with contextlib.suppress(InputError):
        read_document(folder, "plan")
        return
    for name in ("plan.json", "plan.npz"):
        if (folder / name).exists():
            raise ExistsError(
                f"{folder / name} exists, and is not part of a plan that ptqflow can read.\n"
                "Choose another folder, or move that file."
            )
