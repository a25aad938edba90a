"""Run a stage script, with its settings, cached results and MLflow tracking.

Under DVC, the result goes to the stage's folder in dvc.yaml. In a sweep or a run by hand, it goes
to the store, ptqflow's own cache in .ptqflow/store.

A script's `main` gets only the sections of the config that it names as parameters, and those make
up its cache key. So the key covers every setting that the stage can read.
"""

import contextlib
import functools
import inspect
import logging
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ptqflow.export.bundle import has_another_password
from ptqflow.export.privacy import public_settings
from ptqflow.utils.console import console
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import clear_leftovers, hash_json, read_json, replacing_folder, write_json
from ptqflow.utils.functions import import_file
from ptqflow.utils.progress import running
from ptqflow.utils.project import exit_if_old_script
from ptqflow.utils.redaction import redact
from ptqflow.workflow.config import Config
from ptqflow.workflow.layout import OUTS, RECORD, SETTINGS, dvc_stage
from ptqflow.workflow.results import machine, redraw, stale, store, user_files
from ptqflow.workflow.results.identity import Identity, changes, check_for_new_files, stage_identity
from ptqflow.workflow.results.inputs import HASHED, Watch, changed_midway, hash_float_model
from ptqflow.workflow.stages.display import expect_prepared, showing
from ptqflow.workflow.stages.launch import launch, without_overrides
from ptqflow.workflow.stages.push_flags import update_push_flags
from ptqflow.workflow.sweeps.compare import Comparison
from ptqflow.workflow.sweeps.sweep import Folders, Sweep
from ptqflow.workflow.tracking.payload import check_names
from ptqflow.workflow.tracking.publish import publish_sweep, publishing

log = logging.getLogger(__name__)

# The content of stage.json. "stages" holds the identity (settings, and hashes of inputs and code)
# of this stage and each earlier one. "key" is the hash of "stages", and serves as the cache key.
Record = dict[str, Any]
# The name of the `main` parameter that receives each stage's folder, such as `prepared`.
# The export's folder is passed as `exported`, since `export` receives the export settings.
PARAMETERS = {name: folder.name for name, folder in OUTS.items()} | {"export": "exported"}


