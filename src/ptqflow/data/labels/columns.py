"""Choose the column of a table that holds the labels."""

import re
from pathlib import Path

from ptqflow.data.files.tables import Table
from ptqflow.data.files.text import folded, whole_number
from ptqflow.utils.errors import InputError, listing

# Words that mark a column's name as the label's, in order of preference.
LABEL_WORDS = "label labels class category target synset sentiment".split()
TRUTH_WORDS = frozenset("true truth groundtruth gt actual gold".split())
# A column with such a word in its name holds a model's predictions, or facts about the sample.
NEVER_LABEL_WORDS = frozenset(
    "pred preds predict predicted prediction predictions guess guessed estimated inferred "
    "confidence conf prob probability split fold subset width height timestamp".split()
)
# A name with such a word, like `label_score`, is the label only if there is no other column.
UNLIKELY_WORDS = frozenset("score weight count source model date time".split())
ID_NAME = re.compile(r"unnamed: [0-9]+|index|idx|row|no\.?|nr\.?|#|(\w+ )?id")
CURE = "Add a header row if there is none, and call the one column of true classes `label`."

# Maps a column's position in the table to its cells.
Columns = dict[int, list[str]]


def label_column(table: Table, candidates: Columns, sample_position: int) -> int | None:
    """Return the label column's position. `sample_position` is the column of files or texts."""
    columns = {n: cells for n, cells in candidates.items() if any(cells)}
    if not table.header:
        return _only_column(table.path, columns, sample_position)
    columns = {
        n: cells
        for n, cells in columns.items()
        if not _holds_row_numbers(table.header[n], cells, comes_first=n < sample_position)
    }
    if not columns:
        return None
    words = {n: _words(table.header[n]) for n in columns}
    possible = [n for n in columns if not NEVER_LABEL_WORDS & words[n]]
    if not possible:
        names = listing((repr(table.header[n]) for n in columns), 4)
        raise InputError(f"{table.path} has no column of true classes, only {names}.\n{CURE}")
    if len(columns) == 1:
        return possible[0]
    best = _best_named({n: words[n] for n in possible if not UNLIKELY_WORDS & words[n]})
    if best and all(_agree(columns[best[0]], columns[n]) for n in best[1:]):
        return best[0]
    names = listing((repr(table.header[n]) for n in best or columns), 4)
    cause = f"{table.path} has {len(best or columns)} columns that could be the label: {names}."
    raise InputError(f"{cause}\n{CURE}")


def names_a_label(header: list[str]) -> bool:
    return any(_words(name) & {*LABEL_WORDS, *TRUTH_WORDS} for name in header)


def is_id_name(name: str) -> bool:
    """True for `index` and `image_id`, but not for `class_id`."""
    return bool(ID_NAME.fullmatch(folded(name))) and _words(name).isdisjoint(LABEL_WORDS)


def _only_column(path: Path, columns: Columns, sample_position: int) -> int | None:
    if len(columns) > 1:
        raise InputError(f"{path} has {len(columns)} columns that could be the label.\n{CURE}")
    for position, cells in columns.items():
        if position < sample_position and len(cells) > 1 and _counts_up(cells):
            cause = f"The first column of {path} could be labels, or row numbers."
            raise InputError(f"{cause}\nAdd a header row that calls it `label` or `index`.")
    return next(iter(columns), None)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d]+", folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))


def _counts_up(cells: list[str]) -> bool:
    numbers = list(map(whole_number, cells))
    return any(numbers == list(range(start, start + len(cells))) for start in (0, 1))


def _holds_row_numbers(name: str, cells: list[str], comes_first: bool) -> bool:
    """Recognize row numbers, such as pandas' and R's unnamed first column, or a database's `id`."""
    numbers = set(map(whole_number, cells))
    if None in numbers or len(numbers) < len(cells):
        return False
    if comes_first:
        return not name or is_id_name(name)
    return is_id_name(name) and _counts_up(cells)


def _best_named(words: dict[int, set[str]]) -> list[int]:
    """Return the columns whose names best suggest a label. `words` has each name's words."""
    neutral = {*LABEL_WORDS, *TRUTH_WORDS, "ground", "y", "id", "index", "idx", "name"}
    if truths := [n for n in words if TRUTH_WORDS & words[n] and words[n] <= neutral]:
        return truths
    if called_label := [n for n in words if words[n] == {"label"}]:
        return called_label
    short_first = sorted(words, key=lambda n: len(words[n]) > 1)
    ranked = list(dict.fromkeys(n for w in LABEL_WORDS for n in short_first if w in words[n]))
    # A one-word name such as `class` beats `class_difficulty`, and ties with `category`.
    if ranked and len(words[ranked[0]]) == 1:
        return [n for n in ranked if len(words[n]) == 1]
    return ranked


def _agree(first: list[str], second: list[str]) -> bool:
    """Two columns agree if they are equal, or map one to one as class indices and names do."""
    numbers = [list(map(whole_number, cells)) for cells in (first, second)]
    if None not in numbers[0] and None not in numbers[1]:
        return numbers[0] == numbers[1]
    if set(first) == set(second):
        return first == second
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))
