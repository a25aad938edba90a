"""Class names in the order of a model's outputs, and the files that list them."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ptqflow.data.files import tables
from ptqflow.data.files.text import folded, read_json_text, read_text, read_yaml, whole_number
from ptqflow.utils.errors import InputError, listing

IMAGENET_CLASSES = 1000
INDEX_WORDS = frozenset({"id", "index", "idx"})
NAME_WORDS = "class classes name names label labels category categories synset wnid".split()
# The most lines that may stand above a header. Further down, "name" or "label" may be a class.
MAX_TITLE_LINES = 3
# These match lines such as `0: cat` and `cat = 0`.
NUMBER_FIRST = re.compile(r"([0-9]+)\s*[:,;\t ]\s*(\S.*)")
NUMBER_LAST = re.compile(r"(.*[^\s:=])[\s:=]+([0-9]+)")


class Classes:
    """A model's class names. A label matches a whole name, or a piece such as "n01440764"."""

    def __init__(self, names: Iterable[str], source: str) -> None:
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
        suffix = path.suffix.lower()
        content = read_yaml(path) if suffix in (".yaml", ".yml") else None
        if suffix == ".json" or isinstance(content, dict | list):
            names = _from_structure(path, read_json_text(path) if suffix == ".json" else content)
        else:
            names = _from_lines(path)
        if not names:
            raise InputError(f"{path} lists no classes.\nWrite one a line, in the model's order.")
        return cls(names, str(path))

    def find(self, label: str) -> set[int]:
        return self._by_name.get(folded(label)) or self._by_part.get(_key(label)) or set()

    def indices(self, labels: Mapping[str, str], context: Iterable[str] = ()) -> dict[str, int]:
        """Return each label's class index.

        `labels` maps a label to its file and line, for errors. `context` holds the other splits'
        labels, so that a numeric label means the same in every split.
        """
        texts = {*labels, *context}
        numbers = {text: number for text in texts if (number := whole_number(text)) is not None}
        if len(numbers) == len(texts) and self._are_indices(numbers):
            return {label: numbers[label] for label in labels}
        return {label: self.index(label, where) for label, where in labels.items()}

    def _are_indices(self, numbers: dict[str, int]) -> bool:
        """Tell whether numeric labels are indices or names: "1" could mean the class "1 star"."""
        conflicts = [text for text, number in numbers.items() if self.find(text) - {number}]
        unknown = [text for text in numbers if not self.find(text)]
        fit_as_indices = all(number < len(self.names) for number in numbers.values())
        if not conflicts or (unknown and fit_as_indices):
            return True
        if unknown:
            cause = f"The labels are neither indices into {self.source}, nor its classes' numbers."
            cure = f"Label {min(unknown)} is no class. Set data.classes to this model's list."
            raise InputError(f"{cause}\n{cure}")
        if fit_as_indices and not all(folded(text) in self._by_name for text in numbers):
            example = min(conflicts, key=numbers.__getitem__)
            name = self.names[min(self.find(example))]
            cause = f"Label {example} could be an index, or stand for {name!r} of {self.source}."
            cure = "For indices, leave data.classes unset. Otherwise list just the numbers in it."
            raise InputError(f"{cause}\n{cure}")
        return False

    def index(self, label: str, where: str) -> int:
        matches, number = self.find(label), whole_number(label)
        if len(matches) == 1:
            return next(iter(matches))
        if number is not None:
            return number
        if self.names.count(label) == 1:
            return self.names.index(label)
        if matches:
            cause = f"{where}: {label!r} fits classes {listing(sorted(matches))} of {self.source}."
            raise InputError(f"{cause}\nUse the class's index or its whole line.")
        cause = f"{where}: {label!r} is not a class in {self.source}."
        raise InputError(f"{cause}\nUse one of {listing(self.names, 4)}, or set data.classes.")


def _key(text: str) -> str:
    """Normalize a name or an id for lookup, so that 7, 007 and 7.0 are equal."""
    number = whole_number(text)
    return folded(text) if number is None else str(number)


def imagenet_classes(labels: Collection[str], named: Classes | None, count: int) -> Classes | None:
    """Return ImageNet's classes if all labels are WordNet ids. The model has `count` scores."""
    ids = Path(__file__).with_name("imagenet_ids.txt").read_text(encoding="ascii").split()
    if not labels or not set(ids).issuperset(label.lower() for label in labels):
        return None
    # TensorFlow's models have a background class in front.
    ids = ["background"] * (count - len(ids)) + ids
    if named and len(named.names) == len(ids):  # Let labels match by id or by name.
        ids = [f"{wnid} {name}" for wnid, name in zip(ids, named.names, strict=True)]
    return Classes(ids, "ImageNet's classes")


