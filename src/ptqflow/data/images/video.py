"""Read the frames of video files as images."""

import dataclasses
import functools
import logging
import os
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from ptqflow.data.checks import report_broken
from ptqflow.data.entries import Entry, LabelOnImage
from ptqflow.data.images.source import ImageSource
from ptqflow.data.samples import Batch
from ptqflow.utils.errors import InputError

log = logging.getLogger(__name__)
T = TypeVar("T")

# More frames than this are near copies of one another, and would only fill the disk.
MAX_FRAMES = 10_000
# A seek decodes from the key frame before its goal, so it pays only for a longer jump than this.
MIN_SEEK_FRAMES = 64
# These formats list their key frames. In the others, a seek can land on the wrong frame.
INDEXED_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
# A video that ends before this share of its stated length is cut short. Its sound may last longer.
MIN_LENGTH_SHARE = 0.8
CURE = "Replace it with a whole H.264 video, or save its frames as pictures."


class VideoSource(ImageSource):
    is_parallel = False
    # The open video, and the number of the frame that it gives next.
    _path, _capture, _next = Path(), cv2.VideoCapture(), 0

    def expand(self, entries: list[Entry], as_running_text: bool) -> list[Entry]:
        frames, broken = [], []
        for entry in entries:
            if isinstance(entry.label, LabelOnImage):
                cause = f"{entry.name} is a video, and one set of boxes cannot fit all its frames."
                entry = dataclasses.replace(entry, label=InputError(f"{cause}\nGive pictures."))
            try:
                frames += [(entry, row) for row in range(_survey(entry.path)[0])]
            except InputError as error:
                broken.append(error)
        report_broken(broken, len(entries), self.context.skip_broken)
        if len(frames) > (limit := self.context.limit or MAX_FRAMES):
            log.info("Taking %d of %d frames.", limit, len(frames))
            frames = frames[:limit] if self.context.streams else spread(frames, limit)
        return [dataclasses.replace(entry, row=row) for entry, row in frames]

    def load(self, entry: Entry) -> Batch:
        row = entry.row or 0
        if entry.path != self._path or row < self._next:
            self._path, self._capture, self._next = entry.path, _open(entry.path), 0
            self._can_seek = _survey(entry.path)[1]
        if self._can_seek and row - self._next > MIN_SEEK_FRAMES:
            self._capture.set(cv2.CAP_PROP_POS_FRAMES, row)
            self._next = row
        is_whole = all(self._capture.grab() for _ in range(self._next, row + 1))
        self._next = row + 1
        if not is_whole or (pixels := self._capture.retrieve()[1]) is None:
            raise InputError(f"Frame {row} of {entry.path} cannot be decoded.\n{CURE}")
        frame = dataclasses.replace(entry, name=f"{entry.name}[{row}]")
        return self.preprocessed(frame, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))


def spread(items: list[T], count: int) -> list[T]:
    """Take the middle item of each of `count` equal stretches."""
    return [items[(2 * n + 1) * len(items) // (2 * count)] for n in range(count)]


def _open(path: Path, *options: int) -> cv2.VideoCapture:
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # FFmpeg's level for silence.
    # An absolute path cannot be mistaken for a network address.
    capture = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG, options)
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    return capture


def _survey(path: Path) -> tuple[int, bool]:
    """Return the number of frames, and whether a seek lands on the frame that it names."""
    return _surveyed(path.absolute(), path.stat().st_mtime_ns if path.exists() else 0)


@functools.cache
def _surveyed(path: Path, _changed: int) -> tuple[int, bool]:
    if not (capture := _open(path)).grab():
        raise InputError(f"{path} is empty, damaged or in a format that OpenCV lacks.\n{CURE}")
    stated = capture.get(cv2.CAP_PROP_FRAME_COUNT)
    # OpenCV seeks by time, so frames must come at a steady rate. Format -1 skips their decoding.
    times = _frame_times(_open(path, cv2.CAP_PROP_FORMAT, -1))
    is_steady = np.all(np.abs(times - np.arange(len(times))) < 0.5)
    can_seek = path.suffix.lower() in INDEXED_SUFFIXES and len(times) > 0 and bool(is_steady)
    capture.set(cv2.CAP_PROP_POS_FRAMES, len(times) - 1)
    if not (can_seek := can_seek and capture.grab() and not capture.grab()):
        times = _frame_times(_open(path))
    if max(len(times), times[-1] + 1) < MIN_LENGTH_SHARE * stated:
        raise InputError(f"{path} ends after {len(times)} of {stated:.0f} frames.\n{CURE}")
    return len(times), can_seek


def _frame_times(capture: cv2.VideoCapture) -> np.ndarray:
    """Return when each frame is shown, as a multiple of the time that an average frame lasts."""
    milliseconds = [capture.get(cv2.CAP_PROP_POS_MSEC) for _ in iter(capture.grab, False)]
    return np.sort(np.multiply(milliseconds, capture.get(cv2.CAP_PROP_FPS) / 1000))
