"""Load the user's functions, named as `file.py:function` or `package.module:function`."""

import functools
import importlib
import importlib.util
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ptqflow.utils.errors import InputError, brief


def load_function(reference: str) -> Callable[..., Any]:
    """Import the function, wrapped so that its exceptions become InputErrors that name it."""
    source, _, name = reference.rpartition(":")
    try:
        module = import_source(source)[0]
    except Exception as error:
        raise InputError(
            f"{reference} cannot be imported: {type(error).__name__}: {brief(error)}\n"
            "Write file.py:function, with the file's path from the project's folder."
        ) from error
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{reference} names no function.\nWrite it as file.py:function.")

    def guarded(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise InputError(
                f"{reference} raised {type(error).__name__}: {brief(error)}\n"
                "Fix the function. PTQFLOW_TRACEBACK=1 shows where it failed."
            ) from error

    return guarded


def import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_ptqflow_{path.stem}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Compile the text afresh: cached bytecode can miss an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


@functools.cache
def import_source(source: str) -> tuple[ModuleType, list[Path]]:
    """Import a file or module. Also return the folders that its code added to `sys.path`."""
    sys.path += [str(root) for root in search_folders(source) if str(root) not in sys.path]
    before, is_file = Counter(sys.path), source.endswith(".py")
    module = import_file(Path(source).absolute()) if is_file else importlib.import_module(source)
    return module, [*map(Path, Counter(sys.path) - before)]


def search_folders(source: str) -> list[Path]:
    """The folders from which a function's file or module may import the user's other modules."""
    return [Path(source).absolute().parent, Path.cwd()] if source.endswith(".py") else [Path.cwd()]
