"""`ptqflow upgrade`: give a project the installed release's stage scripts and stage definitions."""

import json
import logging
from pathlib import Path
from typing import Any

from ptqflow.data.files.text import read_yaml
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import write_bytes
from ptqflow.utils.project import pipeline_files
from ptqflow.workflow.layout import STAGES
from ptqflow.workflow.results.user_files import new_kept_folder
from ptqflow.workflow.yaml_editing import dump_edited, load_editable

log = logging.getLogger(__name__)


def upgrade(root: Path) -> None:
    """Replace the files that are out of date, and leave a copy of each under kept/."""
    scripts = (f"stages/{stage}.py" for stage in STAGES)
    contents = {name: (pipeline_files() / name).read_bytes() for name in scripts}
    contents["dvc.yaml"] = _upgraded_pipeline(root / "dvc.yaml")
    copies = new_kept_folder()
    for name, content in contents.items():
        path = root / name
        if not path.exists():
            write_bytes(path, content)
            log.info("Added %s.", name)
        elif path.read_bytes() != content:
            # Without the suffix, DVC would take the copy of dvc.yaml for a second pipeline.
            copy = copies / f"{name}.old"
            write_bytes(root / copy, path.read_bytes())
            write_bytes(path, content)
            log.info("Replaced %s. Your copy is %s.", name, copy.as_posix())
    if (root / copies).exists():
        log.info("Carry over any edits of your own from the copies, and run `dvc repro`.")
    else:
        log.info("%s is up to date.", root)


def _upgraded_pipeline(path: Path) -> bytes:
    """The project's dvc.yaml, with everything that the release's stage definitions require."""
    template = pipeline_files() / "dvc.yaml"
    if not path.exists():
        return template.read_bytes()
    current = read_yaml(path)
    if not isinstance(current, dict) or not isinstance(current.get("stages"), dict):
        raise InputError(f"{path} has no `stages` section.\nRestore it, or delete it to renew it.")
    edited = load_editable(original := path.read_bytes())
    _merge(edited["stages"], read_yaml(template)["stages"])
    return original if edited == load_editable(original) else dump_edited(edited, indent_lists=True)


def _merge(current: Any, required: dict[str, Any]) -> None:
    """Merge the template's mapping `required` into the user's mapping `current`.

    The user's additions stay: extra `deps`, overrides in a `cmd`, and the `push: false` that keeps
    unencrypted weights private. New keys are inserted at the top, so comments stay where they are.
    """
    for key, value in required.items():
        present = current.get(key)
        if key not in current:
            current.insert(0, key, value)
        elif isinstance(value, dict) and isinstance(present, dict):
            _merge(present, value)
        elif isinstance(value, list) and isinstance(present, list):
            _merge_list(present, value)
        elif key == "cmd" and value.removeprefix("python ") in str(present):
            continue  # The user's command still runs the script, maybe with another Python.
        elif present != value:
            current[key] = _on_one_line(value)


def _merge_list(current: Any, required: list[Any]) -> None:
    """Merge a list such as `outs`, whose entries are names or mappings from a name to options."""
    for entry in required:
        name = next(iter(entry)) if isinstance(entry, dict) else entry
        with_options = [other for other in current if isinstance(other, dict) and name in other]
        if with_options and isinstance(entry, dict):
            _merge(with_options[0], entry)
        elif not with_options and entry not in current:
            if name in current:
                current[current.index(name)] = _on_one_line(entry)
            else:
                current.insert(0, entry)


def _on_one_line(value: Any) -> Any:
    """`value` in YAML's flow style. In block style, the next comment would end up inside it."""
    return load_editable(json.dumps(value).encode()) if isinstance(value, dict | list) else value
