"""Run stage scripts: in DVC's outs under DVC, and in a store of their own by hand.

A script's `main` names what it needs in its parameters: sections of the config, the folders of
earlier stages, and `out`. Just those make up its key, so no setting that it reads can be ignored.
"""

import contextlib
import functools
import inspect
import logging
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ptqflow.evaluation.table import format_table
from ptqflow.export.bundle import has_another_password
from ptqflow.export.privacy import public_settings
from ptqflow.graph.files import locate_model
from ptqflow.utils.console import console
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import clear_leftovers, hash_json, read_json, replacing_folder, write_json
from ptqflow.utils.functions import import_file
from ptqflow.utils.project import exit_if_old_script
from ptqflow.utils.watch import HASHED, Watch, changed_midway
from ptqflow.workflow.config import Config
from ptqflow.workflow.layout import OUTPUTS, OUTS, RECORD, SETTINGS, dvc_stage
from ptqflow.workflow.results import machine, stale, store, user_files
from ptqflow.workflow.results.identity import Identity, changes, stage_identity
from ptqflow.workflow.results.inputs import hash_float_model
from ptqflow.workflow.stages.launch import launch, without_overrides
from ptqflow.workflow.stages.promotion import stored_result
from ptqflow.workflow.stages.push_flags import update_push_flags
from ptqflow.workflow.stages.user_stages import run_producers
from ptqflow.workflow.sweeps.compare import describe_sweep
from ptqflow.workflow.sweeps.sweep import Folders, Sweep
from ptqflow.workflow.tracking.names import check_names
from ptqflow.workflow.tracking.publish import publish, publish_sweep
from ptqflow.workflow.tracking.tracker import RUN_AGAIN, SYNC_AGAIN

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    name: str
    work: Callable[..., None]
    script: Path

    def __call__(self) -> None:
        root = self.script.parent.parent
        # Each process loads the script itself: a launcher's workers then need no pickled code,
        # and the text that runs is the text that is hashed.
        run = functools.partial(_run, self.script, self.work.__name__)
        run_point = functools.partial(_run_point, self.script, self.work.__name__)
        with console(), contextlib.chdir(root), store.in_use():
            _conclude(launch(run, root, run_point))

    @property
    def upstream(self) -> list[str]:
        return [name for name, output in OUTPUTS.items() if output.parameter in self._parameters]

    def identity(self, config: Config) -> Identity:
        sections = [name for name in self._parameters if hasattr(config, name)]
        return stage_identity(config, sections, self.script)

    def dvc_key(self, config: Config) -> dict[str, Any]:
        """What DVC compares. Tracking changes no result, but a new experiment must get its run."""
        tracking = {"tracking": vars(config.tracking)} if self.name == "evaluate" else {}
        return self.identity(config).content | tracking

    @property
    def _parameters(self) -> list[str]:
        return list(inspect.signature(self.work).parameters)

    def run(self, config: Config) -> None:
        check_names(config)
        under_dvc = dvc_stage() == self.name
        if under_dvc:
            self._check_dvc_key(config)
            record = self._record(config, OUTS)
            if not self._copy_from_store(config, record):
                self._build(config, OUTS, record, OUTS[self.name])
            if self.name == "export" and config.export.encrypt:
                update_push_flags(config)
            folders = {name: OUTS[name] for name in (*self.upstream, self.name)}
        else:
            folders = self.provide(config, {})
        is_report = self.name == "evaluate" or (self.name == "export" and not under_dvc)
        if is_report:
            print(format_table(read_json(folders["evaluate"] / "metrics.json")), flush=True)
        registers = self.name == "export" and config.export.register
        if registers or (is_report and config.tracking.enabled):
            publish(config, folders, SYNC_AGAIN if under_dvc else RUN_AGAIN)
        if self.name == "export" or not under_dvc:
            log.info("The result of %s is in %s.", self.name, folders[self.name])

    def _copy_from_store(self, config: Config, record: dict[str, Any]) -> bool:
        stored = stored_result(self.name, record["key"], self.upstream)
        if (
            not stored
            or has_another_password(stored, config.export)
            or _was_timed_elsewhere(stored)
        ):
            return False
        with _replacing_result(OUTS[self.name]) as out:
            shutil.copytree(stored, out, copy_function=shutil.copyfile, dirs_exist_ok=True)
        log.info("Took the result of %s from the store, without computing it again.", self.name)
        return True

    def _check_dvc_key(self, config: Config) -> None:
        """DVC files the result under what stage configure wrote down, maybe long ago."""
        if not SETTINGS.is_file():
            return
        written = read_json(SETTINGS)[self.name]
        changed = changes(written, self.dvc_key(config))
        # Overrides in the stage's `cmd` are part of DVC's key already.
        if changed and sys.argv[1:]:
            changed = changes(written, self.dvc_key(without_overrides()))
        if changed:
            raise InputError(
                f"Changed since stage configure ran: {listing(changed, 4)}.\n"
                "Run `dvc repro` again, from the start. The stages that had finished are kept."
            )

    def provide(self, config: Config, folders: Folders) -> Folders:
        """Find or build this stage's result, and those before it, without touching DVC's outs."""
        if self.name == "export":
            config.export.password()
        for name in self.upstream:
            if name not in folders:
                load_stage(name).provide(config, folders)
        record = self._record(config, folders)

        def is_current(folder: Path) -> bool:
            fits = store.key_of(folder) == record["key"]
            return fits and not has_another_password(folder, config.export)

        build = functools.partial(self._build, config, folders, record)
        folders[self.name] = out = OUTS[self.name]
        if not is_current(out) or _was_timed_elsewhere(out) or stale.is_marked(out):
            folders[self.name] = store.provide(self.name, record["key"], build, is_current)
        return folders

    def _record(self, config: Config, folders: Folders) -> dict[str, Any]:
        """The identity of this stage and all before it, and a key for the whole."""
        chain: dict[str, Any] = {}
        for name in self.upstream:
            earlier = read_json(folders[name] / RECORD)["stages"]
            # A `dvc repro` beside a sweep can replace one of the outs that the sweep took over.
            if not dvc_stage() and any(chain.get(k, was) != was for k, was in earlier.items()):
                raise InputError(
                    f"{folders[name]} was not made from the results before it.\n"
                    "Run it all again, from the start."
                )
            chain |= earlier
        chain[self.name] = self.identity(config).content
        return {"key": hash_json(chain), "stages": chain}

    def _build(
        self, config: Config, folders: Folders, record: dict[str, Any], destination: Path
    ) -> None:
        available: dict[str, Any] = {
            OUTPUTS[name].parameter: folder for name, folder in folders.items()
        }
        # The evaluate script says itself when it works, and when it must be alone.
        turn = contextlib.nullcontext() if self.name == "evaluate" else machine.working()
        with turn, _replacing_result(destination) as out, self._unchanged(config, folders, record):
            write_json(out / RECORD, record)
            available |= vars(config) | {"out": out}
            self.work(**{name: available[name] for name in self._parameters})
            stages = record["stages"]
            stages = public_settings(stages) if self.name == "export" else stages
            write_json(out / RECORD, record | {"stages": stages, "files": user_files.files_in(out)})

    @contextlib.contextmanager
    def _unchanged(
        self, config: Config, folders: Folders, record: dict[str, Any]
    ) -> Iterator[None]:
        """Fail unless all that the block reads is what the record says, from start to end."""
        paths = (path for name in self.upstream for path in folders[name].rglob("*"))
        earlier = Watch(filter(Path.is_file, paths))
        # Waiting for a turn can take long.
        if self._record(config, folders)["key"] != record["key"]:
            raise changed_midway(folders[name] for name in self.upstream)
        identity, model_files = self.identity(config), list[Path]()
        if "model" in self._parameters and "preprocess" in self.upstream:
            hashes, model_files = hash_float_model(path := locate_model(config.model.path))
            if hashes["model"] != record["stages"]["preprocess"]["inputs"]["model"]:
                raise changed_midway([path])
        HASHED.check([*identity.hashed_files, *model_files])
        try:
            yield
        finally:
            # After a failure too, of which a half-written file may be the true cause.
            earlier.check()
            HASHED.check([*identity.hashed_files, *model_files])
        identity.check_listing()
        if dvc_stage() == self.name:
            self._check_dvc_key(config)


