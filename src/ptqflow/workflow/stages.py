"""Run stage scripts: in DVC's outs under DVC, and in a store of their own by hand.

A script's `main` names what it needs in its parameters: sections of the config, the folders of
earlier stages, and `out`. Just those make up its key, so no setting that it reads can be ignored.
"""

import inspect
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from ptqflow.base.files import clear_leftovers, hash_json, read_json, replacing_folder, write_json
from ptqflow.base.functions import import_file
from ptqflow.evaluation.report import format_table
from ptqflow.workflow.config import Config
from ptqflow.workflow.identity import stage_identity
from ptqflow.workflow.launch import launch
from ptqflow.workflow.tracking import track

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
SETTINGS = Path("build/settings.json")
STORE = Path(".ptqflow/store")
RECORD = "stage.json"


@dataclass(frozen=True)
class Stage:
    name: str
    work: Callable[..., None]

    def __call__(self) -> None:
        launch(self._run, self._script.parent.parent)

    @property
    def upstream(self) -> list[str]:
        return [name for name, output in OUTPUTS.items() if output.parameter in self._parameters]

    def identity(self, config: Config) -> dict[str, Any]:
        sections = [name for name in self._parameters if hasattr(config, name)]
        if self.name == "evaluate":
            sections.append("tracking")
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
            folders = {name: Path(output.folder) for name, output in OUTPUTS.items()}
            self._build(config, folders, self._record(config, folders))
        else:
            folders = {}
            self._provide(config, folders)
        if self.name == "evaluate" or (self.name == "export" and not under_dvc):
            print(format_table(read_json(folders["evaluate"] / "metrics.json")), flush=True)
        if self.name == "export" or not under_dvc:
            log.info("The result of %s is in %s.", self.name, folders[self.name])

    def _provide(self, config: Config, folders: dict[str, Path]) -> None:
        """Find or build this stage's result, and those before it, without touching DVC's outs."""
        for name in self.upstream:
            if name not in folders:
                load_stage(name)._provide(config, folders)
        record, out = self._record(config, folders), Path(OUTPUTS[self.name].folder)
        if (out / RECORD).is_file() and read_json(out / RECORD)["key"] == record["key"]:
            folders[self.name] = out
            return
        folders[self.name] = stored = STORE / self.name / record["key"][:20]
        stored.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(stored.with_suffix(".lock")):
            if not stored.exists():
                self._build(config, folders, record)

    def _record(self, config: Config, folders: dict[str, Path]) -> dict[str, Any]:
        """The identity of this stage and all before it, and a key for the whole."""
        chain: dict[str, Any] = {}
        for name in self.upstream:
            chain |= read_json(folders[name] / RECORD)["stages"]
        chain[self.name] = self.identity(config)
        return {"key": hash_json(chain), "stages": chain}

    def _build(self, config: Config, folders: dict[str, Path], record: dict[str, Any]) -> None:
        available = {OUTPUTS[name].parameter: folder for name, folder in folders.items()} | vars(
            config
        )
        clear_leftovers(folders[self.name])
        with replacing_folder(folders[self.name]) as out:
            write_json(out / RECORD, record)
            self.work(**{name: (available | {"out": out})[name] for name in self._parameters})
        if self.name == "evaluate" and config.tracking.enabled:
            places = folders["evaluate"], folders["quantize"]
            track(
                config.tracking.experiment, lambda t: t.add_result(record["key"], config, *places)
            )


def stage(name: str) -> Callable[[Callable[..., None]], Stage]:
    return lambda work: Stage(name, work)


def load_stage(name: str) -> Stage:
    found: Stage = import_file(Path("stages", f"{name}.py").absolute()).main
    return found


def write_settings(config: Config) -> None:
    """What DVC compares to decide which stages to run."""
    write_json(SETTINGS, {name: load_stage(name).identity(config) for name in OUTPUTS})
