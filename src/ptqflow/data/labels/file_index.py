"""Match the file names that labels use to the files of a data set."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Generic, TypeVar

from ptqflow.data.files.folders import list_files
from ptqflow.utils.errors import InputError

T = TypeVar("T")


class FileIndex(Generic[T]):
    """Finds items by the end of their path, in any letter case, with or without the extension."""

    def __init__(self, files: Iterable[tuple[str, T]]) -> None:
        # A key is a file's name followed by its folders, innermost first.
        self._by_path: dict[tuple[str, ...], list[tuple[str, T]]] = defaultdict(list)
        self._by_ending: dict[tuple[str, ...], list[tuple[str, T]]] = defaultdict(list)
        for path, item in files:
            name, folders = _name_and_folders(path)
            for key in {name.casefold(), PurePosixPath(name).stem.casefold()}:
                self._by_path[key, *folders].append((name, item))
                for depth in range(len(folders)):
                    self._by_ending[key, *folders[:depth]].append((name, item))

    def __contains__(self, path: str) -> bool:
        """Only the file's name is compared, and not its folders."""
        key = (_name_and_folders(path)[0].casefold(),)
        return key in self._by_path or key in self._by_ending

    def find(self, path: str, where: str) -> T | None:
        """Return the item whose path ends in `path`, or else is the longest ending of `path`."""
        name, folders = _name_and_folders(path)
        key = (name.casefold(), *folders)
        matches = self._by_path.get(key) or self._by_ending.get(key)
        while not matches and (key := key[:-1]):
            matches = self._by_path.get(key)
        if not matches:
            return None
        # Letter case decides only between files that differ in nothing else.
        matches = [match for match in matches if match[0] == name] or matches
        if len(matches) > 1:
            raise InputError(
                f"{where}: {path!r} fits {len(matches)} files.\nWrite its folder as well."
            )
        return matches[0][1]


def index_folder(folder: Path, suffixes: Collection[str]) -> FileIndex[Path]:
    files = (path for path in list_files(folder) if path.suffix.lower() in suffixes)
    return FileIndex((path.relative_to(folder).as_posix(), path) for path in files)


def _name_and_folders(path: str) -> tuple[str, list[str]]:
    clean = unicodedata.normalize("NFC", path).replace("\\", "/")
    *folders, name = [part for part in clean.split("/") if part not in ("", ".")] or [""]
    return name, [folder.casefold() for folder in reversed(folders)]
