"""The user's own functions, named as `file.py:function` or `package.module:function`."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ptqflow.base.errors import InputError, brief
from ptqflow.base.files import hash_file
from ptqflow.base.project import PACKAGE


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


def hash_sources(reference: str) -> list[str]:
    """Hashes of the function's file, and of the user's own modules that it imports at its top."""
    load_function(reference)
    return sorted(map(hash_file, _import(reference.rpartition(":")[0])[1]))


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
    is_file = place.endswith(".py")
    roots = [Path(place).absolute().parent, Path.cwd()] if is_file else [Path.cwd()]
    sys.path += [str(root) for root in roots if str(root) not in sys.path]
    module = import_file(Path(place).absolute()) if is_file else importlib.import_module(place)
    loaded = {
        Path(file)
        for m in list(sys.modules.values())
        if (file := getattr(m, "__dict__", {}).get("__file__"))
    }
    foreign = [Path(sys.prefix), Path(sys.base_prefix), PACKAGE, Path.cwd() / "stages"]
    own = {
        file
        for file in loaded
        if any(map(file.is_relative_to, roots))
        and not any(map(file.is_relative_to, foreign))
        and file.is_file()
    }
    return module, sorted(own | {Path(str(module.__file__))})
