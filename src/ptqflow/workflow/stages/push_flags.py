"""Keep plain weights out of `dvc push` while export.encrypt is on.

`dvc push` runs none of our code, and dvc.yaml cannot derive `push: false` from a setting. So the
flag is written into DVC's files, where it also covers results that were cached earlier.
"""

import contextlib
import io
import logging
import os
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from ptqflow.export.bundle import is_encrypted
from ptqflow.graph.files import model_files
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import write_bytes
from ptqflow.workflow.config import Config
from ptqflow.workflow.layout import OUTS

log = logging.getLogger(__name__)

# Tells our flags from the user's, which are never changed.
REASON = "Plain weights, held back while export.encrypt is on"


def update_push_flags(config: Config) -> None:
    """From within a stage, during which DVC leaves the repository unlocked."""
    pipeline = Path("dvc.yaml")
    if not (
        config.export.encrypt or (pipeline.is_file() and REASON in pipeline.read_text("utf-8"))
    ):
        return
    # Importing DVC would slow every other stage.
    from dvc.repo import Repo

    plain = _plain_weights(config) if config.export.encrypt else []
    held, released = list[str](), list[str]()
    with Repo() as repo:
        for out in repo.index.outs:
            path = Path(out.fs_path)
            is_plain = any(file.is_relative_to(path) for file in plain)
            if is_plain and out.use_cache and out.can_push and not out.stage.is_repo_import:
                held += [os.path.relpath(path)] * _set_flag(out, hold=True)
            # Another project in the repository may need the flags that are not in our folder.
            elif not is_plain and out.annot.desc == REASON and path.is_relative_to(Path.cwd()):
                released += [os.path.relpath(path)] * _set_flag(out, hold=False)
    if held:
        log.info("export.encrypt is on, so `dvc push` leaves out %s.", listing(held))
    if released:
        log.info("`dvc push` takes %s again.", listing(released))


def _plain_weights(config: Config) -> list[Path]:
    paths = [OUTS[name] for name in ("preprocess", "calibrate", "quantize")]
    if not is_encrypted(OUTS["export"]):
        # The earlier export stays until a new one passes the gate.
        paths.append(OUTS["export"])
    paths.append(model := Path(config.model.path).expanduser())
    # A stage of the user's may have yet to make the model.
    with contextlib.suppress(InputError):
        paths += model_files(model)
    # The file itself may be a link into DVC's cache.
    return [path.parent.resolve() / path.name for path in paths]


def _set_flag(out: Any, hold: bool) -> bool:
    """False where the user's own `push: true` stands. DVC's writer would reformat the file."""
    file, yaml = Path(out.stage.path), YAML()
    is_pipeline = file.suffix != ".dvc"
    yaml.preserve_quotes, yaml.width = True, 2**16
    if is_pipeline:
        yaml.indent(mapping=2, sequence=4, offset=2)
    content = yaml.load(file.read_bytes())
    entries = (content["stages"].get(out.stage.name, {}) if is_pipeline else content).get(
        "outs", []
    )
    names = [_path_of(entry, is_pipeline) for entry in entries]
    if out.def_path not in names:
        raise InputError(
            f"export.encrypt is set, and `dvc push` would send the plain weights in {out}.\n"
            f"Give that output `push: false` in {os.path.relpath(file)}."
        )
    index = names.index(out.def_path)
    if isinstance(entries[index], str):
        _give_flags(entries, index)
    flags = entries[index][out.def_path] if is_pipeline else entries[index]
    if hold and "push" in flags:
        return False
    if hold:
        flags.insert(0, "push", False)
        if "desc" not in flags:
            flags.insert(0, "desc", REASON)
    elif flags.keys() <= {"desc", "push"}:
        _drop_flags(entries, index)
    else:
        del flags["desc"]
        flags.pop("push", None)
    yaml.dump(content, text := io.BytesIO())
    write_bytes(file, text.getvalue())
    return True


def _path_of(entry: Any, is_pipeline: bool) -> str:
    if not is_pipeline:
        return str(entry["path"])
    return entry if isinstance(entry, str) else str(next(iter(entry)))


def _give_flags(entries: Any, index: int) -> None:
    """A blank line or a comment after the entry belongs to its last key, or it would move."""
    flags = CommentedMap()
    if comment := entries.ca.items.pop(index, None):
        flags.ca.items["push"] = [None, None, comment[0], None]
    entries[index] = {entries[index]: flags}


def _drop_flags(entries: Any, index: int) -> None:
    ((path, flags),) = entries[index].items()
    entries[index] = path
    if comment := flags.ca.items.get("push"):
        entries.ca.items[index] = [comment[2], None, None, None]
