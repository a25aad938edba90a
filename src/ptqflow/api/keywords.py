"""One flat set of keywords, checked and sorted into the engine's options."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from ptqflow.utils.errors import InputError
from ptqflow.utils.options import parse, unknown_key


def sort_options(options: dict[str, Any], *kinds: Any) -> list[Any]:
    """One dataclass of each kind."""
    keys = [[field.name for field in dataclasses.fields(kind)] for kind in kinds]
    valid = list(itertools.chain(*keys))
    for key in options:
        if key not in valid:
            raise unknown_key(key, valid)
    if isinstance(options.get("labels"), list | tuple | np.ndarray):
        raise InputError(
            "labels names a file, and cannot hold the labels themselves.\n"
            "Give the samples as (input, label) pairs instead."
        )
    return [
        parse(kind, {key: options[key] for key in own if key in options})
        for kind, own in zip(kinds, keys, strict=True)
    ]
