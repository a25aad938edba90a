"""Bring up to date the user's own DVC stages that make the model, data, labels or functions.

DVC orders stages by their `deps` alone, and dvc.yaml cannot list those of params.yaml: each must
be one path that exists, so no hf:// address, glob or null, and DVC would hash a data folder whole.
"""

import fnmatch
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ptqflow.data.labels.paired import PairedFile
from ptqflow.graph.files import locate_model, model_files
from ptqflow.utils.errors import InputError, brief, listing
from ptqflow.utils.files import read_json
from ptqflow.utils.functions import source_files
from ptqflow.workflow.config import Config
from ptqflow.workflow.layout import SETTINGS
from ptqflow.workflow.results.inputs import data_sources, function_names, label_sources, list_inputs

log = logging.getLogger(__name__)


def run_producers(config: Config) -> None:
    """From within stage configure, during which DVC leaves the repository unlocked."""
    # Importing DVC would slow every other stage.
    from dvc.repo import Repo

    with Repo() as repo:
        flags = flags_of_caller(Path(repo.tmp_dir), SETTINGS)
        if flags & {"-s", "--single-item", "--downstream"}:
            return  # The user wants no earlier stage run.
        unordered = _unordered_stages(repo)
        # What a list file or a model refers to can be read only once that file is made.
        for find_inputs in (_named_inputs, _listed_inputs):
            if not unordered:
                break
            inputs = _spellings(find_inputs(config))
            made = {stage: out for stage in unordered if (out := _needed_out(stage, inputs))}
            unordered = [stage for stage in unordered if stage not in made]
            if made:
                _reproduce(repo, made, flags)


def _unordered_stages(repo: Any) -> list[Any]:
    """Those that DVC puts neither before nor after stage configure."""
    from dvc.repo.graph import get_subgraph_of_nodes

    graph, ordered = repo.index.graph, set()
    for out in repo.index.outs:
        if out.fs_path == str(SETTINGS.absolute()):
            ordered.update(get_subgraph_of_nodes(graph, [out.stage]))
            ordered.update(get_subgraph_of_nodes(graph, [out.stage], downstream=True))
    return [stage for stage in graph if stage.cmd and not stage.frozen and stage not in ordered]


def _named_inputs(config: Config) -> Iterator[Path]:
    yield Path(config.model.path).expanduser()
    yield from (*data_sources(config.data), *label_sources(config.data))
    if table := config.quantize.profile_path:
        yield table
    for name in function_names(config, ("preprocess", "task")):
        yield from source_files(name)


def _listed_inputs(config: Config) -> Iterator[Path]:
    yield from model_files(locate_model(config.model.path))
    listed, _, described = list_inputs(config.model, config.data, config.preprocess)
    yield from described.values()
    for entries in listed.values():
        yield from (entry.label.path for entry in entries if isinstance(entry.label, PairedFile))
        for picture in {entry.path for entry in entries}:
            yield picture
            if config.preprocess.recipe.decoder != "none":
                # Where YOLO keeps its labels.
                yield (boxes := picture.absolute().with_suffix(".txt"))
                yield Path("labels".join(str(boxes).rsplit("images", 1)))


def _spellings(paths: Iterable[Path]) -> set[tuple[str, ...]]:
    """The parts of each path as written and with its links followed."""
    forms = os.path.abspath, os.path.realpath
    return {Path(form(path)).parts for path in paths for form in forms}


def _needed_out(stage: Any, inputs: set[tuple[str, ...]]) -> str | None:
    needed = (
        out
        for out in stage.outs
        if any(overlap(parts, Path(out.fs_path).parts) for parts in inputs)
    )
    return next((os.path.relpath(out.fs_path) for out in needed), None)


def overlap(pattern: tuple[str, ...], path: tuple[str, ...]) -> bool:
    """Whether one can lie in the other. The first may be a glob."""
    for wanted, part in zip(pattern, path, strict=False):
        if wanted == "**":
            break
        if part != wanted and not fnmatch.fnmatch(part, wanted):
            return False
    return True


def _reproduce(repo: Any, made: dict[Any, str], flags: set[str]) -> None:
    from dvc.exceptions import DvcException

    names, outs = [stage.addressing for stage in made], listing(made.values())
    log.info("First bringing %s up to date, for %s.", listing(names), outs)
    options = {
        "force": bool(flags & {"-f", "--force"}),
        "run_cache": "--no-run-cache" not in flags,
        "pull": "--pull" in flags,
        "allow_missing": "--allow-missing" in flags,
    }
    try:
        repo.scm_context.quiet = True
        ran = repo.reproduce(names, **options)
    except DvcException as error:
        raise InputError(
            f"An input could not be made: DVC {error} ({brief(error.__cause__ or error)}).\n"
            "Mend that stage, and run it all again."
        ) from error
    # The DVC that called knows nothing of this run, and finds it only in its run cache.
    finds_cached = options["run_cache"] and not options["force"]
    if again := [s.addressing for s in ran if s.cmd and not (finds_cached and _is_cached(s))]:
        log.warning(
            "DVC may run %s a second time, after the export. To have it run once and first, "
            "list %s under the `deps` of stage configure in dvc.yaml.",
            listing(again),
            outs,
        )


def _is_cached(stage: Any) -> bool:
    """Whether DVC's run cache takes it."""
    kept = (not o.persist and (o.use_cache or o.is_metric or o.is_plot) for o in stage.outs)
    return bool(stage.deps) and not stage.always_changed and all(kept)


def flags_of_caller(dvc_tmp: Path, out: Path) -> set[str]:
    """DVC notes its command line beside each output that it is writing."""
    lock = dvc_tmp / "rwlock"
    writers = read_json(lock).get("write", {}) if lock.is_file() else {}
    return set(writers.get(str(out.absolute()), {}).get("cmd", "").split())
