"""Read Ultralytics' data.yaml: where each split's images are, and the names of the classes."""

import contextlib
from pathlib import Path
from typing import Any

from ptqflow.data.files.text import read_yaml
from ptqflow.data.labels.classes import Classes
from ptqflow.utils.errors import InputError

# The keys of data.yaml for each of ptqflow's splits. The other splits use `train`.
SPLITS = {"evaluation": ("val", "validation", "valid"), "test": ("test",)}


def is_dataset_yaml(source: object) -> bool:
    return Path(str(source)).suffix.lower() in (".yaml", ".yml")


def split_sources(file: Path, role: str) -> list[Path]:
    """Return the split's folders or list files. The file's `download` script is never run."""
    content, keys = _read(file), SPLITS.get(role, ("train",))
    sources = next(filter(None, map(content.get, keys)), None)
    if not sources:
        raise InputError(f"{file} has no `{keys[0]}` images.\nAdd them, or give a folder.")
    root = Path(str(content.get("path") or "").replace("\\", "/")).expanduser()
    roots = file.parent / root, root, file.parent
    names = sources if isinstance(sources, list) else [sources]
    return [_locate(str(name), roots, file) for name in names]


def dataset_classes(file: Path) -> Classes | None:
    return Classes.read(file) if _read(file).get("names") else None


def classes_above(image: Path) -> Classes | None:
    """Return the classes of a data.yaml that lies above this image and lists its folder."""
    # The file is usually three folders up, as from valid/images/7.jpg. Allow one more.
    folders = image.absolute().parents[:4]
    files = (folder / name for folder in folders for name in ("data.yaml", "dataset.yaml"))
    matching = (file for file in files if file.is_file() and _lists(file, image.resolve()))
    return next(map(dataset_classes, matching), None)


def _lists(file: Path, image: Path) -> bool:
    for role in ("calibration", *SPLITS):
        with contextlib.suppress(InputError):  # A data set need not have every split.
            if any(image.is_relative_to(part.resolve()) for part in split_sources(file, role)):
                return True
    return False


def _read(file: Path) -> dict[str, Any]:
    if not isinstance(content := read_yaml(file), dict):
        raise InputError(f"{file} is no data set.\nIt needs the keys train, val and names.")
    return content


def _locate(name: str, roots: tuple[Path, ...], file: Path) -> Path:
    """Roboflow writes ../train for the folder beside the file."""
    names = name.replace("\\", "/"), name.replace("\\", "/").removeprefix("../")
    if path := next((r / n for r in roots for n in names if (r / n).exists()), None):
        return path
    raise InputError(
        f"{file} names {name}, and {roots[0] / names[0]} does not exist.\n"
        "Set its `path` to the data set's folder."
    )
