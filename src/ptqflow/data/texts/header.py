"""Find the header of a CSV or TSV of texts.

This is harder than in other tables, because a title, a header and a text are all just words.
"""

from ptqflow.data.files.tables import HEADER_SEARCH_ROWS, Row
from ptqflow.data.files.text import folded, is_number
from ptqflow.data.labels.columns import LABEL_WORDS

# Names of the column of texts, and of the two columns of a pair, in order of preference.
TEXT_NAMES = """text sentence review content comment tweet message document passage phrase
utterance body query question input prompt""".split()
PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("sentence 1", "sentence 2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "context"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
    ("text", "text pair"),
    ("text a", "text b"),
    ("text1", "text2"),
)
KNOWN_NAMES = {*TEXT_NAMES, *sum(PAIR_NAMES, ()), *LABEL_WORDS}
# The other names may as well be a title ("Review") or a class ("question").
UNMISTAKABLE_NAMES = {"text", "sentence"}
# A cell with more words is a text, not a column's name.
MAX_NAME_WORDS = 3


def find_named_header(rows: list[Row], is_delimited: bool) -> Row | None:
    """Return the row near the top that has known column names, such as `text` and `label`."""
    names = [[folded(cell) for cell in row.cells] for row in rows]
    searched = range(min(len(rows), HEADER_SEARCH_ROWS))
    candidates = [n for n in searched if _could_be_header(names, n)]
    if is_delimited:
        # A single word above a table of several columns is its title.
        candidates = [n for n in candidates if _filled(names[n]) > 1] or candidates
    if certain := [n for n in candidates if _is_unmistakable(names[n])]:
        return rows[certain[0]]
    # Of two doubtful rows, the upper one is the title.
    return rows[candidates[-1]] if candidates else None


def first_row_of_numbers(rows: list[Row]) -> int:
    """Return where a column of numbers starts below a header in unknown words, or else 0."""
    for position in range(len(rows[-1].cells) if rows else 0):
        cells = [row.cells[position] if position < len(row.cells) else "" for row in rows]
        start = sum(not is_number(cell) for cell in cells)
        is_near_top = 0 < start < min(HEADER_SEARCH_ROWS, len(rows))
        # An empty cell is a missing label, unless it stands above pandas' row numbers.
        is_header = is_near_top and (cells[start - 1] or position == 0)
        if is_header and all(map(is_number, cells[start:])):
            return start
    return 0


def _could_be_header(rows: list[list[str]], index: int) -> bool:
    cells = rows[index]
    known = KNOWN_NAMES.intersection(cells)
    if not known or any(len(cell.split()) > MAX_NAME_WORDS for cell in cells):
        return False
    if len(known) > 1:
        return True
    name = known.pop()
    if _filled(cells) == 1:
        if name in LABEL_WORDS:
            return False  # Labels alone are not a table of texts, so this is a title.
    elif any(name in row for row in rows if _filled(row) > 1 and row != cells):
        return False  # A word that other rows repeat is a class.
    if name in UNMISTAKABLE_NAMES:
        return True
    # One full row above may be a title. More than that are data, and so is a row with a number.
    full_rows_above = sum(_filled(row) >= _filled(cells) for row in rows[:index])
    return full_rows_above <= 1 and not any(map(is_number, cells))


def _is_unmistakable(cells: list[str]) -> bool:
    return len(KNOWN_NAMES.intersection(cells)) > 1 or not UNMISTAKABLE_NAMES.isdisjoint(cells)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))