def stage(name: str) -> Callable[[Callable[..., None]], Stage]:
    """Make a script's `main` the stage of that name."""
    return lambda work: Stage(name, work, Path(work.__code__.co_filename).absolute())


def load_stage(name: str) -> Stage:
    return _load(Path("stages", f"{name}.py").absolute(), "main")


def configure(root: Path) -> None:
    """Check the settings of the project in `root`, and write down what each stage depends on."""
    launch(write_settings, root)


def write_settings(config: Config) -> None:
    """What DVC compares to decide which stages to run."""
    if dvc_stage() == "configure":
        # First, so that it holds even if the rest fails.
        update_push_flags(config)
        # DVC deletes a stage's folder before it runs the stage.
        for folder in OUTS.values():
            user_files.move_out(folder)
    config.export.password()
    check_names(config)
    if dvc_stage() == "configure":
        run_producers(config)
    stages = {name: load_stage(name) for name in OUTPUTS}
    settings = {name: stage.dvc_key(config) for name, stage in stages.items()}
    if has_another_password(OUTS["export"], config.export):
        # Nothing that follows from the password may be written down, so DVC is told this way.
        (OUTS["export"] / RECORD).unlink(missing_ok=True)
    if dvc_stage() == "configure":
        stale.mark_outdated({name: s.identity(config).content for name, s in stages.items()})
    write_json(SETTINGS, settings)


@functools.cache
def _load(script: Path, function: str) -> Stage:
    exit_if_old_script(str(script))
    HASHED.add([script.resolve()])
    found: Stage = getattr(import_file(script), function)
    return found


def _run(script: Path, function: str, config: Config) -> None:
    _load(script, function).run(config)


def _run_point(script: Path, function: str, config: Config) -> Folders:
    return _load(script, function).provide(config, {})


@contextlib.contextmanager
def _replacing_result(folder: Path) -> Iterator[Path]:
    clear_leftovers(folder)
    with replacing_folder(folder) as out:
        yield out
        user_files.move_out(folder, edited_too=True)


def _was_timed_elsewhere(folder: Path) -> bool:
    """A pulled report's time could not be ranked with those of the sweep's other points."""
    metrics = folder / "metrics.json"
    return metrics.is_file() and not machine.timed_here(read_json(metrics))


def _conclude(sweep: Sweep) -> None:
    points = sweep.points()
    if any(point.figures for point in points):
        publish_sweep(sweep)
        print(describe_sweep(sweep), flush=True)
    if failed := [point.number for point in points if point.error]:
        raise InputError(
            f"{len(failed)} of {len(points)} points failed: {listing(failed)}.\n"
            "Mend them and run the sweep again. The others will not be computed twice."
        )
