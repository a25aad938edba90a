"""Class names in the order of a model's outputs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from ptqflow.data.files.text import folded, whole_number
from ptqflow.data.labels.class_lists import read_class_list
from ptqflow.utils.errors import InputError, listing


class Classes:
    """A class answers to its whole line, and where that is clear to its id or its description."""

    def __init__(self, names: Iterable[str], source: str) -> None:
        self.names, self.source = list(names), source
        self._whole: dict[str, set[int]] = defaultdict(set)
        self._parts: dict[str, set[int]] = defaultdict(set)
        for index, name in enumerate(self.names):
            self._whole[folded(name)].add(index)
            # "n01440764 tench" has an id and a description; "hot dog" is one name.
            with_id = re.fullmatch(r"(\S*[0-9][^\s,;]*)[,;\s]+(.+)", name)
            for part in (*(with_id.groups() if with_id else ()), *re.split(r"[,;\t]", name)):
                self._parts[_key(part.strip("\"' "))].add(index)

    @classmethod
    def read(cls, path: Path) -> "Classes":
        names = read_class_list(path)
        if not names:
            raise InputError(
                f"{path} lists no classes.\nWrite one name a line, in the model's order."
            )
        return cls(names, str(path))

    def find(self, label: str) -> set[int]:
        return self._whole.get(folded(label)) or self._parts.get(_key(label)) or set()

    def indices(self, labels: Mapping[str, str], context: Iterable[str] = ()) -> dict[str, int]:
        """For labels and where each stands. `context` is more labels of the same data.

        A number may be an index or a class's own id, and means the same in all labels.
        """
        texts = {*labels, *context}
        numbers = {text: number for text in texts if (number := whole_number(text)) is not None}
        as_ids = [text for text, number in numbers.items() if self.find(text) - {number}]
        if as_ids and len(numbers) == len(texts):
            could_count = max(numbers.values()) < len(self.names)
            unknown = sorted(
                (text for text in numbers if not self.find(text)), key=numbers.__getitem__
            )
            if unknown and could_count:
                return {label: numbers[label] for label in labels}
            if unknown:
                raise InputError(
                    f"The labels are neither indices into {self.source}, since they reach "
                    f"{max(numbers.values())}, nor its classes' numbers, which lack {unknown[0]}.\n"
                    "Set data.classes to this model's list."
                )
            if could_count and not all(folded(text) in self._whole for text in numbers):
                example = min(as_ids, key=numbers.__getitem__)
                raise InputError(
                    f"Label {example} could be an index, or stand for "
                    f"{self.names[min(self.find(example))]!r} of {self.source}.\nIf the labels "
                    "are indices, leave data.classes unset. Else list just the numbers in it."
                )
        return {label: self.index(label, where) for label, where in labels.items()}

    def index(self, label: str, where: str) -> int:
        found, number = self.find(label), whole_number(label)
        if len(found) == 1:
            return next(iter(found))
        if number is None and self.names.count(label) == 1:
            return self.names.index(label)
        if number is not None:
            return number
        if found:
            raise InputError(
                f"{where}: {label!r} fits classes {listing(sorted(found))} of {self.source}.\n"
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
