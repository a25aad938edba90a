"""Class names in the order of a model's outputs."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from ptqflow.data.files.text import folded, whole_number
from ptqflow.data.labels.class_lists import read_class_list
from ptqflow.utils.errors import InputError, listing

IMAGENET_CLASSES = 1000


class Classes:
    """A label matches a class by its whole name, or else by a part such as its id."""

    def __init__(self, names: Iterable[str], source: str) -> None:
        """`source` says where the names came from, for messages."""
        self.names, self.source = list(names), source
        self._by_name: dict[str, set[int]] = defaultdict(set)
        self._by_part: dict[str, set[int]] = defaultdict(set)
        for index, name in enumerate(self.names):
            self._by_name[folded(name)].add(index)
            # "n01440764 tench" has an id and a description; "hot dog" is one name.
            with_id = re.fullmatch(r"(\S*[0-9][^\s,;]*)[,;\s]+(.+)", name)
            for part in (*(with_id.groups() if with_id else ()), *re.split(r"[,;\t]", name)):
                self._by_part[_key(part.strip("\"' "))].add(index)

    @classmethod
    def read(cls, path: Path) -> "Classes":
        names = read_class_list(path)
        if not names:
            raise InputError(
                f"{path} lists no classes.\nWrite one name a line, in the model's order."
            )
        return cls(names, str(path))

    def find(self, label: str) -> set[int]:
        """Return the indices of all classes that the label matches."""
        return self._by_name.get(folded(label)) or self._by_part.get(_key(label)) or set()

    def indices(self, labels: Mapping[str, str], context: Iterable[str] = ()) -> dict[str, int]:
        """Return each label's index. `labels` maps it to where it was written, for messages.

        `context` holds further labels of the same data set, which help to interpret numbers.
        """
        texts = {*labels, *context}
        numbers = {text: number for text in texts if (number := whole_number(text)) is not None}
        if len(numbers) == len(texts) and self._are_indices(numbers):
            return {label: numbers[label] for label in labels}
        return {label: self.index(label, where) for label, where in labels.items()}

    def _are_indices(self, numbers: dict[str, int]) -> bool:
        """Label 1 may be an index, or the class "1 star". One meaning must fit all labels."""
        conflicts = [text for text, number in numbers.items() if self.find(text) - {number}]
        if not conflicts:
            return True
        fit_as_indices = max(numbers.values()) < len(self.names)
        if unknown := [text for text in numbers if not self.find(text)]:
            if fit_as_indices:
                return True
            raise InputError(
                f"The labels are neither indices into {self.source}, since they reach "
                f"{max(numbers.values())}, nor its classes' numbers, which lack "
                f"{min(unknown, key=numbers.__getitem__)}.\nSet data.classes to this model's list."
            )
        if fit_as_indices and not all(folded(text) in self._by_name for text in numbers):
            example = min(conflicts, key=numbers.__getitem__)
            raise InputError(
                f"Label {example} could be an index, or stand for "
                f"{self.names[min(self.find(example))]!r} of {self.source}.\nIf the labels "
                "are indices, leave data.classes unset. Otherwise list just the numbers in it."
            )
        return False

    def index(self, label: str, where: str) -> int:
        matches, number = self.find(label), whole_number(label)
        if len(matches) == 1:
            return next(iter(matches))
        if number is None and self.names.count(label) == 1:
            return self.names.index(label)
        if number is not None:
            return number
        if matches:
            raise InputError(
                f"{where}: {label!r} fits classes {listing(sorted(matches))} of {self.source}.\n"
                "Use the class's index or its whole line."
            )
        raise InputError(
            f"{where}: {label!r} is not a class in {self.source}.\n"
            f"Use one of {listing(self.names, 4)}, or set data.classes to this model's list."
        )


def _key(text: str) -> str:
    """7, 007 and 7.0 are one id."""
    number = whole_number(text)
    return folded(text) if number is None else str(number)


def imagenet_classes(labels: Collection[str], named: Classes | None, count: int) -> Classes | None:
    """Return ImageNet-1k's classes if all labels are its WordNet ids.

    `count` is the number of the model's scores, and `named` the model's own class names.
    """
    ids = _imagenet_ids()
    if not labels or not set(ids).issuperset(label.lower() for label in labels):
        return None
    # TensorFlow's models have a background class in front.
    ids = ["background"] * (count - len(ids)) + ids
    if named and len(named.names) == len(ids):
        ids = [f"{wnid} {name}" for wnid, name in zip(ids, named.names, strict=True)]
    return Classes(ids, "ImageNet's classes")


@functools.cache
def _imagenet_ids() -> list[str]:
    return Path(__file__).with_name("imagenet_ids.txt").read_text(encoding="ascii").split()
