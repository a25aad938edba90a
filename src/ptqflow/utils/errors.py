"""The errors that users are meant to read, and helpers for their messages."""

from collections.abc import Iterable


class InputError(ValueError):
    """A model, data set or setting cannot be used. The message says why, and what to do."""


class ExistsError(InputError, FileExistsError):
    """A file would be overwritten."""


class FaultyResultError(InputError):
    """A model that ptqflow made fails to load or run, or gives NaN or infinity."""


def listing(items: Iterable[object], max_items: int = 8) -> str:
    """Join the first items with commas, and say how many more there are."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - max_items} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + rest


def brief(error: BaseException | str, max_length: int = 300) -> str:
    """Put a message or a value on one line, and cut out its middle if it is too long."""
    text = " ".join(str(error).split()) or type(error).__name__
    half = max_length // 2
    return text if len(text) <= max_length else f"{text[:half]} ... {text[-half:]}"
