"""Notice that a file changed between being hashed for a cache key and being used."""

import functools
from collections.abc import Iterable
from pathlib import Path

from ptqflow.utils.errors import InputError, listing
from ptqflow.utils.files import hash_file


class Watch:
    """Remembers files' states when first added. An edit that was undone counts as a change."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._stamps: dict[Path, tuple[int, ...] | None] = {}
        self.add(paths)

    def add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self._stamps.setdefault(path, _stamp(path))

    def check(self, among: Iterable[Path] | None = None) -> None:
        """Raise if any watched file, or any of `among`, has changed since it was added."""
        paths = dict.fromkeys(self._stamps if among is None else among)
        if changed := [path for path in paths if _stamp(path) != self._stamps[path]]:
            raise changed_midway(changed)


# Every file that this process has hashed. Each is hashed once, just as a module is loaded once.
HASHED = Watch()


@functools.cache
def hash_once(path: Path) -> str:
    HASHED.add([path])
    return hash_file(path)


def changed_midway(what: Iterable[object]) -> InputError:
    return InputError(
        f"{listing(what, 4)} changed during the run, so this result was not kept.\n"
        "Run it all again. The stages that had finished are kept."
    )


def _stamp(path: Path) -> tuple[int, ...] | None:
    """A file's size and times. ctime is included, since a copy can preserve mtime."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
