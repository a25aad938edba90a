"""Text files as editors and spreadsheets save them."""

import codecs
import csv
import io
import json
import re
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from bs4 import UnicodeDammit
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from ptqflow.base.errors import InputError, brief
from ptqflow.data.folders import JSON_LINES_SUFFIXES
from ptqflow.data.limits import MOST_KEYS, MOST_LABEL_BYTES, check_bytes

DELIMITERS = "\t;,|"
# UnicodeDammit takes an empty result for a failure.
EMPTY_FILES = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class Row(NamedTuple):
    line: int
    # Text, but for the other values of JSON Lines.
    cells: list[Any]


def read_text(path: Path, most_bytes: int = MOST_LABEL_BYTES) -> str:
    """By its byte order mark, or as UTF-8, or as Windows-1252. Every line ends in a line feed."""
    try:
        check_bytes(path, path.stat().st_size, most_bytes, "Keep only the samples in use.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.\nCheck the path.") from error
    if content in EMPTY_FILES:
        return ""
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise InputError(f"{path} is not a text file.\nSave it as CSV or plain text, in UTF-8.")
    return re.sub("\r+\n?", "\n", text).rstrip("\x1a")


def read_json_text(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {brief(error)}\nMend that line.") from error


def read_json_lines(path: Path, most_bytes: int = MOST_LABEL_BYTES) -> tuple[list[str], list[Row]]:
    """The keys of all its objects, and each one's values. A bare string is a `text`."""
    records = {}
    for number, line in enumerate(read_text(path, most_bytes).split("\n"), 1):
        try:
            if line.strip():
                value = json.loads(line)
                records[number] = value if isinstance(value, dict) else {"text": value}
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(
                f"{path}, line {number}, is not valid JSON: {brief(error, 80)}.\n"
                "Write one whole object on each line."
            ) from error
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    if len(keys) > MOST_KEYS:
        raise InputError(f"{path} has over {MOST_KEYS} keys.\nKeep the same few on each line.")
    return keys, [Row(number, list(map(record.get, keys))) for number, record in records.items()]


def read_yaml(path: Path) -> Any:
    """By YAML 1.2 and with DVC's parser, so that a file means the same to both."""
    try:
        return YAML(typ="safe", pure=True).load(read_text(path))
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}," if mark else str(path)
        cause = getattr(error, "problem", None) or brief(error)
        raise InputError(f"{where} is not valid YAML: {cause[:120]}.\nMend that line.") from error


def read_rows(path: Path) -> list[Row]:
    """The non-empty rows, split at the delimiter that most lines have, if any does."""
    if path.suffix.lower() in JSON_LINES_SUFFIXES:
        keys, records = read_json_lines(path)
        texts = (Row(n, ["" if v is None else str(v) for v in values]) for n, values in records)
        return [Row(0, keys), *texts] if keys else []
    text = read_text(path)
    lines = [line for line in text.split("\n") if line.strip()]
    counts = {mark: sum(mark in line for line in lines) for mark in DELIMITERS}
    delimiter = max(counts, key=counts.__getitem__)
    if counts[delimiter] * 2 <= len(lines):
        delimiter = "\0"
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.\nCheck its quotes.") from error
    return [row for row in rows if any(row.cells) and not row.cells[0].startswith(("# ", "sep="))]


def folded(name: str) -> str:
    """A name without the differences of letter case, spacing and accents' encoding."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def whole_number(text: str) -> int | None:
    """Spreadsheets may write 7 as 7.0."""
    match = re.fullmatch(r"\+?([0-9]{1,40})([.,]0+)?", text.strip())
    return int(match[1]) if match else None


def write_yaml(path: Path, content: object) -> None:
    writer = YAML()
    writer.width = 2**16
    with path.open("w", encoding="utf-8", newline="\n") as file:
        writer.dump(content, file)
