"""Build a dataclass of settings from plain values, checked against its type annotations.

A few convenient forms are accepted: a choice in any letter case, a single item for a list, a NumPy
scalar or a Path. Nothing else is coerced, so "no" is not a bool and True is not a number.
"""

import contextlib
import dataclasses
import difflib
import math
import os
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import numpy as np

from ptqflow.utils.errors import InputError, brief

T = TypeVar("T")


@dataclass(frozen=True)
class Between:
    """Annotates a number with its inclusive limits."""

    low: float
    high: float = math.inf


@dataclass(frozen=True, eq=False)
class OneOf:
    """Annotates a string with its valid values, usually the keys of a registry."""

    choices: Collection[str]


Count = Annotated[int, Between(1)]


class _MismatchError(Exception):
    pass


def parse(kind: type[T], values: object, section: str = "") -> T:
    """Build the dataclass `kind` from a mapping. Raise an InputError for a wrong key or value."""
    prefix = f"{section}." if section else ""
    hints = typing.get_type_hints(kind, include_extras=True)
    if not isinstance(values, Mapping):
        cause = f"{section or 'The settings'} must be a section of keys, not {brief(repr(values))}."
        raise InputError(f"{cause}\nValid keys: {', '.join(hints)}.")
    fields = {}
    for key, value in values.items():
        if key not in hints:
            raise unknown_key(f"{prefix}{key}", list(hints))
        hint = hints[key]
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            fields[key] = parse(hint, {} if value is None else value, prefix + key)
            continue
        try:
            fields[key] = _convert(hint, value)
        except _MismatchError:
            cause = f"{prefix}{key} cannot be {brief(repr(value))}."
            raise InputError(f"{cause}\nValid values: {_in_words(hint)}.") from None
    return kind(**fields)


def unknown_key(path: str, valid: Sequence[str]) -> InputError:
    close = difflib.get_close_matches(path.rpartition(".")[2].lower(), valid, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return InputError(f"{path} is not a setting.{hint}\nValid keys: {', '.join(valid)}.")


def _convert(hint: Any, value: Any) -> Any:
    """`value` as the type `hint`. Raises _MismatchError if it does not fit."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        if isinstance(value, Mapping):
            return parse(hint, value)
    elif choices := _choices(hint):
        for choice in choices:
            if isinstance(value, str) and choice.lower() == value.strip().lower():
                return choice
    elif origin is Annotated:
        number = _convert(arguments[0], value)
        if arguments[1].low <= number <= arguments[1].high:
            return number
    elif origin in (typing.Union, types.UnionType):
        for option in arguments:
            with contextlib.suppress(_MismatchError):
                return _convert(option, value)
    elif origin is tuple and value is not None:
        items = value if isinstance(value, list | tuple | range | np.ndarray) else [value]
        return tuple(_convert(arguments[0], item) for item in items)
    elif origin is dict and isinstance(value, Mapping):
        return {_convert(arguments[0], k): _convert(arguments[1], v) for k, v in value.items()}
    elif hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif hint is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    elif hint is not float and type(value) is hint:
        return value
    raise _MismatchError


def _choices(hint: Any) -> Collection[str]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated and isinstance(arguments[1], OneOf):
        return arguments[1].choices
    return arguments if origin is Literal else ()


def _in_words(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if choices := _choices(hint):
        return ", ".join(choices)
    if origin is Annotated:
        limits = arguments[1]
        upper = f"to {limits.high:.10g}" if math.isfinite(limits.high) else "up"
        return f"{_in_words(arguments[0])} from {limits.low:g} {upper}"
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_in_words, arguments))
    if origin is tuple:
        return f"a list, each item {_in_words(arguments[0])}"
    if origin is dict:
        return "a mapping by name"
    if dataclasses.is_dataclass(hint):
        return "a mapping of keys"
    names = {bool: "true, false", int: "a whole number", float: "a number", str: "text"}
    return names.get(hint, "null")
