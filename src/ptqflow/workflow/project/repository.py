"""Make sure that a folder lies in a git and a DVC repository."""

import logging
import os
import subprocess
import sys
from pathlib import Path

from ptqflow.utils.errors import InputError, brief

log = logging.getLogger(__name__)

# Lines for .gitignore. DVC adds the stages' outputs itself.
IGNORED = ("/.ptqflow", "/mlflow.db*", "/mlruns", ".*.partial", "__pycache__")


def ensure_repository(folder: Path) -> None:
    if (git_root := enclosing(folder, ".git")) is None:
        _run(folder, "git", "init", "--quiet")
        git_root = folder
    dvc = sys.executable, "-m", "dvc"
    if (dvc_root := enclosing(folder, ".dvc")) is None or not dvc_root.is_relative_to(git_root):
        _run(folder, *dvc, "init", "--quiet", *([] if git_root == folder else ["--subdir"]))
        with (folder / ".dvc/config").open("a") as config:
            config.write("[core]\n    analytics = false\n    check_update = false\n")
    elif _run(folder, *dvc, "config", "hydra.enabled", check=False).strip().lower() == "true":
        log.warning("DVC's hydra.enabled is on, which would erase edits. Switch it off.")
    ignore = folder / ".gitignore"
    present = ignore.read_bytes() if ignore.exists() else b""
    if missing := [line for line in IGNORED if line.encode() not in present.splitlines()]:
        gap = "\n" if present and not present.endswith(b"\n") else ""
        with ignore.open("a", encoding="utf-8") as file:
            file.write(gap + "\n".join(missing) + "\n")


def enclosing(folder: Path, marker: str) -> Path | None:
    """The nearest folder, from `folder` upwards, that holds `marker`."""
    return next((above for above in (folder, *folder.parents) if (above / marker).exists()), None)


def _run(folder: Path, *command: str, check: bool = True) -> str:
    environment = os.environ | {"DVC_NO_ANALYTICS": "1"}
    try:
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    except FileNotFoundError:
        raise InputError(
            f"{command[0]} is not installed.\nInstall it, and run init again."
        ) from None
    if check and done.returncode:
        raise InputError(
            f"`{' '.join(command)}` failed: {brief(RuntimeError(done.stderr))}\n"
            "Fix that, and run init again."
        )
    return done.stdout
