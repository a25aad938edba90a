"""The first stage: check the settings, and write what each later stage depends on, for DVC.

It also runs the user's own DVC stages that make the model, data, labels or functions.
Listing those inputs as `deps` in dvc.yaml would not work: a dep cannot be an hf:// address, a glob
or null, and DVC would hash a whole folder even if only a few of its samples are used.
"""

import fnmatch
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ptqflow.backends.targets import TARGETS
from ptqflow.data.labels.paired import PairedFile
from ptqflow.export.bundle import has_another_password
from ptqflow.export.package import check_package
from ptqflow.folders.source import float_files
from ptqflow.utils.errors import InputError, brief, listing
from ptqflow.utils.files import write_json
from ptqflow.utils.progress import running
from ptqflow.workflow.config import Config
from ptqflow.workflow.layout import OUTS, RECORD, SETTINGS, dvc_flags, dvc_stage
from ptqflow.workflow.results import redraw, stale, user_files
from ptqflow.workflow.results.inputs import data_sources, function_names, label_sources, list_inputs
from ptqflow.workflow.results.sources import source_files
from ptqflow.workflow.stages.display import end_if_up_to_date
from ptqflow.workflow.stages.launch import launch
from ptqflow.workflow.stages.push_flags import update_push_flags
from ptqflow.workflow.stages.stage import load_stage
from ptqflow.workflow.tracking.payload import check_names
from ptqflow.workflow.tracking.sync import publish_restored

log = logging.getLogger(__name__)


def configure(root: Path) -> None:
    """Check the settings of the project in `root`, and write down what each stage depends on."""
    launch(_write_settings, root)


def _write_settings(config: Config) -> None:
    under_dvc = dvc_stage() == "configure"
    if under_dvc:
        # This comes first, so that the weights stay private even if a later check fails.
        update_push_flags(config)
        # Rescue the user's files now, since DVC deletes a stage's folder before it runs the stage.
        for folder in OUTS.values():
            user_files.move_out(folder)
    config.export.password()  # Raises if the password is needed and missing.
    check_names(config)
    if under_dvc:
        _run_user_stages(config)
    if (target := TARGETS[config.target]).backend.ships_package:
        check_package(config.model.open(), target, config.export)
    stages = {name: load_stage(name) for name in OUTS}
    with running(last="Loading"):  # This hashes the model and the data.
        settings = {name: stage.dvc_key(config) for name, stage in stages.items()}
    if has_another_password(OUTS["export"], config.export):
        # The password changed, but DVC cannot see that, since not even its hash may be stored.
        # Deleting a file of the export makes DVC export again.
        (OUTS["export"] / RECORD).unlink(missing_ok=True)
    if under_dvc:
        stale.mark_outdated({name: stages[name].identity(config).content for name in stages})
    write_json(SETTINGS, settings)
    if under_dvc:
        is_cached = redraw.redraw_for_dvc(config.export)
        stale.mark_unsupported_export()
        publish_restored(config)
        end_if_up_to_date(config, restored=["evaluate"] if is_cached else [])


def _run_user_stages(config: Config) -> None:
    """Run the user's DVC stages that make one of the pipeline's inputs.

    DVC releases its repository lock while a stage runs, so this stage can call DVC itself.
    """
    from dvc.repo import Repo  # Importing DVC would slow every other stage.

    flags = dvc_flags(SETTINGS)
    if flags & {"-s", "--single-item", "--downstream"}:
        return  # These flags ask DVC to skip earlier stages.
    with Repo() as repo:
        unordered = _unordered_stages(repo)
        # First make the files that the settings name. Then read those files, and make the files
        # that they refer to, such as the images in a list.
        for find_inputs in (_named_inputs, _listed_inputs):
            if not unordered:
                break
            forms = os.path.abspath, os.path.realpath  # As written, and with links followed.
            inputs = {Path(form(path)).parts for path in find_inputs(config) for form in forms}
            needed = {stage: out for stage in unordered if (out := _needed_out(stage, inputs))}
            unordered = [stage for stage in unordered if stage not in needed]
            if needed:
                _reproduce(repo, needed, flags)


def _unordered_stages(repo: Any) -> list[Any]:
    """The stages that DVC may run in any order with configure, as no dependency links them."""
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
    """The files that `_named_inputs` refer to: external weights, configs, samples and labels."""
    yield from float_files(config.model.path)
    listed, _, config_files = list_inputs(config)
    yield from config_files.values()
    for entries in listed.values():
        yield from (entry.label.path for entry in entries if isinstance(entry.label, PairedFile))
        for image in {entry.path for entry in entries}:
            yield image
            if config.preprocess.recipe.decoder != "none":
                # YOLO's label file is beside the image, or in a parallel folder `labels`.
                yield (boxes := image.absolute().with_suffix(".txt"))
                yield Path("labels".join(str(boxes).rsplit("images", 1)))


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
    force, run_cache = bool(flags & {"-f", "--force"}), "--no-run-cache" not in flags
    fetching = {"pull": "--pull" in flags, "allow_missing": "--allow-missing" in flags}
    try:
        repo.scm_context.quiet = True
        ran = repo.reproduce(names, force=force, run_cache=run_cache, **fetching)
    except DvcException as error:
        cause = f"An input could not be made: DVC {error} ({brief(error.__cause__ or error)})."
        raise InputError(f"{cause}\nFix that stage, and run it all again.") from error
    # The outer `dvc repro` does not know that these stages have run. It repeats each stage that
    # DVC's run cache cannot restore.
    repeated = [stage for stage in ran if force or not run_cache or not _fits_run_cache(stage)]
    if again := listing(stage.addressing for stage in repeated if stage.cmd):
        cure = f"To run it once, list {outs} under the `deps` of stage configure in dvc.yaml."
        log.warning("DVC may run %s a second time, after the export. %s", again, cure)


def _fits_run_cache(stage: Any) -> bool:
    if not stage.deps or stage.always_changed or any(out.persist for out in stage.outs):
        return False
    return all(out.use_cache or out.is_metric or out.is_plot for out in stage.outs)
