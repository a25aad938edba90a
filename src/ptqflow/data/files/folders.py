"""List the files under a folder, and recognize kinds of files and folders by name."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ptqflow.utils.errors import InputError
from ptqflow.utils.files import PathLike

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .tif .tiff .webp .gif .ppm .pgm .pbm .pnm .jp2 .avif "
    ".heic .heif".split()
)
ARRAY_SUFFIXES = frozenset({".npy", ".npz"})
DUMP_SUFFIXES = frozenset({".bin", ".rgb", ".bgr", ".raw"})
SOUND_SUFFIXES = frozenset({".wav", ".flac", ".ogg", ".mp3"})
VIDEO_SUFFIXES = frozenset(".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .ts .mts .wmv .flv".split())
JSON_LINES_SUFFIXES = frozenset({".jsonl", ".ndjson"})
# These formats name every column, so there is no header row to detect.
RECORD_SUFFIXES = frozenset({".json", ".parquet", *JSON_LINES_SUFFIXES})
TABLE_SUFFIXES = frozenset({".csv", ".tsv", *RECORD_SUFFIXES})
# A .json file in a folder is seldom data, so it is read only if the user gives its path.
TEXT_SUFFIXES = frozenset({".txt", ".md", *TABLE_SUFFIXES}) - {".json"}
SAMPLE_SUFFIXES = IMAGE_SUFFIXES | ARRAY_SUFFIXES | DUMP_SUFFIXES | SOUND_SUFFIXES
# Finds a sample's file name, such as cat.jpg, in a line of text.
SAMPLE_NAME = re.compile(
    rf"\w({'|'.join(map(re.escape, sorted(SAMPLE_SUFFIXES | VIDEO_SUFFIXES)))})\b", re.I
)
IMAGE_FOLDERS = frozenset({"images", "jpegimages"})
MASK_FOLDERS = "masks mask labels annotations segmentationclass ann_dir gt".split()
SPLIT_NAMES = frozenset(
    "train training val valid validation dev test calibration evaluation".split()
)
# Matches the stem of a label file. LibriSpeech's transcripts end in .trans.txt.
LABEL_FILE = re.compile(
    r"label|classes|annotation|truth|transcript|manifest|\.trans$|^(metadata|gt)$", re.I
)
CLUTTER = frozenset(
    {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}
)


def list_images(folder: PathLike) -> list[Path]:
    """Return the files under a folder that have an image suffix, sorted. Skip hidden files."""
    return [path for path in list_files(folder) if path.suffix.lower() in IMAGE_SUFFIXES]


def list_files(folder: PathLike) -> list[Path]:
    root = Path(folder)
    if not root.is_dir():
        raise InputError(f"{root} is not a folder.\nGive the folder that holds the images.")
    return list(_walk(root, frozenset()))


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in CLUTTER


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Yield all files, following symlinks. `above` holds the ancestors, to stop at a link cycle."""
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as entries:
        children = sorted((entry.name, entry.is_dir()) for entry in entries)
    for name, is_folder in children:
        if not is_clutter(name):
            yield from _walk(folder / name, above | {real}) if is_folder else [folder / name]