class Stage:
    """A script's `main` function, wrapped with settings, caching and tracking."""

    def __init__(self, name: str, work: Callable[..., None], script: Path) -> None:
        self.name, self.work, self.script = name, work, script
        self._parameters = list(inspect.signature(work).parameters)
        # The earlier stages whose folders this stage reads.
        self.upstream = [earlier for earlier in OUTS if PARAMETERS[earlier] in self._parameters]

    def __call__(self) -> None:
        root = self.script.parent.parent
        # Pass the script's path, and let each process load it. Then a Hydra launcher pickles no
        # code, and the code that runs is the code that was hashed.
        run = functools.partial(_run, self.script, self.work.__name__)
        run_point = functools.partial(_run_point, self.script, self.work.__name__)
        with console(), contextlib.chdir(root), store.in_use():
            _report_sweep(launch(run, root, run_point))

    def identity(self, config: Config) -> Identity:
        sections = [name for name in self._parameters if hasattr(config, name)]
        return stage_identity(config, sections, self.script)

    def dvc_key(self, config: Config) -> dict[str, Any]:
        """The values that DVC watches for this stage. If any of them changes, DVC reruns it."""
        # These do not change an evaluation, only where it is logged and its page's verdict.
        shown = {"tracking": vars(config.tracking), "export": config.export.limits}
        return self.identity(config).content | (shown if self.name == "evaluate" else {})

    def run(self, config: Config) -> None:
        """Run the stage once, under DVC or by hand, and then print and log its result."""
        check_names(config)
        under_dvc = dvc_stage() == self.name
        with showing(self.name, config) as folders, publishing(config, folders, not under_dvc):
            if under_dvc:
                self._check_dvc_key(config)
                record = self._record(config, OUTS)
                folders |= {name: OUTS[name] for name in self.upstream}
                if not self._copy_from_store(config, record):
                    self._build(config, OUTS, record, OUTS[self.name])
                if self.name in ("evaluate", "export"):
                    redraw.show_verdict(OUTS["evaluate"], config.export)
                if self.name == "evaluate":
                    stale.mark_unsupported_export()
                if self.name == "export" and config.export.encrypt:
                    update_push_flags(config)
                folders[self.name] = OUTS[self.name]
            else:
                self.find_or_build(config, folders)
        if not under_dvc and "evaluate" not in folders:
            log.info("The result of %s is in %s.", self.name, folders[self.name])

    def _copy_from_store(self, config: Config, record: Record) -> bool:
        stored = store.find_for_dvc(self.name, record["key"], self.upstream)
        if not stored or has_another_password(stored, config.export) or _timed_elsewhere(stored):
            return False
        with _replacing_result(OUTS[self.name]) as out:
            shutil.copytree(stored, out, copy_function=shutil.copyfile, dirs_exist_ok=True)
        log.info("Took the result of %s from the store, without computing it again.", self.name)
        return True

    def _check_dvc_key(self, config: Config) -> None:
        """Raise if an input has changed since the configure stage ran.

        DVC would otherwise cache the new result as if it came from the old inputs.
        """
        if not SETTINGS.is_file():
            return
        written = read_json(SETTINGS)[self.name]
        changed = changes(written, self.dvc_key(config))
        # Ignore changes that come from overrides in the stage's `cmd`, since DVC tracks the `cmd`.
        if changed and sys.argv[1:]:
            changed = changes(written, self.dvc_key(without_overrides()))
        if changed:
            cure = "Run `dvc repro` again, from the start. The stages that had finished are kept."
            raise InputError(f"Changed since stage configure ran: {listing(changed, 4)}.\n{cure}")

    def find_or_build(self, config: Config, folders: Folders) -> Folders:
        """Find or build this stage's result, and those before it, without touching DVC's outs."""
        if self.name == "export":
            config.export.password()
        for name in self.upstream:
            if name not in folders:
                load_stage(name).find_or_build(config, folders)
        record = self._record(config, folders)

        def is_current(folder: Path) -> bool:
            has_key = store.key_of(folder) == record["key"]
            return has_key and not has_another_password(folder, config.export)

        build = functools.partial(self._build, config, folders, record)
        out = OUTS[self.name]
        if not is_current(out) or _timed_elsewhere(out) or stale.is_marked(out):
            out = store.find_or_build(self.name, record["key"], build, is_current)
        if self.name == "evaluate":
            out = redraw.show_verdict(out, config.export)
        folders[self.name] = out
        return folders

    def _record(self, config: Config, folders: Folders) -> Record:
        chain: dict[str, Any] = {}
        for name in self.upstream:
            earlier = read_json(folders[name] / RECORD)["stages"]
            # A `dvc repro` that runs during a sweep can replace a result that the sweep is using.
            differs = any(chain[stage] != earlier[stage] for stage in chain.keys() & earlier.keys())
            if differs and not dvc_stage():
                cause = f"{folders[name]} was not made from the results before it."
                raise InputError(f"{cause}\nRun it all again, from the start.")
            chain |= earlier
        chain[self.name] = self.identity(config).content
        return {"key": hash_json(chain), "stages": chain}

    def _build(self, config: Config, folders: Folders, record: Record, destination: Path) -> None:
        available: dict[str, Any] = {PARAMETERS[name]: folder for name, folder in folders.items()}
        if "preprocess" in self.upstream:
            expect_prepared(folders["preprocess"])
        # The evaluate stage does its own locking, since it needs the lock exclusively while timing.
        lock = contextlib.nullcontext() if self.name == "evaluate" else machine.shared()
        unchanged = self._inputs_unchanged(config, folders, record)
        with lock, _replacing_result(destination) as out, unchanged:
            write_json(out / RECORD, record)
            available |= vars(config) | {"out": out}
            self.work(**{name: available[name] for name in self._parameters})
            stages = record["stages"]
            stages = public_settings(stages) if self.name == "export" else stages
            write_json(out / RECORD, record | {"stages": stages, "files": user_files.files_in(out)})

    @contextlib.contextmanager
    def _inputs_unchanged(self, config: Config, folders: Folders, record: Record) -> Iterator[None]:
        """Raise if any input differs from `record`, at the start of the block or during it."""
        paths = (path for name in self.upstream for path in folders[name].rglob("*"))
        earlier = Watch(filter(Path.is_file, paths))
        # The inputs may have changed while this process waited for the machine's lock.
        if self._record(config, folders)["key"] != record["key"]:
            raise changed_midway(folders[name] for name in self.upstream)
        identity, model_files = self.identity(config), list[Path]()
        if "model" in self._parameters and "preprocess" in self.upstream:
            hashes, model_files = hash_float_model(config.model.path)
            if hashes["model"] != record["stages"]["preprocess"]["inputs"]["model"]:
                raise changed_midway([redact(config.model.path)])
        HASHED.check([*identity.hashed_files, *model_files])
        try:
            yield
        finally:
            # Check after a failure too, since a file that was being edited may be its real cause.
            earlier.check()
            HASHED.check([*identity.hashed_files, *model_files])
        check_for_new_files(config, identity.content)
        if dvc_stage() == self.name:
            self._check_dvc_key(config)


def stage(name: str) -> Callable[[Callable[..., None]], Stage]:
    """Make a script's `main` the stage of that name."""
    return lambda work: Stage(name, work, Path(work.__code__.co_filename).absolute())


def load_stage(name: str) -> Stage:
    return _load(Path("stages", f"{name}.py").absolute(), "main")


@functools.cache
def _load(script: Path, function: str) -> Stage:
    exit_if_old_script(str(script))
    HASHED.add([script.resolve()])
    loaded: Stage = getattr(import_file(script), function)
    return loaded


def _run(script: Path, function: str, config: Config) -> None:
    _load(script, function).run(config)


def _run_point(script: Path, function: str, config: Config) -> Folders:
    return _load(script, function).find_or_build(config, {})


@contextlib.contextmanager
def _replacing_result(folder: Path) -> Iterator[Path]:
    clear_leftovers(folder)
    with replacing_folder(folder) as out:
        yield out
        user_files.move_out(folder, edited_too=True)


def _timed_elsewhere(folder: Path) -> bool:
    """Whether a report was timed on another kind of machine, so a sweep cannot rank its time."""
    metrics = folder / "metrics.json"
    return metrics.is_file() and not machine.timed_here(read_json(metrics))


def _report_sweep(sweep: Sweep) -> None:
    points = sweep.points()
    if any(point.figures for point in points):
        with running(first="Logging to MLflow", last="Logging to MLflow"):
            publish_sweep(sweep)
        print(Comparison(sweep).text(), flush=True)
    if failed := [point.number for point in points if point.error]:
        raise InputError(
            f"{len(failed)} of {len(points)} points failed: {listing(failed)}.\n"
            "Fix them and run the sweep again. The others will not be computed twice."
        )
