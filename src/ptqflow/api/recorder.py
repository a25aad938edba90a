"""The public function `record`: calibration data from the runs of any Python pipeline."""

import contextlib
import logging
import random
import shutil
import threading
import weakref
import zipfile
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import onnx

from ptqflow.data.arrays.files import open_arrays
from ptqflow.data.samples import Arrays
from ptqflow.runtime.interception import intercepting, model_of
from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import PathLike, replacing_folder
from ptqflow.utils.options import Between, Count, parse
from ptqflow.utils.temporary import temporary_folder

log = logging.getLogger(__name__)

UNSEEN = "Only sessions that Python runs in this process are seen, not those in a C++ library."


@dataclass(frozen=True)
class Limits:
    max_runs: Count
    max_mb: Annotated[float, Between(0)]
    seed: int


class Run(NamedTuple):
    # A random number. The runs with the lowest tickets are an even sample of all runs so far.
    ticket: float
    file: Path
    size: int


@contextlib.contextmanager
def record(max_runs: int = 512, max_mb: float = 1000, seed: int = 0) -> Iterator["Recording"]:
    """Record the inputs of the ONNX Runtime sessions that run inside a `with` block.

    Sessions may be older than the block, and may run in any thread. Of each model's runs, a random
    sample of at most `max_runs` and `max_mb` megabytes is kept, in temporary files.

    Raises InputError at the block's end if no session ran.
    """
    recording = Recording(parse(Limits, {"max_runs": max_runs, "max_mb": max_mb, "seed": seed}))
    with intercepting(recording._listen):
        yield recording
    if not list(recording):
        raise InputError(f"No ONNX Runtime session ran inside the `with` block.\n{UNSEEN}")


class Recording:
    """The `Feeds` of each model. Iterate over it, or index it by a path, a session or a name."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._lock = limits, threading.Lock()
        self._feeds = dict[Path | bytes, Feeds]()

    def __iter__(self) -> Iterator["Feeds"]:
        return iter([feeds for feeds in self._feeds.values() if feeds.runs])

    def __getitem__(self, model: Any) -> "Feeds":
        by_name = {feeds.name: feeds for feeds in self}
        source = Path(model) if isinstance(model, str | Path) else model_of(model) or model
        if (feeds := by_name.get(model, self._feeds.get(_key(source)))) is None:
            cause = f"{source!s:.200} did not run. The recording has {listing(by_name, 8)}"
            raise InputError(f"{cause}.\n{UNSEEN}")
        return feeds

    def save(self, folder: PathLike) -> None:
        """Write each model's runs as .npz files, in a subfolder of its name."""
        if (path := Path(folder).expanduser()).exists() and (path.is_file() or any(path.iterdir())):
            raise InputError(f"{path} is in use.\nGive a new or empty folder.")
        with replacing_folder(path.resolve()) as fresh:
            for feeds in (feeds for feeds in self if len(feeds)):
                (fresh / feeds.name).mkdir()
                for file in feeds._files():
                    shutil.copy(file, fresh / feeds.name)

    def _listen(self, model: Path | bytes, feed: Callable[[], Arrays]) -> Any:
        with self._lock:
            if (key := _key(model)) not in self._feeds:
                path = model if isinstance(model, Path) else Path("model/model.onnx")
                stem = path.parent.name if path.stem == "model" else path.stem
                taken = {feeds.name.lower() for feeds in self._feeds.values()}
                names = [stem, *(f"{stem}_{number + 2}" for number in range(len(taken)))]
                name = next(name for name in names if name.lower() not in taken)
                self._feeds[key] = Feeds(name, model, self._limits)
        return self._feeds[key]._sampling(feed)


class Feeds:
    """A sample of one model's runs, which `ptqflow.quantize` takes as calibration data.

    Iterating gives each run's inputs by name, in the order of the runs.
    """

    def __init__(self, name: str, model: Path | bytes, limits: Limits) -> None:
        # `runs` counts all of the model's runs, kept or not.
        self.name, self.runs, self._model, self._limits = name, 0, model, limits
        self._random, self._lock = random.Random(limits.seed), threading.Lock()
        # By kind of run: those that are kept, and the ticket that a later one must be under.
        self._kept, self._bars = defaultdict[Hashable, list[Run]](list), dict[Hashable, float]()
        self._refusal, stack = "", contextlib.ExitStack()
        self._folder = stack.enter_context(temporary_folder())
        weakref.finalize(self, stack.close)

    @property
    def model(self) -> Path | onnx.ModelProto:
        """The model's path, or the model itself if its session was made from bytes."""
        return self._model if isinstance(self._model, Path) else onnx.load_from_string(self._model)

    def __len__(self) -> int:
        return 0 if self._refusal else len(self._files())

    def __iter__(self) -> Iterator[Arrays]:
        if self._refusal:
            raise InputError(self._refusal)
        for file in self._files():
            yield {name: np.asarray(array) for name, array in open_arrays(file).items()}

    def _files(self) -> list[Path]:
        return sorted(run.file for runs in self._kept.values() for run in runs)

    @contextlib.contextmanager
    def _sampling(self, read: Callable[[], Arrays]) -> Iterator[None]:
        """Store a run's feed before the run can change it, and keep it if the run succeeds."""
        with self._lock:
            self.runs += 1
            ticket, file = self._random.random(), self._folder / f"{self.runs:09}.npz"
        try:
            feed, refusal = read(), ""
        except (ValueError, RuntimeError) as error:  # ONNX Runtime raises the latter.
            feed, refusal = {}, f"The runs of {self.name} cannot be recorded: {error}"
        # Empty inputs and flags choose a model's branch, such as a decoder's first step. Each such
        # kind of run is sampled apart, so that a rare branch gets its data too.
        flags = {n: a for n, a in feed.items() if not a.size or (a.size == 1 and a.dtype == bool)}
        kind = frozenset((name, flag.tobytes()) for name, flag in flags.items())
        if is_wanted := not refusal and ticket < self._bars.get(kind, 1):
            _write(file, feed)
        try:
            yield
        except BaseException:
            file.unlink(missing_ok=True)
            raise
        with self._lock:
            if refusal and not self._refusal:
                log.warning("%s", refusal)
                self._refusal = refusal
            if is_wanted:
                self._kept[kind].append(Run(ticket, file, file.stat().st_size))
                self._trim()

    def _trim(self) -> None:
        """Drop the highest tickets of the kind that takes the most, until the limits hold."""
        while True:
            sizes = {kind: sum(run.size for run in runs) for kind, runs in self._kept.items()}
            counts = {kind: len(runs) for kind, runs in self._kept.items()}
            if sum(counts.values()) > self._limits.max_runs:
                kind = max(counts, key=counts.__getitem__)
            elif sum(sizes.values()) > self._limits.max_mb * 1e6 and max(counts.values()) > 1:
                kind = max(sizes, key=lambda kind: sizes[kind] * (counts[kind] > 1))
            else:
                return
            self._kept[kind].remove(dropped := max(self._kept[kind]))
            self._bars[kind] = min(dropped.ticket, self._bars.get(kind, 1))
            dropped.file.unlink()


def _key(model: Path | bytes) -> Path | bytes:
    return model.expanduser().resolve() if isinstance(model, Path) else model


def _write(path: Path, feed: Arrays) -> None:
    """Write an .npz file. numpy.savez would take an input named `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in feed.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
