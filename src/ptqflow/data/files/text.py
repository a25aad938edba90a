"""Read text, JSON and YAML files, and the names and numbers that people type in them."""

import json
import re
import unicodedata
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from ptqflow.data.files.limits import MAX_LABEL_BYTES, check_bytes, refusing
from ptqflow.utils.errors import InputError, brief

NUMBER = re.compile(r"[-+]?(([0-9]+([.,][0-9]*)?|[.,][0-9]+)(e[-+]?[0-9]+)?|nan|inf)", re.I)
LINE_END = re.compile("\r+\n?|\n")


def read_text(path: Path, max_bytes: int = MAX_LABEL_BYTES) -> str:
    """Decode UTF-8, or a spreadsheet's UTF-16, and turn all line endings into line feeds."""
    with refusing(f"{path} cannot be read", "Check the path.", OSError):
        check_bytes(path, path.stat().st_size, max_bytes, "Keep only the samples in use.")
        content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        line, byte = len(LINE_END.findall(before)) + 1, error.object[error.start]
        cause = f"{path}, line {line}, is not {error.encoding.upper()}: it has the byte {byte:#x}."
        raise InputError(f'{cause}\nMend it, or save as UTF-8 ("CSV UTF-8" in Excel).') from error
    if "\0" in text:
        raise InputError(f"{path} is not a text file.\nSave it as CSV or plain text, in UTF-8.")
    # Some Windows tools end a file with Ctrl-Z.
    return LINE_END.sub("\n", text).rstrip("\x1a")


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """Return the lines that are not blank, each with its number from 1."""
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def read_json_text(path: Path) -> Any:
    return parse_json(read_text(path), str(path))


def parse_json(text: str, where: str, cure: str = "Mend that line.") -> Any:
    with refusing(f"{where} is not valid JSON", cure, json.JSONDecodeError, RecursionError):
        return json.loads(text)


def read_yaml(path: Path) -> Any:
    """Use DVC's YAML 1.2 parser, so that a file means the same to DVC and to ptqflow."""
    try:
        return YAML(typ="safe", pure=True).load(read_text(path))
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}," if mark else str(path)
        cause = getattr(error, "problem", None) or brief(error)
        raise InputError(f"{where} is not valid YAML: {cause[:120]}.\nMend that line.") from error


def folded(name: str) -> str:
    """Normalize case, spacing, underscores and Unicode form, so that names can be compared."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def whole_number(text: str) -> int | None:
    """Parse a non-negative integer. Spreadsheets may write 7 as 7.0, and NumPy as 7.0e+00."""
    if re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+0[0-9]", text.strip()):
        text = str(float(text))
    match = re.fullmatch(r"\+?([0-9]{1,40})([.,]0+)?", text.strip())
    return int(match[1]) if match else None


def is_number(text: str) -> bool:
    """Accept both 1.5 and 1,5."""
    return bool(NUMBER.fullmatch(text))


def write_yaml(path: Path, content: object) -> None:
    writer = YAML()
    writer.width = 2**16  # Long values stay on one line.
    with path.open("w", encoding="utf-8", newline="\n") as file:
        writer.dump(content, file)
