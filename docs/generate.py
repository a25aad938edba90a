"""Write docs/reference/settings.md and commands.md. Run it as `python docs/generate.py`.

A setting's description is its comment in params.yaml: the lines right above the key, and the rest
of its own line. Its default and valid values come from its dataclass field.
"""

import argparse
import dataclasses
import json
import math
import re
import typing
from pathlib import Path
from typing import Any, Literal

from ptqflow.cli.commands import build_parser
from ptqflow.data.recipe import Recipe
from ptqflow.tasks.registry import TASKS
from ptqflow.utils.options import Between, OneOf
from ptqflow.workflow.config import Config, PreprocessOptions

ROOT = Path(__file__).resolve().parent.parent
# A comment may end in the valid values, for readers of params.yaml. A test keeps them true.
CHOICES = re.compile(r" ?\((\S+(?: \| \S+)+)\)$")
SETTINGS_INTRO = """\
<!-- Generated from params.yaml by docs/generate.py. -->
# Settings

Edit `params.yaml`, or pass `-S quantize.method=entropy` to `dvc exp run` or `ptqflow quantize`.
A wrong key or value stops the run before any work. Write `none`, never `no` or `off`.
On a command line, quote paths with spaces twice: `'model.path="my models/a.onnx"'`.
"""
COMMANDS_INTRO = """\
<!-- Generated from the argument parser by docs/generate.py. -->
# Commands

`ptqflow --version` prints the release, and `ptqflow COMMAND --help` prints the help below.
"""


def read_comments() -> dict[str, str]:
    """The comment of each section and each dotted key, in the order of params.yaml."""
    comments, above, section = {}, [], ""
    for line in (ROOT / "params.yaml").read_text(encoding="utf-8").splitlines():
        code, _, comment = line.partition("# ")
        if name := code.strip().partition(":")[0]:
            key = f"{section}.{name}" if code.startswith(" ") else (section := name)
            comments[key] = " ".join([*above, comment]).strip()
        above = [*above, comment] if comment and not name else []
    return comments


def description(comment: str) -> str:
    return CHOICES.sub("", comment)


def settings() -> dict[str, tuple[Any, Any]]:
    """The type and the default of each dotted key."""
    table = {}
    for name, (hint, default) in _fields(Config).items():
        if not dataclasses.is_dataclass(hint):
            table[name] = hint, default
            continue
        fields = _fields(hint)
        if hint is PreprocessOptions:
            fields = _fields(Recipe) | {"function": fields["function"]}
        table |= {f"{name}.{key}": field for key, field in fields.items()}
    # A recipe cannot name the tasks in its type, since they are defined in a package above it.
    table["preprocess.task"] = OneOf(TASKS), None
    return table


def _fields(kind: type) -> dict[str, tuple[Any, Any]]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return {name: (hint, getattr(kind(), name)) for name, hint in hints.items()}


def valid_values(hint: Any) -> list[str]:
    """The choices and numeric limits anywhere in a type."""
    if isinstance(hint, OneOf):
        return list(hint.choices)
    if isinstance(hint, Between):
        low, high = f"{hint.low:.10g}", f"{hint.high:.10g}"
        return [f"{low}..{high}" if math.isfinite(hint.high) else f"≥{low}"]
    if typing.get_origin(hint) is Literal:
        return list(typing.get_args(hint))
    return [value for part in typing.get_args(hint) for value in valid_values(part)]


def settings_page() -> str:
    comments, table = read_comments(), settings()
    rows: dict[str, list[str]] = {"Top level": []}
    for key in (key for key in comments if key in table):
        hint, default = table[key]
        section, _, name = key.rpartition(".")
        shown = default if isinstance(default, str) else json.dumps(default)
        cells = f"`{name}`", shown, ", ".join(valid_values(hint)), description(comments[key])
        rows.setdefault(section or "Top level", []).append(_row(*cells))
    lines = [SETTINGS_INTRO]
    for section, section_rows in rows.items():
        lines.append(f"## {section}\n")
        if intro := comments.get(section):
            lines.append(f"{intro}\n")
        lines += [*_header("Key", "Default", "Values", "Description"), *section_rows, ""]
    return "\n".join(lines)


def commands_page() -> str:
    # argparse has no public way to list what a parser holds.
    actions = build_parser()._actions
    (commands,) = (action for action in actions if isinstance(action, argparse._SubParsersAction))
    lines = [COMMANDS_INTRO]
    for name, parser in commands.choices.items():
        arguments = [action for action in parser._actions if action.dest != "help"]
        usage = [f"ptqflow {name}"]
        for action in arguments:
            if action.required:
                usage.append(" ".join([*action.option_strings[:1], action.metavar]))
            elif not action.option_strings:
                usage.append(f"[{action.metavar}]")
        summary = parser.description[0].upper() + parser.description[1:]
        lines += [f"## {name}\n", f"`{' '.join(usage)}`\n", f"{summary}.\n"]
        if arguments:
            rows = (_row(f"`{_spelling(action)}`", action.help) for action in arguments)
            lines += [*_header("Argument", "Description"), *rows, ""]
    return "\n".join(lines)


def _spelling(action: argparse.Action) -> str:
    value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
    return f"{', '.join(action.option_strings)} {value}".strip()


def _header(*titles: str) -> list[str]:
    return [_row(*titles), _row(*["---"] * len(titles))]


def _row(*cells: str) -> str:
    return f"|{'|'.join(cells)}|"


PAGES = {"settings.md": settings_page, "commands.md": commands_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (ROOT / "docs/reference" / name).write_text(page(), encoding="utf-8")
