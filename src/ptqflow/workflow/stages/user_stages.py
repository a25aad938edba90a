"""Run the user's own DVC stages that make the model, data, labels or functions.

DVC orders stages by their `deps`, but the inputs named in params.yaml cannot be listed there. A dep
must be one existing path, so it cannot be an hf:// address, a glob or null, and DVC would hash a
whole data folder.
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
from ptqflow.workflow.config import Config
from ptqflow.workflow.dvc_context import dvc_flags
from ptqflow.workflow.layout import SETTINGS
from ptqflow.workflow.results.inputs import data_sources, function_names, label_sources, list_inputs
from ptqflow.workflow.results.sources import source_files

log = logging.getLogger(__name__)


def run_user_stages(config: Config) -> None:
    """Stage configure can call DVC here, since DVC unlocks the repository while a stage runs."""
    # Importing DVC would slow every other stage.
    from dvc.repo import Repo

    with Repo() as repo:
        flags = dvc_flags(SETTINGS)
        if flags & {"-s", "--single-item", "--downstream"}:
            return  # These flags ask DVC to skip earlier stages.
        unordered = _unordered_stages(repo)
        # Two rounds, since a list file or a model must exist before the files it names are known.
        for find_inputs in (_named_inputs, _listed_inputs):
            if not unordered:
                break
            inputs = _path_parts(find_inputs(config))
            needed = {stage: out for stage in unordered if (out := _needed_out(stage, inputs))}
            unordered = [stage for stage in unordered if stage not in needed]
            if needed:
                _reproduce(repo, needed, flags)


def _unordered_stages(repo: Any) -> list[Any]:
    """The stages that are neither upstream nor downstream of stage configure."""
    from dvc.repo.graph import get_subgraph_of_nodes

    graph, ordered = repo.index.graph, set()
    for out in repo.index.outs:
        if out.fs_path == str(SETTINGS.absolute()):
            ordered.update(get_subgraph_of_nodes(graph, [out.stage]))
            ordered.update(get_subgraph_of_nodes(graph, [out.stage], downstream=True))
    return [stage for stage in graph if stage.cmd and not stage.frozen and stage not in ordered]


def _named_inputs(config: Config) -> Iterator[Path]:
    """The paths that the settings name directly."""
    yield Path(config.model.path).expanduser()
    yield from (*data_sources(config.data), *label_sources(config.data))
    if table := config.quantize.profile_path:
        yield table
    for name in function_names(config, ("preprocess", "task")):
        yield from source_files(name)


def _listed_inputs(config: Config) -> Iterator[Path]:
    """The files that the named inputs lead to: external weights, config files, samples, labels."""
    yield from model_files(locate_model(config.model.path))
    listed, _, config_files = list_inputs(config.model, config.data, config.preprocess)
    yield from config_files.values()
    for entries in listed.values():
        yield from (entry.label.path for entry in entries if isinstance(entry.label, PairedFile))
        for image in {entry.path for entry in entries}:
            yield image
            if config.preprocess.recipe.decoder != "none":
                # YOLO's label file is beside the image, or in a parallel folder `labels`.
                yield (boxes := image.absolute().with_suffix(".txt"))
                yield Path("labels".join(str(boxes).rsplit("images", 1)))


def _path_parts(paths: Iterable[Path]) -> set[tuple[str, ...]]:
    """The parts of each path as written and with its links followed."""
    forms = os.path.abspath, os.path.realpath
    return {Path(form(path)).parts for path in paths for form in forms}


def _needed_out(stage: Any, inputs: set[tuple[str, ...]]) -> str | None:
    """The first of the stage's outputs that overlaps an input, or None."""
    for out in stage.outs:
        if any(overlap(parts, Path(out.fs_path).parts) for parts in inputs):
            return os.path.relpath(Path(out.fs_path))
    return None


def overlap(pattern: tuple[str, ...], path: tuple[str, ...]) -> bool:
    """Whether either path can lie inside the other. `pattern` may be a glob."""
    for wanted, part in zip(pattern, path, strict=False):
        if wanted == "**":
            break
        if part != wanted and not fnmatch.fnmatch(part, wanted):
            return False
    return True


def _reproduce(repo: Any, needed: dict[Any, str], flags: set[str]) -> None:
    from dvc.exceptions import DvcException

    names, outs = [stage.addressing for stage in needed], listing(needed.values())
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
            "Fix that stage, and run it all again."
        ) from error
    # The outer DVC command does not know of this run. It repeats any stage not in its run cache.
    uses_run_cache = options["run_cache"] and not options["force"]
    again = [
        stage.addressing
        for stage in ran
        if stage.cmd and not (uses_run_cache and _is_cached(stage))
    ]
    if again:
        log.warning(
            "DVC may run %s a second time, after the export. To have it run once and first, "
            "list %s under the `deps` of stage configure in dvc.yaml.",
            listing(again),
            outs,
        )


def _is_cached(stage: Any) -> bool:
    """Whether DVC's run cache accepts the stage."""
    cacheable = (
        not out.persist and (out.use_cache or out.is_metric or out.is_plot) for out in stage.outs
    )
    return bool(stage.deps) and not stage.always_changed and all(cacheable)
