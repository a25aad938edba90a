"""Progress bars that appear on a terminal, once work has lasted a second."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    return tqdm(items, label, total=total, leave=False, delay=1, disable=None)
