"""Whisper's prompt: the tokens that tell its decoder the language and the task."""

from collections.abc import Callable

import numpy as np

from ptqflow.folders.runners.rules import FILE, Rules
from ptqflow.utils.errors import InputError, listing


def whisper_prompt(rules: Rules, first_logits: Callable[[], np.ndarray]) -> list[int]:
    """Return what follows the start token. `first_logits` runs the decoder on that token alone."""
    languages, tasks = rules.get("lang_to_id", dict, {}), rules.get("task_to_id", dict, {})
    language, task = rules.options.language or rules.get("language", str), rules.get("task", str)
    tokens: list[int | None]
    if language or task:
        tokens = [_id_of(language, languages), _id_of(task or "transcribe", tasks)]
    else:
        # Older configs list the prompt's tokens by position, with null for a detected language.
        tokens = [token for _, token in rules.get("forced_decoder_ids", list, [])] or [None]
    if tokens[0] is None and languages:
        ids = list(languages.values())
        tokens[0] = ids[first_logits()[ids].argmax()]
    if (no_timestamps := rules.get("no_timestamps_token_id", int)) != tokens[-1]:
        tokens.append(no_timestamps)
    return [token for token in tokens if token is not None]


def _id_of(name: str | None, ids: dict[str, int]) -> int | None:
    by_name = {key.strip("<|>"): token for key, token in ids.items()}
    if name and name.lower().strip("<|>") not in by_name:
        cure = f"Valid values: {listing(by_name, 120)}." if ids else "Leave the language unset."
        raise InputError(f"Whisper's {FILE} has no token for {name!r}.\n{cure}")
    return by_name[name.lower().strip("<|>")] if name else None
