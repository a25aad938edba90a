"""Run stage scripts: in DVC's outs under DVC, and in a store of their own by hand.

A script's `main` names what it needs in its parameters: sections of the config, the folders of
earlier stages, and `out`. Just those make up its key, so no setting that it reads can be ignored.
"""

import contextlib
import functools
import inspect
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ptqflow.base.console import console
from ptqflow.base.errors import InputError, listing
from ptqflow.base.files import clear_leftovers, hash_json, read_json, replacing_folder, write_json
from ptqflow.base.functions import import_file
from ptqflow.evaluation.report import format_table
from ptqflow.export.bundle import has_another_password
from ptqflow.runtime import host
from ptqflow.workflow import machine, store
from ptqflow.workflow.compare import describe_sweep
from ptqflow.workflow.config import Config
from ptqflow.workflow.identity import stage_identity
from ptqflow.workflow.launch import launch
from ptqflow.workflow.publish import publish, publish_sweep
from ptqflow.workflow.store import RECORD
from ptqflow.workflow.sweep import Folders, Sweep

log = logging.getLogger(__name__)


class Output(NamedTuple):
    # The name by which later stages ask for it.
    parameter: str
    folder: str


# dvc.yaml lists the same folders.
OUTPUTS = {
    "preprocess": Output("prepared", "build/prepared"),
    "calibrate": Output("calibrated", "build/calibrated"),
    "quantize": Output("quantized", "build/quantized"),
    "evaluate": Output("report", "models/report"),
    "export": Output("exported", "models/export"),
}
OUTS = {name: Path(output.folder) for name, output in OUTPUTS.items()}
SETTINGS = Path("build/settings.json")


@dataclass(frozen=True)
class Stage:
    name: str
    work: Callable[..., None]

    def __call__(self) -> None:
        root = self._script.parent.parent
        with console(), contextlib.chdir(root), store.in_use():
            _conclude(launch(self._run, root, lambda config: self._provide(config, {})))

    @property
    def upstream(self) -> list[str]:
        return [name for name, output in OUTPUTS.items() if output.parameter in self._parameters]

    def identity(self, config: Config) -> dict[str, Any]:
        sections = [name for name in self._parameters if hasattr(config, name)]
        return stage_identity(config, sections, self._script)

    @property
    def _script(self) -> Path:
        return Path(self.work.__code__.co_filename).absolute()

    @property
    def _parameters(self) -> list[str]:
        return list(inspect.signature(self.work).parameters)

    def _run(self, config: Config) -> None:
        under_dvc = os.environ.get("DVC_STAGE", "").rpartition(":")[2] == self.name
        if under_dvc:
            self._build(config, OUTS, self._record(config, OUTS), OUTS[self.name])
            folders = {name: OUTS[name] for name in (*self.upstream, self.name)}
        else:
            folders = self._provide(config, {})
        is_report = self.name == "evaluate" or (self.name == "export" and not under_dvc)
        if is_report:
            print(format_table(read_json(folders["evaluate"] / "metrics.json")), flush=True)
        registers = self.name == "export" and config.export.register
        if registers or (is_report and config.tracking.enabled):
            publish(config, folders)
        if self.name == "export" or not under_dvc:
            log.info("The result of %s is in %s.", self.name, folders[self.name])

    def _provide(self, config: Config, folders: Folders) -> Folders:
        """Find or build this stage's result, and those before it, without touching DVC's outs."""
        if self.name == "export":
            config.export.password()
        for name in self.upstream:
            if name not in folders:
                load_stage(name)._provide(config, folders)
        record = self._record(config, folders)

        def is_current(folder: Path) -> bool:
            fits = store.key_of(folder) == record["key"]
            return fits and not has_another_password(folder, config.export)

        build = functools.partial(self._build, config, folders, record)
        folders[self.name] = out = OUTS[self.name]
        if not is_current(out) or _was_timed_elsewhere(out):
            folders[self.name] = store.provide(self.name, record["key"], build, is_current)
        return folders

    def _record(self, config: Config, folders: Folders) -> dict[str, Any]:
        """The identity of this stage and all before it, and a key for the whole."""
        chain: dict[str, Any] = {}
        for name in self.upstream:
            chain |= read_json(folders[name] / RECORD)["stages"]
        chain[self.name] = self.identity(config)
        return {"key": hash_json(chain), "stages": chain}

    def _build(
        self, config: Config, folders: Folders, record: dict[str, Any], destination: Path
    ) -> None:
        available: dict[str, Any] = {
            OUTPUTS[name].parameter: folder for name, folder in folders.items()
        }
        clear_leftovers(destination)
        # The evaluate script says itself when it works, and when it must be alone.
        turn = contextlib.nullcontext() if self.name == "evaluate" else machine.working()
        with turn, replacing_folder(destination) as out:
            write_json(out / RECORD, record)
            available |= vars(config) | {"out": out}
            self.work(**{name: available[name] for name in self._parameters})


def stage(name: str) -> Callable[[Callable[..., None]], Stage]:
    return lambda work: Stage(name, work)


def load_stage(name: str) -> Stage:
    found: Stage = import_file(Path("stages", f"{name}.py").absolute()).main
    return found


def configure(root: Path) -> None:
    """Check the settings of the project in `root`, and write down what each stage depends on."""
    launch(write_settings, root)


def write_settings(config: Config) -> None:
    """What DVC compares to decide which stages to run."""
    settings = {name: load_stage(name).identity(config) for name in OUTPUTS}
    # These change no result, so they are in no key. But a new experiment must get its run.
    settings["evaluate"]["tracking"] = vars(config.tracking)
    if has_another_password(OUTS["export"], config.export):
        # Nothing that follows from the password may be written down, so DVC is told this way.
        (OUTS["export"] / RECORD).unlink(missing_ok=True)
    config.export.password()
    write_json(SETTINGS, settings)


def _was_timed_elsewhere(folder: Path) -> bool:
    """A pulled report's time could not be ranked with those of the sweep's other points."""
    metrics = folder / "metrics.json"
    return metrics.is_file() and read_json(metrics)["host"] != host.name()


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
