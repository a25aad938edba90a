"""Find the user's own modules that a Python file can import, without running any."""

import ast
import functools
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ptqflow.utils.project import PACKAGE

BY_NAME = frozenset({"import_module", "__import__"})
BY_FILE = frozenset({"spec_from_file_location", "SourceFileLoader", "run_path", "run_module"})
ENVIRONMENT_MARKS = "pyvenv.cfg", "conda-meta"
# Before any of the user's functions could add to it.
FIRST_PATH = tuple(sys.path)


def reachable_sources(
    files: Sequence[Path], roots: Sequence[Path], added: Sequence[Path] = ()
) -> list[Path]:
    """`files`, and what they import anywhere in their text, at any depth.

    `added` is what loading them put on Python's path. Where only running the code would tell
    what it imports, every module under `roots` counts.
    """
    found, waiting, is_opaque = set[Path](), list(files), False
    while waiting:
        file = waiting.pop().resolve()
        if file in found or not file.is_file():
            continue
        found.add(file)
        try:
            tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):
            continue  # A compiled module, or one that fails if it is ever imported.
        for level, name in _imports(tree):
            if level:
                package = file.parents[level - 1 : level]
                waiting += (*_module_files(name, package), *_module_files("__init__", package))
            else:
                waiting += own_module_files(name, [*roots, *added])
        if not is_opaque and (is_opaque := _hides_imports(tree)):
            waiting += (source for root in roots for source in _sources_under(root))
    return sorted(found)


def own_module_files(name: str, folders: Sequence[Path]) -> list[Path]:
    """None of an installed package.

    Every stage must find the same, whichever other functions it has loaded. So what those put on
    Python's path is the last resort, and all other matches count, in whatever order they lie.
    """
    if name.partition(".")[0] == PACKAGE.name:
        return []
    for path in (FIRST_PATH, sys.path):
        if files := list(_module_files(name, [*folders, *map(Path, path)])):
            return [file for file in files if not _is_installed(file)]
    return []


def _module_files(name: str, folders: Sequence[Path]) -> Iterator[Path]:
    """The files that importing a dotted name runs: its packages' and its own."""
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
    """Each name that may be a module, with the number of dots in front of it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = f"{node.module}." if node.module else ""
            yield from ((node.level, start + alias.name) for alias in node.names)
        elif isinstance(node, ast.Call) and _called(node) in BY_NAME and (name := _literal(node)):
            yield 0, name


def _hides_imports(tree: ast.AST) -> bool:
    """By a computed name, by a file's path, or from a folder that a function adds to the path."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            if _called(node) in BY_FILE or (_called(node) in BY_NAME and not _literal(node)):
                return True
        elif isinstance(node, ast.FunctionDef) and "sys.path" in ast.unparse(node):
            return True
    return False


def _called(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def _literal(call: ast.Call) -> str | None:
    """The only argument, if it is written out."""
    match call:
        case ast.Call(args=[ast.Constant(str(name))], keywords=[]):
            return name
    return None


def _sources_under(root: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(root):
        visible = (Path(folder, name) for name in inner if not name.startswith("."))
        inner[:] = [
            path.name
            for path in visible
            if not _holds_packages(path) and not any((path / n).exists() for n in ENVIRONMENT_MARKS)
        ]
        yield from (Path(folder, name) for name in names if name.endswith(".py"))


def _is_installed(file: Path) -> bool:
    return any(map(_holds_packages, file.parents))


@functools.cache
def _holds_packages(folder: Path) -> bool:
    """Python's own library, this one, or a folder that pip installs into."""
    if folder.name in ("site-packages", "dist-packages"):
        return True
    is_target = str(folder) in FIRST_PATH and any(folder.glob("*.dist-info"))
    return is_target or folder in (Path(os.__file__).parent, PACKAGE)
