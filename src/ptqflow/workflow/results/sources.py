"""Find the user's source files that a function or a script depends on, for the cache key."""

import ast
import functools
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ptqflow.utils.functions import import_source, load_function, search_folders
from ptqflow.utils.project import PACKAGE
from ptqflow.workflow.results.inputs import HASHED

# Functions that import a module given its name (BY_NAME) or its file (BY_FILE).
BY_NAME = frozenset({"import_module", "__import__"})
BY_FILE = frozenset({"spec_from_file_location", "SourceFileLoader", "run_path", "run_module"})
# A folder that holds one of these is a virtual environment.
ENVIRONMENT_MARKERS = "pyvenv.cfg", "conda-meta"
# `sys.path` as it was before any of the user's functions could extend it.
INITIAL_PATH = tuple(sys.path)
Paths = Sequence[Path]


def source_files(reference: str, added: Paths = ()) -> list[Path]:
    """The file of a `file.py:function` and the user's modules that it imports. No code is run."""
    source = reference.rpartition(":")[0]
    roots = search_folders(source)
    files = [Path(source)] if source.endswith(".py") else _user_module_files(source, roots)
    return reachable_sources(files, roots, added)


@functools.cache
def loaded_sources(reference: str) -> list[Path]:
    """Like `source_files`, but import the function first, as its module may extend `sys.path`."""
    HASHED.add(source_files(reference))
    load_function(reference)
    module, added = import_source(reference.rpartition(":")[0])
    # If the function is in an installed package, only its module's file is hashed.
    return sorted({*source_files(reference, added), Path(str(module.__file__)).resolve()})


def reachable_sources(files: Paths, roots: Paths, added: Paths = ()) -> list[Path]:
    """`files`, and every module of the user's that they may import, directly or indirectly.

    Modules are looked up in `roots` and in `added`, the folders that `files` add to `sys.path`.
    If an import can be resolved only by running the code, every module under `roots` is included.
    """
    sources, waiting, imports_anything = set[Path](), list(files), False
    while waiting:
        file = waiting.pop().resolve()
        if file in sources or not file.is_file():
            continue
        sources.add(file)
        try:
            tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):
            continue  # A compiled or invalid module has no imports that we can read.
        for level, name in _imports(tree):
            if level:
                package = file.parents[level - 1 : level]
                waiting += (*_module_files(name, package), *_module_files("__init__", package))
            else:
                waiting += _user_module_files(name, [*roots, *added])
        if not imports_anything and (imports_anything := _has_dynamic_imports(tree)):
            waiting += (source for root in roots for source in _sources_under(root))
    return sorted(sources)


def _user_module_files(name: str, folders: Paths) -> list[Path]:
    """The files that importing `name` would run, except those of installed packages.

    Loading a function can extend `sys.path`. Another function's cache key must not change as a
    result. So the initial `sys.path` is searched first, and the matches in all folders are kept.
    """
    if name.partition(".")[0] == PACKAGE.name:
        return []
    for path in (INITIAL_PATH, sys.path):
        if files := list(_module_files(name, [*folders, *map(Path, path)])):
            return [file for file in files if not any(map(_holds_packages, file.parents))]
    return []


def _module_files(name: str, folders: Paths) -> Iterator[Path]:
    """The files that importing a.b runs, such as a/__init__.py and a/b.py."""
    first, _, rest = name.partition(".")
    for folder in folders:
        finder = pkgutil.get_importer(str(folder.absolute()))
        if finder and (spec := finder.find_spec(first)):
            yield from [Path(spec.origin)] if spec.origin else []
            inside = [*map(Path, spec.submodule_search_locations or [])]
            if rest == "*":
                yield from (file for package in inside for file in package.glob("*.py"))
            elif rest:
                yield from _module_files(rest, inside)


def _imports(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """Yield each imported name that may be a module, with its relative-import level."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = f"{node.module}." if node.module else ""
            yield from ((node.level, start + alias.name) for alias in node.names)
        elif name := _literal_import(node):
            yield 0, name


def _has_dynamic_imports(tree: ast.AST) -> bool:
    """Whether the code imports by a computed name or a path, or a function edits `sys.path`."""
    return any(
        _called_name(node) in BY_FILE
        or (_called_name(node) in BY_NAME and not _literal_import(node))
        or (isinstance(node, ast.FunctionDef) and "sys.path" in ast.unparse(node))
        for node in ast.walk(tree)
    )


def _called_name(node: ast.AST) -> str | None:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", None)


def _literal_import(node: ast.AST) -> str | None:
    """The module's name, if the node is a call such as `import_module("name")`."""
    match node:
        case ast.Call(args=[ast.Constant(str(name))], keywords=[]) if _called_name(node) in BY_NAME:
            return name
    return None


def _sources_under(root: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if _is_users_folder(Path(folder, name))]
        yield from (Path(folder, name) for name in names if name.endswith(".py"))


def _is_users_folder(folder: Path) -> bool:
    if folder.name.startswith(".") or _holds_packages(folder):
        return False
    return not any((folder / marker).exists() for marker in ENVIRONMENT_MARKERS)


@functools.cache
def _holds_packages(folder: Path) -> bool:
    """Whether `folder` is the standard library, ptqflow, or a folder that pip installs into."""
    if folder.name in ("site-packages", "dist-packages"):
        return True
    is_pip_target = str(folder) in INITIAL_PATH and any(folder.glob("*.dist-info"))
    return is_pip_target or folder in (Path(os.__file__).parent, PACKAGE)
