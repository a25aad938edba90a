"""Keep unencrypted weights out of `dvc push` while export.encrypt is on.

`dvc push` runs none of our code, and dvc.yaml cannot derive `push: false` from a setting. So the
flag is written into DVC's files, where it also covers results that were cached earlier.
"""

import contextlib
import logging
import os
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap

from ptqflow.export.bundle import is_encrypted
from ptqflow.graph.files import model_files
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import write_bytes
from ptqflow.workflow.config import Config
from ptqflow.workflow.layout import OUTS
from ptqflow.workflow.yaml_editing import dump_edited, load_editable

log = logging.getLogger(__name__)

# The `desc` that marks a `push: false` as ours. A flag without this mark is never removed.
REASON = "Plain weights, held back while export.encrypt is on"


def update_push_flags(config: Config) -> None:
    """Add or remove `push: false`. DVC unlocks its files while a stage runs, so this is safe."""
    pipeline = Path("dvc.yaml")
    has_flags = pipeline.is_file() and REASON in pipeline.read_text("utf-8")
    if not config.export.encrypt and not has_flags:
        return
    from dvc.repo import Repo  # Importing DVC would slow every other stage.

    unencrypted = _unencrypted_weights(config) if config.export.encrypt else []
    held, released = list[str](), list[str]()
    with Repo() as repo:
        for out in repo.index.outs:
            path = Path(out.fs_path)
            has_weights = any(file.is_relative_to(path) for file in unencrypted)
            if has_weights and out.use_cache and out.can_push and not out.stage.is_repo_import:
                if _set_flag(out, hold=True):
                    held.append(os.path.relpath(path))
            # Keep flags outside this project's folder: another project may have set them.
            elif not has_weights and out.annot.desc == REASON and path.is_relative_to(Path.cwd()):
                _set_flag(out, hold=False)
                released.append(os.path.relpath(path))
    if held:
        log.info("export.encrypt is on, so `dvc push` leaves out %s.", listing(held))
    if released:
        log.info("`dvc push` takes %s again.", listing(released))


def _unencrypted_weights(config: Config) -> list[Path]:
    paths = [OUTS[name] for name in ("preprocess", "calibrate", "quantize")]
    if not is_encrypted(OUTS["export"]):
        # An earlier, unencrypted export stays on disk until a new export replaces it.
        paths.append(OUTS["export"])
    paths.append(model := Path(config.model.path).expanduser())
    # The model may not exist yet, if one of the user's DVC stages makes it.
    with contextlib.suppress(InputError):
        paths += model_files(model)
    # Resolve only the folder, since the file itself may be a link into DVC's cache.
    return [path.parent.resolve() / path.name for path in paths]


def _set_flag(out: Any, hold: bool) -> bool:
    """Add or remove `push: false`. Return False if the user has set `push` explicitly."""
    file = Path(out.stage.path)
    is_pipeline = file.suffix != ".dvc"
    content = load_editable(file.read_bytes())
    stage = content["stages"].get(out.stage.name, {}) if is_pipeline else content
    entries = stage.get("outs", [])
    if is_pipeline:
        names = [entry if isinstance(entry, str) else str(next(iter(entry))) for entry in entries]
    else:
        names = [str(entry["path"]) for entry in entries]
    if out.def_path not in names:
        cause = f"export.encrypt is set, and `dvc push` would send the plain weights in {out}."
        raise InputError(f"{cause}\nGive that output `push: false` in {os.path.relpath(file)}.")
    index = names.index(out.def_path)
    if isinstance(entries[index], str):
        _expand_entry(entries, index)
    flags = entries[index][out.def_path] if is_pipeline else entries[index]
    if hold and "push" in flags:
        return False
    if hold:
        flags.insert(0, "push", False)
        if "desc" not in flags:
            flags.insert(0, "desc", REASON)
    elif flags.keys() <= {"desc", "push"}:
        _collapse_entry(entries, index)
    else:
        del flags["desc"]
        flags.pop("push", None)
    write_bytes(file, dump_edited(content, indent_lists=is_pipeline))
    return True


def _expand_entry(entries: Any, index: int) -> None:
    """Turn `- path` into `- path: {}`, and keep the comment that follows it in place."""
    flags = CommentedMap()
    if comment := entries.ca.items.pop(index, None):
        flags.ca.items["push"] = [None, None, comment[0], None]
    entries[index] = {entries[index]: flags}


def _collapse_entry(entries: Any, index: int) -> None:
    ((path, flags),) = entries[index].items()
    entries[index] = path
    if comment := flags.ca.items.get("push"):
        entries.ca.items[index] = [comment[2], None, None, None]
