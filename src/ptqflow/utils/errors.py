"""The one error that users are meant to read, and helpers to word it."""

from collections.abc import Iterable


class InputError(ValueError):
    """A model, data set or setting cannot be used. The message gives the cause and the cure."""


class ExistsError(InputError, FileExistsError):
    """A file would be overwritten."""


class FaultyResultError(InputError):
    """A model that ptqflow made does not load, fails or is not finite. It is not handed out."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join items with commas, and count those past `most`."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def brief(error: BaseException | str, most: int = 300) -> str:
    """Another library's message, or a user's value, on one line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"
