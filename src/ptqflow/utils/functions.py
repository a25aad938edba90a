"""The user's own functions, named as `file.py:function` or `package.module:function`."""

import functools
import importlib
import importlib.util
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from ptqflow.utils.errors import InputError, brief
from ptqflow.utils.imports import own_module_files, reachable_sources
from ptqflow.utils.watch import HASHED


def load_function(reference: str) -> Callable[..., Any]:
    """An exception from the function becomes an InputError that names it."""
    function = getattr(_module_of(reference), reference.rpartition(":")[2], None)
    if not callable(function):
        raise InputError(
            f"{reference} names no function.\nWrite file.py:function, and check the name."
        )

    def guarded(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise InputError(
                f"{reference} raised {type(error).__name__}: {brief(error)}\n"
                "Mend the function. PTQFLOW_TRACEBACK=1 shows where it failed."
            ) from error

    return guarded


def source_files(reference: str, added: Sequence[Path] = ()) -> list[Path]:
    """The function's file and the user's own modules that it can import, none of which is run."""
    place = reference.rpartition(":")[0]
    roots = _roots(place)
    files = [Path(place)] if place.endswith(".py") else own_module_files(place, roots)
    return reachable_sources(files, roots, added)


@functools.cache
def loaded_sources(reference: str) -> list[Path]:
    """The same once it is loaded, which may extend Python's path. They are watched from before."""
    HASHED.add(source_files(reference))
    load_function(reference)
    module, added = _import(reference.rpartition(":")[0])
    # Of an installed module, only its own file counts.
    return sorted({*source_files(reference, added), Path(str(module.__file__)).resolve()})


def import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_ptqflow_{path.stem}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # From the source, since cached bytecode can miss an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _module_of(reference: str) -> ModuleType:
    try:
        return _import(reference.rpartition(":")[0])[0]
    except Exception as error:
        raise InputError(
            f"{reference} cannot be imported: {type(error).__name__}: {brief(error)}\n"
            "Write file.py:function, with the file's path from the project's folder."
        ) from error


@functools.cache
def _import(place: str) -> tuple[ModuleType, list[Path]]:
    """The module, and the folders that it put on Python's path."""
    sys.path += [str(root) for root in _roots(place) if str(root) not in sys.path]
    before, is_file = Counter(sys.path), place.endswith(".py")
    module = import_file(Path(place).absolute()) if is_file else importlib.import_module(place)
    return module, [*map(Path, Counter(sys.path) - before)]


def _roots(place: str) -> list[Path]:
    return [Path(place).absolute().parent, Path.cwd()] if place.endswith(".py") else [Path.cwd()]
