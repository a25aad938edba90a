"""Read the keys of a model's config files, and refuse those that ptqflow cannot follow."""

from collections.abc import Container, Mapping
from typing import Any

from ptqflow.utils.errors import InputError, listing

CURE = "Give arrays that the model's own library has prepared. If the key has no effect, remove it."
NAME_A_RECIPE = "Name a recipe or write one, or give arrays or a preprocess.function."


class UnsupportedError(InputError):
    """A config file asks for something that ptqflow cannot reproduce."""


def unsupported(file: str, key: str, value: Any, cure: str = CURE, when: str = "") -> InputError:
    cause = f"The model's {file} sets {key} to {value!r:.80}, which ptqflow cannot follow {when}"
    return UnsupportedError(f"{cause.strip()}.\n{cure}")


def refuse_unknown(file: str, settings: Mapping[str, Any], known: Container[str]) -> None:
    """Refuse keys outside `known`, unless their value is null or empty."""
    is_set = (key for key, value in settings.items() if value not in (None, {}, []))
    if unknown := [key for key in is_set if key not in known]:
        raise InputError(
            f"The model's {file} sets {listing(unknown, 8)}, which ptqflow cannot follow.\n{CURE}"
        )


def typed(file: str, settings: Mapping[str, Any], key: str, kind: Any, default: Any = None) -> Any:
    """Return a key's value if it has the right type, or the default if it is null or missing."""
    if (value := settings.get(key)) is None:
        return default
    if not isinstance(value, kind):
        raise unsupported(file, key, value, "Copy the file from the model's repository.")
    return value
