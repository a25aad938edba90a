"""Find a project, and read its params.yaml."""

from pathlib import Path
from typing import Any

from ptqflow.data.files.text import read_yaml
from ptqflow.utils.errors import InputError
from ptqflow.utils.options import unknown_key
from ptqflow.workflow.config import default_values


def find_project(folder: Path | None = None) -> Path:
    """The project that is at `folder`, or by default the one around the working folder."""
    start = folder.expanduser().absolute() if folder else Path.cwd()
    for root in [start] if folder else [start, *start.parents]:
        if (root / "stages/configure.py").is_file():
            return root
    raise InputError(
        f"{start} is not a ptqflow project: it has no stages/configure.py.\n"
        "Go to a project's folder, or create a project with `ptqflow init`."
    )


def read_params(root: Path) -> dict[str, Any]:
    """The project's settings, with defaults for the keys that its params.yaml lacks."""
    path = root / "params.yaml"
    if not isinstance(written := read_yaml(path) or {}, dict):
        raise InputError(f"{path} holds no keys.\nValid keys: {', '.join(default_values())}.")
    return with_defaults(written)


def with_defaults(written: dict[str, Any]) -> dict[str, Any]:
    values = default_values()
    for key, value in written.items():
        if key not in values:
            raise unknown_key(str(key), list(values))
        is_section = isinstance(values[key], dict) and isinstance(value, dict | None)
        values[key] = values[key] | (value or {}) if is_section else value
    return values
