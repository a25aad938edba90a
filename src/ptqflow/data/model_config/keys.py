"""Refuse the keys of a model's files that ptqflow does not follow."""

from collections.abc import Container, Mapping
from typing import Any

from ptqflow.utils.errors import InputError, listing

CURE = "Give arrays that the model's own library has prepared. If the key has no effect, remove it."


def unsupported(file: str, key: str, value: Any, cure: str = CURE) -> InputError:
    return InputError(
        f"The model's {file} sets {key} to {value!r:.80}, which ptqflow cannot follow.\n{cure}"
    )


def refuse_unknown(file: str, settings: Mapping[str, Any], known: Container[str]) -> None:
    """A key that is null or empty asks for nothing."""
    is_set = (key for key, value in settings.items() if value not in (None, {}, []))
    if unknown := [key for key in is_set if key not in known]:
        raise InputError(
            f"The model's {file} sets {listing(unknown, 8)}, which ptqflow cannot follow.\n{CURE}"
        )


def typed(file: str, settings: Mapping[str, Any], key: str, kind: Any, default: Any = None) -> Any:
    """The key's value, which must be of that type, or the default if it is null or absent."""
    if (value := settings.get(key)) is None:
        return default
    if not isinstance(value, kind):
        raise unsupported(file, key, value, "Copy the file from the model's repository.")
    return value
