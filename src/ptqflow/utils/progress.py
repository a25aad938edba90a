"""Show the progress of long loops: a bar on a terminal, or an occasional line in a log."""

import logging
import math
from collections.abc import Iterable, Iterator, Sized
from time import monotonic
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

log = logging.getLogger(__name__)

# Often enough to show that the run is alive, and rare enough to keep a log readable.
SECONDS_BETWEEN_LINES = 10
# When the last line was logged. It is global so that two zipped loops do not both log.
_last_line = -math.inf


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    if total is None and isinstance(items, Sized):
        total = len(items)
    bar = tqdm(items, label, total=total, leave=False, delay=1, disable=None)
    return _logged(items, label, total) if bar.disable else bar


def _logged(items: Iterable[T], label: str, total: int | None) -> Iterator[T]:
    global _last_line
    start = monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = monotonic()
        if now - max(start, _last_line) < SECONDS_BETWEEN_LINES or done == total:
            continue
        _last_line = now
        if total is None or done > total:
            log.info("%s: %d done.", label, done)
        else:
            left = tqdm.format_interval((now - start) * (total - done) / done)
            log.info("%s: %d of %d, about %s left.", label, done, total, left)
