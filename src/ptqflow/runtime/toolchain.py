"""Run a model in a vendor's toolchain, in a separate process, in case it crashes or hangs."""

import itertools
import os
import subprocess
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ptqflow.runtime.session import Feed
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import read_arrays, read_json, write_json

SCRIPTS = Path(__file__).with_name("vendors")
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "CI": "true", "ORT_DISABLE_TELEMETRY": "1"}
FIND_VERSION = """
import importlib.metadata, sys
print(*[found.version for found in importlib.metadata.distributions(name=sys.argv[1])][:1])
"""
# A toolchain's error is cut to this many characters, to fit in a message.
MAX_CAUSE = 300

Job = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    # The toolchain's reason, if it refused the model.
    refusal: str | None = None
    # "layers" counts the layers of each data type, and "fallbacks" names the nodes that fell back
    # to the CPU. None if the model was not compiled.
    facts: dict[str, Any] | None = None
    # The outputs for each feed that ran within the time limit.
    outputs: list[list[np.ndarray]] = field(default_factory=list)
    # For each timed run, the milliseconds of the float model and of the quantized one.
    pairs: list[list[float]] = field(default_factory=list)


@dataclass(frozen=True)
class Toolchain:
    title: str
    # The Python package's name, and the command that installs it.
    package: str
    install: str
    # The name of the script in `vendors/` that drives the toolchain.
    script: str
    # A "runtime" gives outputs and latency, an "emulator" only outputs, and "build" only compiles.
    kind: Literal["runtime", "emulator", "build"]

    def version(self, python: str | None = None) -> str | None:
        """The version installed for `python`, or None if the package is missing."""
        command = [_interpreter(python), "-P", "-c", FIND_VERSION, self.package]
        try:
            return subprocess.check_output(command, text=True, timeout=60).strip() or None
        except (OSError, subprocess.SubprocessError) as error:
            raise InputError(
                f"evaluate.runtime_python is {python}, which does not run: {error}\n"
                f"Give the python of the environment that has {self.package}, 3.11 or later."
            ) from error

    def run(
        self, job: Job, feeds: Iterable[Feed], folder: Path, seconds: float, python: str | None
    ) -> Outcome:
        """Run `job`'s model on `feeds` for at most `seconds`, working in the empty `folder`."""
        runs = 0
        for runs, feed in enumerate(feeds, 1):
            np.savez(folder / f"feed-{runs - 1}.npz", *(feed[name] for name in job["inputs"]))
        write_json(folder / "job.json", {"latency_runs": 0, "threads": 1, "runs": runs} | job)
        scripts = SCRIPTS / "worker.py", SCRIPTS / self.script
        with (folder / "log").open("wb") as log:
            try:
                status = subprocess.run(
                    [_interpreter(python), "-P", *scripts, folder],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    env=os.environ | NO_TELEMETRY,
                    timeout=seconds,
                ).returncode
            except subprocess.TimeoutExpired:  # Not a failure: the results so far are used.
                status = 0
        if status and not (folder / "started.json").exists():
            raise InputError(
                f"{self.title} is installed, and does not start: {_last_line(folder / 'log')}\n"
                f"Install it again with `{self.install}`, or set evaluate.runtime to simulation."
            )
        return _outcome(folder, status, runs)


def _interpreter(python: str | None) -> str:
    return str(Path(python).expanduser()) if python else sys.executable


def _outcome(folder: Path, status: int, runs: int) -> Outcome:
    def read(name: str) -> Any:
        return read_json(path) if (path := folder / f"{name}.json").exists() else None

    paths = (folder / f"outputs-{number}.npz" for number in range(runs))
    outputs = [list(read_arrays(path).values()) for path in itertools.takewhile(Path.exists, paths)]
    if refusal := read("refusal"):
        return Outcome(_shortened(refusal["cause"]), read("facts"))
    if status and (read("facts") is None or len(outputs) < runs):
        return Outcome(f"it crashed with status {status}, after: {_last_line(folder / 'log')}")
    return Outcome(None, read("facts"), outputs, (read("times") or {}).get("pairs", []))


def _last_line(log: Path) -> str:
    return _shortened(log.read_text("utf-8", "replace").strip().rpartition("\n")[2])


def _shortened(text: str) -> str:
    """Shorten an error to fit in a message. Of a traceback, keep only the last line."""
    cause = text.strip().rpartition("\n")[2] if text.startswith("Traceback") else text
    return textwrap.shorten(cause, MAX_CAUSE, placeholder=" ...")