def _from_structure(path: Path, content: Any) -> list[str]:
    """Read the names from a list or a map, which may be under the key `id2label` or `names`."""
    if isinstance(content, dict):
        content = content.get("id2label", content.get("names", content))
    if isinstance(content, dict):
        by_index = {str(key): name for key, name in content.items()}
        if all(type(index) is int for index in content.values()):
            by_index = {str(index): str(name) for name, index in content.items()}
        content = [by_index.get(str(index)) for index in range(len(content))]
    if not isinstance(content, list) or not all(isinstance(n, str | list) for n in content):
        cause = f"{path} is not a class list."
        raise InputError(f"{cause}\nWrite a list of names, or a map from 0, 1, ... to names.")
    rows = [[name] if isinstance(name, str) else list(map(str, name)) for name in content]
    return _by_index_column(path, rows) or [" ".join(row) for row in rows]


def _from_lines(path: Path) -> list[str]:
    """The lines are the classes in order, unless a column of indices gives another order."""
    lines = tables.IGNORED_LINE.sub("", read_text(path)).split("\n")
    lines = [line.strip() for line in lines if line.strip(",; \t")]
    top = range(min(len(lines), MAX_TITLE_LINES + 1))
    start = next((n + 1 for n in top if _is_header(lines, n)), 0)
    header = lines[start - 1] if start else ""
    lines = [line.strip(",;").strip() for line in lines[start:]]
    for delimiter in (mark for mark in tables.DELIMITERS if all(mark in line for line in lines)):
        rows = []
        with contextlib.suppress(InputError):  # Names may hold quotes that are not valid CSV.
            rows = [row.cells for row in tables.split_rows(path, "\n".join(lines), delimiter)]
        titles = [title.strip('" ') for title in header.split(delimiter)] if header else []
        if len(rows) == len(lines) and (names := _by_index_column(path, rows, titles, delimiter)):
            return names
    for pattern in (NUMBER_FIRST, NUMBER_LAST):
        matches = [pattern.fullmatch(line.replace('"', "")) for line in lines]
        rows = [list(match.groups()) for match in matches if match]
        # In "grade 0", "grade 1" the number is part of the name.
        has_names = pattern is NUMBER_FIRST or len({name for name, _ in rows}) == len(rows)
        if len(rows) == len(lines) and has_names and (names := _by_index_column(path, rows)):
            return names
    return [line.strip('"') for line in lines]


def _is_header(lines: list[str], position: int) -> bool:
    words, below = re.findall(r'[^\s,;|"_]+', lines[position].lower()), lines[position + 1 :]
    known = [word for word in words if word in INDEX_WORDS or word in NAME_WORDS]
    if len(words) == 1 and known and position == 0:
        # "index" is a header only above numbered lines. Otherwise it is a class name.
        return words[0] not in INDEX_WORDS or all(re.search("[0-9]", line) for line in below)
    if len(words) < 2 or not known:
        return False
    # A line with some unknown words is still a header if it is the only line without a number.
    stands_out = bool(below) and not _has_number(lines[position]) and all(map(_has_number, below))
    return known == words or stands_out


def _has_number(line: str) -> bool:
    return any(whole_number(cell.strip('" ')) is not None for cell in re.split(r"[,;|\t]", line))


def _by_index_column(
    path: Path, rows: list[list[str]], header: Sequence[str] = (), delimiter: str = " "
) -> list[str] | None:
    """Return the class names, sorted by the column of indices from 0, or None if there is none."""
    widths = set(map(len, rows))
    if len(widths) != 1 or (width := widths.pop()) < 2:
        return None
    columns = {}
    for position, cells in enumerate(zip(*rows, strict=True)):
        numbers = [number for cell in cells if (number := whole_number(cell)) is not None]
        if len(numbers) == len(rows):
            columns[position] = numbers
    has_only_numbers = len(columns) == width
    if has_only_numbers and width > 2:
        return None
    dropped = set()
    if header and not header[0] and 0 in columns and len(columns) > 1:
        # pandas writes its row numbers first, with no name. They are not class indices.
        dropped.add(0)
        del columns[0]
    indices = [n for n, numbers in columns.items() if sorted(numbers) == list(range(len(rows)))]
    if not indices:
        # No column counts from 0, so the line order is used. Refuse indices that contradict it.
        for position, numbers in columns.items():
            is_index = position < len(header) and re.search("index|idx", header[position].lower())
            counts_from_one = sorted(numbers) == list(range(1, len(numbers) + 1))
            # Accept the order 1, 10, 2 too, since torchvision's ImageFolder sorts numbers as text.
            is_sorted = numbers in (sorted(set(numbers)), sorted(set(numbers), key=str))
            if (is_index or counts_from_one) and not is_sorted:
                cause = f"{path} numbers its classes {listing(numbers, 4)}, out of order."
                raise InputError(f"{cause}\nCount from 0, or sort the lines as the model does.")
        return None
    # Two index columns that disagree are ambiguous. If they are the only columns, the second one
    # holds the names.
    if not has_only_numbers and len({tuple(columns[n]) for n in indices}) > 1:
        cause = f"{path} numbers its classes in {len(indices)} ways."
        raise InputError(f"{cause}\nKeep only the model's numbers.")
    dropped.add(indices[0])
    return [
        delimiter.join(cell for n, cell in enumerate(row) if cell and n not in dropped)
        for _, row in sorted(zip(columns[indices[0]], rows, strict=True))
    ]
