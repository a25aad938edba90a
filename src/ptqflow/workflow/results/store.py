"""Results by key, for stages that run by hand or in a sweep."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, ReadWriteLock, Timeout

from ptqflow.data.samples import Samples
from ptqflow.evaluation.baseline import Baseline
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import clear_leftovers, hash_json, read_json, replacing_folder
from ptqflow.utils.watch import HASHED
from ptqflow.workflow.layout import OUTPUTS, RECORD
from ptqflow.workflow.results import machine, user_files
from ptqflow.workflow.results.inputs import hash_float_model

STORE = Path(".ptqflow/store")


def key_of(folder: Path) -> str | None:
    """Of a stage's result, in the store or among DVC's outs."""
    return read_json(folder / RECORD)["key"] if (folder / RECORD).is_file() else None


def place_of(kind: str, key: str) -> Path:
    return STORE / kind / key[:20]


def provide(
    kind: str,
    key: str,
    build: Callable[[Path], None],
    is_whole: Callable[[Path], bool] = Path.exists,
) -> Path:
    """Whoever asks first builds the folder, and the others wait for it."""
    folder = place_of(kind, key)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not is_whole(folder):
            build(folder)
    return folder


def baseline(model: Path, prepared: Path, samples: Samples) -> Baseline:
    """The float model's outputs. All points of a sweep share those that are kept."""
    outputs = Baseline(model, samples)
    if "DVC_STAGE" in os.environ:
        return outputs

    def build(folder: Path) -> None:
        clear_leftovers(folder)
        with machine.working(), replacing_folder(folder) as out:
            outputs.keep(out / "outputs").save_index(out / "outputs")
            HASHED.check(hash_float_model(model).files)

    key = hash_json([key_of(prepared), samples.fingerprint()])
    outputs.kept = Samples.open(provide("baseline", key, build) / "outputs")
    return outputs


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    with contextlib.closing(_lock()) as lock, lock.read_lock():
        yield


def free() -> int:
    """Empty the store, and return how many bytes that gave."""
    try:
        with contextlib.closing(_lock()) as lock, lock.write_lock(blocking=False):
            for kind in OUTPUTS:
                # Hidden folders are what killed stages left.
                for result in filter(Path.is_dir, STORE.glob(f"{kind}/[!.]*")):
                    user_files.move_out(result, edited_too=True)
            size = sum(file.stat().st_size for file in STORE.rglob("*") if file.is_file())
            # After the rename, no half-deleted result can be taken for a whole one.
            for folder in [*STORE.parent.glob("deleted-*"), *STORE.parent.glob(STORE.name)]:
                shutil.rmtree(
                    folder.rename(STORE.with_name(f"deleted-{os.getpid()}-{folder.name}"))
                )
    except Timeout:
        raise InputError("A stage or a sweep is using the store.\nLet it end first.") from None
    return size


def _lock() -> ReadWriteLock:
    STORE.parent.mkdir(exist_ok=True)
    return ReadWriteLock(STORE.with_suffix(".lock"), is_singleton=False)
