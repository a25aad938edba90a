"""The store: a cache of results by key, for stages that run by hand or in a sweep."""

import contextlib
import filecmp
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from filelock import FileLock, ReadWriteLock, Timeout

from ptqflow.data.samples import Samples
from ptqflow.evaluation.baseline import Baseline, baseline_of
from ptqflow.evaluation.pipeline import Judged, graphs_of
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import clear_leftovers, hash_json, read_json, replacing_folder
from ptqflow.workflow.layout import OUTS, RECORD, dvc_flags, original_project
from ptqflow.workflow.results import machine, user_files
from ptqflow.workflow.results.inputs import HASHED, hash_float_model

STORE = Path(".ptqflow/store")
# With these flags, the user asks DVC to compute a result again.
RECOMPUTING_FLAGS = {"-f", "--force", "--no-run-cache"}


def key_of(folder: Path) -> str | None:
    """The cache key of the stage result in `folder`, or None if there is no result."""
    return read_json(folder / RECORD)["key"] if (folder / RECORD).is_file() else None


def find_or_build(
    kind: str, key: str, build: Callable[[Path], None], is_valid: Callable[[Path], bool]
) -> Path:
    """Return the folder for `key`, and build it if needed. Other processes wait for that build."""
    folder = _folder_for(kind, key)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not is_valid(folder):
            build(folder)
    return folder


def find_for_dvc(stage: str, key: str, upstream: Iterable[str]) -> Path | None:
    """A stored result that a stage under DVC may copy instead of computing it."""
    if dvc_flags(OUTS[stage]) & RECOMPUTING_FLAGS:
        return None
    project = original_project()
    # The stored result must come from the same upstream files. Equal keys do not prove that: a
    # result that `dvc pull` fetched from another kind of CPU has the same key but other bytes.
    for earlier in upstream:
        stored = project / _folder_for(earlier, key_of(OUTS[earlier]) or "")
        names = user_files.files_in(stored)
        identical, _, _ = filecmp.cmpfiles(stored, OUTS[earlier], names, shallow=False)
        if identical != names:
            return None
    folder = project / _folder_for(stage, key)
    return folder if key_of(folder) == key else None


def baseline(model: Judged, prepared: Path, samples: Samples) -> Baseline:
    """The float model's outputs on `samples`. Outside DVC they are cached, for sweeps to reuse."""
    outputs = baseline_of(model, samples)
    if "DVC_STAGE" in os.environ:
        return outputs

    def build(folder: Path) -> None:
        clear_leftovers(folder)
        with machine.shared(), replacing_folder(folder) as out:
            outputs.keep(out / "outputs").save_index(out / "outputs")
            for path in graphs_of(model).values():
                HASHED.check(hash_float_model(path).files)

    key = hash_json([key_of(prepared), samples.fingerprint()])
    outputs.kept = Samples.open(find_or_build("baseline", key, build, Path.exists) / "outputs")
    return outputs


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Keep `ptqflow gc` from emptying the store during the block."""
    with contextlib.closing(_lock()) as lock, lock.read_lock():
        yield


def free() -> int:
    """Empty the store, and return the number of bytes freed."""
    try:
        with contextlib.closing(_lock()) as lock, lock.write_lock(blocking=False):
            for kind in OUTS:
                # Skip hidden folders, which are the unfinished results of killed stages.
                for result in filter(Path.is_dir, STORE.glob(f"{kind}/[!.]*")):
                    user_files.move_out(result, edited_too=True)
            size = sum(file.stat().st_size for file in STORE.rglob("*") if file.is_file())
            # Rename first, so that an interrupted deletion leaves no result that looks complete.
            for folder in [*STORE.parent.glob("deleted-*"), *STORE.parent.glob(STORE.name)]:
                trash = STORE.with_name(f"deleted-{os.getpid()}-{folder.name}")
                shutil.rmtree(folder.rename(trash))
    except Timeout:
        raise InputError("A stage or a sweep is using the store.\nLet it end first.") from None
    return size


def _folder_for(kind: str, key: str) -> Path:
    return STORE / kind / key[:20]


def _lock() -> ReadWriteLock:
    STORE.parent.mkdir(exist_ok=True)
    return ReadWriteLock(STORE.with_suffix(".lock"), is_singleton=False)
