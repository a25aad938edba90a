"""Tell which column of a table holds the labels."""

import re
from pathlib import Path

from ptqflow.data.files.rows import Row
from ptqflow.data.files.text import folded, whole_number
from ptqflow.utils.errors import InputError, listing

# In order of preference.
LABEL_WORDS = "label labels class category target synset sentiment".split()
TRANSCRIPT_HEADINGS = "transcript transcription label text sentence".split()
TRUTH_WORDS = frozenset("true truth groundtruth gt actual gold".split())
# What a model said of a sample, and facts about the sample or about its label.
OTHER_WORDS = frozenset(
    "pred preds predict predicted prediction predictions guess guessed estimated inferred "
    "confidence conf prob probability split fold subset width height timestamp".split()
)
QUALIFIERS = frozenset("score weight count source model date time".split())
ROW_HEADINGS = re.compile(r"unnamed: [0-9]+|index|idx|row|no\.?|nr\.?|#|(\w+ )?id")
CURE = "Add a heading row if there is none, and call the one column of true classes `label`."


def label_column(
    path: Path, body: list[list[str]], heading: list[str] | None, files: int
) -> int | None:
    columns = {n: cells for n, cells in enumerate(zip(*body, strict=True)) if any(cells)}
    columns.pop(files, None)
    if heading is None:
        return _only_column(path, columns, files)
    columns = {
        n: cells for n, cells in columns.items() if not _numbers_rows(heading, n, cells, files)
    }
    words = {n: _words(heading[n]) for n in columns}
    possible = [n for n in columns if not OTHER_WORDS & words[n]]
    if len(columns) == 1 and possible:
        return possible[0]
    if not columns:
        return None
    if not possible:
        names = listing((repr(heading[n]) for n in columns), 4)
        raise InputError(f"{path} has no column of true classes, only {names}.\n{CURE}")
    possible = [n for n in possible if not QUALIFIERS & words[n]]
    rivals = _likeliest({n: words[n] for n in possible})
    if rivals and all(_agree(columns[rivals[0]], columns[n]) for n in rivals[1:]):
        return rivals[0]
    names = listing((repr(heading[n]) for n in rivals or columns), 4)
    raise InputError(
        f"{path} has {len(rivals or columns)} columns that could be the label: {names}.\n{CURE}"
    )


def says_label(heading: list[str]) -> bool:
    return any(_words(name) & {*LABEL_WORDS, *TRUTH_WORDS} for name in heading)


def one_hot_labels(
    path: Path, rows: list[tuple[int, list[str]]], heading: list[str], files: int
) -> list[str]:
    """Roboflow's _classes.csv has a column of 0 and 1 for each class."""
    labels = []
    for line, cells in rows:
        marks = [(heading[n], whole_number(c)) for n, c in enumerate(cells) if n != files and c]
        if len(names := [name for name, mark in marks if mark != 0]) != 1:
            raise InputError(
                f"{path}, line {line} marks {len(names)} classes, and top-1 needs just one.\n"
                "Keep the pictures that have one, or score with a metric of your own."
            )
        labels += names
    return labels


def transcript_column(path: Path, rows: list[Row], heading: list[str] | None) -> int | None:
    """Of a table of recordings."""
    names = list(map(folded, heading or ()))
    found = next((names.index(name) for name in TRANSCRIPT_HEADINGS if name in names), None)
    width = max((number for number, name in enumerate(names, 1) if name), default=0)
    if found is not None and (wide := next((r for r in rows if any(r.cells[width:])), None)):
        raise InputError(
            f"{path}, line {wide.line} has more cells than its heading.\n"
            "Put quotes around transcripts that hold the delimiter."
        )
    return found


def _only_column(path: Path, columns: dict[int, tuple[str, ...]], files: int) -> int | None:
    if len(columns) > 1:
        raise InputError(f"{path} has {len(columns)} columns that could be the label.\n{CURE}")
    for position, cells in columns.items():
        if position < files and len(cells) > 1 and _counts_up(cells):
            raise InputError(
                f"The first column of {path} could be labels, or row numbers.\n"
                "Add a heading row that calls it `label` or `index`."
            )
        return position
    return None


def _words(heading: str) -> set[str]:
    return set(re.findall(r"[^\W\d]+", folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading))))


def _counts_up(cells: tuple[str, ...]) -> bool:
    numbers = list(map(whole_number, cells))
    return any(numbers == list(range(start, start + len(cells))) for start in (0, 1))


def _numbers_rows(heading: list[str], position: int, cells: tuple[str, ...], files: int) -> bool:
    """As pandas and R do in a first column with no name, and databases in one called id."""
    name = heading[position]
    if not name:
        headed = position < files
    else:
        headed = bool(ROW_HEADINGS.fullmatch(folded(name))) and _words(name).isdisjoint(LABEL_WORDS)
        headed = headed and (position < files or _counts_up(cells))
    numbers = set(map(whole_number, cells))
    return headed and None not in numbers and len(numbers) == len(cells)


def _likeliest(words: dict[int, set[str]]) -> list[int]:
    """The columns whose headings have an equal claim to be the label."""
    plain = {*LABEL_WORDS, *TRUTH_WORDS, "ground", "y", "id", "index", "idx", "name"}
    if true := [n for n in words if TRUTH_WORDS & words[n] and words[n] <= plain]:
        return true
    if called_label := [n for n in words if words[n] == {"label"}]:
        return called_label
    named = [
        n
        for word in LABEL_WORDS
        for n in sorted(words, key=lambda n: len(words[n]) > 1)
        if word in words[n]
    ]
    named = list(dict.fromkeys(named))
    # `class` outranks `class_difficulty`, but not `category` or `fine_label`.
    return (
        [n for n in named if len(words[n]) == 1] if named and len(words[named[0]]) == 1 else named
    )


def _agree(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """Whether two columns say the same, as a class's index and its name do."""
    numbers = [list(map(whole_number, cells)) for cells in (first, second)]
    if None not in numbers[0] and None not in numbers[1]:
        return numbers[0] == numbers[1]
    if set(first) == set(second):
        return first == second
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))
