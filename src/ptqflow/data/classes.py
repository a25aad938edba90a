"""Class names in the order of a model's outputs."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ptqflow.base.errors import InputError, listing
from ptqflow.data.text import folded, read_json_text, read_text, whole_number

HEADINGS = frozenset(
    "class classes name names label labels id index idx category categories synset wnid".split()
)
NUMBERED = re.compile(r"([0-9]+)\s*[:,;\t ]\s*(\S.*)")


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
                self._parts[folded(part.strip("\"' "))].add(index)

    @classmethod
    def read(cls, path: Path) -> "Classes":
        names = _from_json(path) if path.suffix.lower() == ".json" else _from_lines(path)
        if not names:
            raise InputError(
                f"{path} lists no classes.\nWrite one name a line, in the model's order."
            )
        return cls(names, str(path))

    def find(self, label: str) -> set[int]:
        key = folded(label)
        return self._whole.get(key) or self._parts.get(key) or set()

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


def _from_lines(path: Path) -> list[str]:
    lines = [line.strip().strip(",;").strip() for line in read_text(path).split("\n")]
    lines = [line for line in lines if line and not line.startswith(("# ", "sep="))]
    # A heading has only such words. Below a title it needs two: a class may be called "index".
    for position, line in enumerate(lines[:4]):
        words = re.findall(r"[^\s,;\"_]+", line.lower())
        if HEADINGS.issuperset(words) and len(words) > bool(position):
            lines = lines[position + 1 :]
            break
    matches = [NUMBERED.fullmatch(line.replace('"', "")) for line in lines]
    numbered = {int(match[1]): match[2] for match in matches if match}
    if len(numbered) == len(lines) and sorted(numbered) == list(range(len(lines))):
        lines = [numbered[index] for index in range(len(lines))]
    return [line.strip('"') for line in lines]


def _from_json(path: Path) -> list[str]:
    content = read_json_text(path)
    if isinstance(content, dict):
        content = content.get("id2label", content)
        content = [content.get(str(index)) for index in range(len(content))]
    if not isinstance(content, list) or not all(isinstance(n, str | list) for n in content):
        raise InputError(
            f"{path} is not a class list.\nWrite a list of names, or a map from 0, 1, ... to names."
        )
    return [name if isinstance(name, str) else " ".join(map(str, name)) for name in content]
