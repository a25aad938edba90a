"""Say in the report and in the export's folder when the export is not that of the settings.

A mark makes DVC see the folder as changed, so it does not outlive the next run or checkout.
"""

import contextlib
import hashlib
import html
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ptqflow.export.privacy import public_settings
from ptqflow.utils.console import wording
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import clear_leftovers, read_json, scratch_beside
from ptqflow.utils.paths import without_paths
from ptqflow.utils.redaction import redact, redacted_brief
from ptqflow.workflow.layout import OUTS, RECORD, STALE_NOTE, dvc_stage
from ptqflow.workflow.results.identity import changes

log = logging.getLogger(__name__)

PAGE_NAME = "report.html"
EXPORT, REPORT = OUTS["export"], OUTS["evaluate"]
BANNER = re.compile(rb'<p id="stale".*?</p>\n', re.DOTALL)
# Its own style, since the page may be an older release's.
STYLE = (
    "background: #8f1d1d; color: #fff; font-size: 16px; padding: 12px 16px; margin: 0 0 16px; "
    "border-radius: 4px; white-space: pre-line; overflow-wrap: anywhere"
)


@dataclass
class Progress:
    has_valid_settings: bool = False


def is_marked(folder: Path) -> bool:
    if (page := folder / PAGE_NAME).is_file():
        return bool(BANNER.search(page.read_bytes()))
    return (folder / STALE_NOTE).exists()


def mark_outdated(identities: dict[str, dict[str, Any]]) -> None:
    """Before any stage runs, because one that is killed can mark nothing."""
    for folder, mark in ((EXPORT, _mark_export), (REPORT, _mark_report)):
        clear_leftovers(folder)
        try:
            # The export's record holds no paths, so none are compared.
            stages = public_settings(read_json(folder / RECORD)["stages"]).items()
            now = public_settings(identities)
            changed = [what for name, was in stages for what in changes(was, now[name])]
        except InputError:
            # Stage configure removes the record of an export that has another password.
            changed = [f"the password or {RECORD}"]
        why = f"Changed since: {listing(dict.fromkeys(changed))}.\nRun `dvc repro` to its end."
        mark(why if changed else None)


@contextlib.contextmanager
def marking_failure() -> Iterator[Progress]:
    """Around a stage under DVC. A run by hand changes none of DVC's files."""
    progress = Progress()
    try:
        yield progress
    except BaseException as ending:
        # The commands turn an error into an exit.
        error = ending.__context__ if isinstance(ending, SystemExit) else ending
        if (stage := dvc_stage()) and isinstance(error, Exception):
            why = f"Stage {stage} failed: {redact(wording(error))}"
            # The export gets passed on, and an error about the data may quote a sample.
            may_quote = progress.has_valid_settings and stage != "export"
            _mark_export(f"Stage {stage} failed." if may_quote else without_paths(why))
            _mark_report(why, is_refusal=stage == "export")
        raise
    if dvc_stage() == "export":
        _mark_report(None)


def _mark_export(why: str | None) -> None:
    if why is None:
        (EXPORT / STALE_NOTE).unlink(missing_ok=True)
    elif EXPORT.is_dir():
        text = f"This export is stale: it is whole, but from an earlier run.\n{why}\n"
        _replace(EXPORT / STALE_NOTE, text.encode(errors="replace"))


def _mark_report(why: str | None, is_refusal: bool = False) -> None:
    if not (page := REPORT / PAGE_NAME).is_file():
        return
    marked = page.read_bytes()
    content = BANNER.sub(b"", marked, count=1)
    if why is not None:
        title = "This model was not exported." if is_refusal else "This report is stale."
        if EXPORT.is_dir():
            title += f" The export in {EXPORT.as_posix()} is stale: it is from an earlier run."
        banner = f'<p id="stale" style="{STYLE}"><b>{title}</b>\n{html.escape(why)}</p>\n'
        content = content.replace(b"<body>\n", b"<body>\n" + banner.encode(errors="replace"), 1)
    if content != marked:
        _replace(page, content)


def _replace(path: Path, content: bytes) -> None:
    """Never in place: the file may be a link into DVC's cache."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        with scratch_beside(path.parent) as scratch:
            (scratch / path.name).write_bytes(content)
            (scratch / path.name).replace(path)
        # Without --force, `dvc checkout` and `dvc pull` replace only files that the cache holds.
        with Repo() as repo:
            digest = hashlib.md5(content, usedforsecurity=False).hexdigest()
            repo.cache.local.add(str(path.absolute()), repo.fs, digest)
    except (OSError, DvcException) as error:
        log.warning("%s could not be marked: %s", path, redacted_brief(error))
