"""Samples from folders of pictures, prepared with none of ptqflow's code."""

import random
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.suite.making import MakingError, Sources
from benchmarks.suite.samples import CALIBRATION_COUNT, Samples, fingerprint
from benchmarks.suite.sentences import sentences

Prepare = Callable[[Image.Image], np.ndarray]

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
YOLOX_SIDE, DETR_SIDE, DBNET_SIDE = 416, 320, 320


def spread(folder: Path, count: int) -> list[Path]:
    """Pick up to `count` images, evenly spaced among the folder's sorted files."""
    files = sorted(f for f in folder.rglob("*") if f.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not files:
        raise MakingError(f"{folder} holds no pictures.")
    count = min(count, len(files))
    return [files[index * len(files) // count] for index in range(count)]


def read(file: Path) -> Image.Image:
    with Image.open(file) as picture:
        return picture.convert("RGB")


def as_batch(pixels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def standardized(
    picture: Image.Image, mean: float | tuple[float, ...], std: float | tuple[float, ...]
) -> np.ndarray:
    return as_batch((np.float32(picture) / 255 - np.float32(mean)) / np.float32(std))


def cropped(mean: float | tuple[float, ...], std: float | tuple[float, ...]) -> Prepare:
    def prepare(picture: Image.Image) -> np.ndarray:
        ratio = 256 / min(picture.size)
        picture = picture.resize([round(n * ratio) for n in picture.size], Image.BICUBIC)
        left, top = (picture.width - 224) // 2, (picture.height - 224) // 2
        return standardized(picture.crop((left, top, left + 224, top + 224)), mean, std)

    return prepare


def stretched(side: int, resample: Image.Resampling) -> Prepare:
    return lambda picture: standardized(picture.resize((side, side), resample), **IMAGENET)


def size_in_letterbox(picture: Image.Image) -> list[int]:
    return [side * YOLOX_SIDE // max(picture.size) for side in picture.size]


def letterboxed(picture: Image.Image) -> np.ndarray:
    canvas = Image.new("RGB", (YOLOX_SIDE, YOLOX_SIDE), (114, 114, 114))
    # Resize with OpenCV, as YOLOX does. Pillow would antialias.
    canvas.paste(Image.fromarray(cv2.resize(np.asarray(picture), size_in_letterbox(picture))))
    return as_batch(np.asarray(canvas)[..., ::-1])


def from_files(
    root: Path, count: int, port: str, prepare: Prepare, label: Callable[[Path], np.ndarray]
) -> Samples:
    parts = spread(root / "calibration", CALIBRATION_COUNT), spread(root / "evaluation", count)
    calibration, evaluation = ([{port: prepare(read(file))} for file in part] for part in parts)
    truth = [label(file) for file in parts[1]]
    ingredients = [file.read_bytes() for part in parts for file in part]
    ingredients += [entry.tobytes() for entry in truth]
    return Samples(calibration, evaluation, truth, fingerprint(ingredients))


def classified(
    folder: Path, sources: Sources, count: int, prepare: Prepare, port: str = "input"
) -> Samples:
    listing = sources.imagenet / "synsets.txt"
    synsets = [line.split()[0] for line in listing.read_text().strip().splitlines()]

    def label(file: Path) -> np.ndarray:
        if file.parent.name not in synsets:
            raise MakingError(f"{file.parent} is not named after a class in {listing}.")
        return np.array(synsets.index(file.parent.name), np.int64)

    return from_files(sources.imagenet, count, port, prepare, label)


def boxes(file: Path, coco: Path) -> np.ndarray:
    """An image's YOLO labels, as rows of (class, cx, cy, w, h). No label file means no objects."""
    labels = coco / "labels" / file.relative_to(coco / "images").with_suffix(".txt")
    if not labels.parent.is_dir():
        raise MakingError(f"{labels.parent} is missing, where the boxes belong.")
    return np.array(labels.read_text().split() if labels.exists() else [], float).reshape(-1, 5)


def for_yolox(folder: Path, sources: Sources, count: int) -> Samples:
    def label(file: Path) -> np.ndarray:
        filled = np.divide(size_in_letterbox(read(file)), YOLOX_SIDE)
        return boxes(file, sources.coco) * [1, *filled, *filled]

    return from_files(sources.coco / "images", count, "images", letterboxed, label)


def for_detr(folder: Path, sources: Sources, count: int) -> Samples:
    images, prepare = sources.coco / "images", stretched(DETR_SIDE, Image.BILINEAR)
    return from_files(images, count, "pixel_values", prepare, lambda f: boxes(f, sources.coco))


def lettered(background: Image.Image, rng: random.Random) -> tuple[Image.Image, np.ndarray]:
    """Draw three lines of text. Also return their mask, shrunk as in DBNet's training labels."""
    picture = background.resize((DBNET_SIDE, DBNET_SIDE))
    mask = Image.new("1", picture.size)
    for row in rng.sample(range(5), 3):
        text = " ".join(rng.choice(sentences(200)).split()[: rng.randint(2, 3)])
        style = {"font": ImageFont.load_default(rng.randint(18, 30)), "stroke_width": 1}
        at, draw = (rng.randint(5, 60), row * 60 + rng.randint(10, 25)), ImageDraw.Draw(picture)
        draw.text(at, text, fill=rng.choice(["white", "yellow"]), stroke_fill="black", **style)
        left, top, right, bottom = draw.textbbox(at, text, **style)
        width, height = right - left, bottom - top
        inset = 0.42 * width * height / (2 * (width + height))
        ImageDraw.Draw(mask).rectangle(
            [left + inset, top + inset, right - inset, bottom - inset], 1
        )
    return picture, np.asarray(mask)


def dbnet_feed(picture: Image.Image) -> dict[str, np.ndarray]:
    return {"x": as_batch(np.float32(picture)[..., ::-1] / 127.5 - 1)}


def for_dbnet(folder: Path, sources: Sources, count: int) -> Samples:
    files = spread(sources.coco / "images" / "calibration", CALIBRATION_COUNT)
    cut, rng = len(files), random.Random(0)
    files += spread(sources.coco / "images" / "evaluation", count)
    pictures, masks = zip(*(lettered(read(file), rng) for file in files), strict=True)
    feeds = [dbnet_feed(picture) for picture in pictures]
    identity = fingerprint([*map(Path.read_bytes, files), *(mask.tobytes() for mask in masks)])
    return Samples(feeds[:cut], feeds[cut:], list(masks[cut:]), identity)
