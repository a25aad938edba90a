"""Settings as one types them on a command line."""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

WORD = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z_/][a-z0-9_./-]*", re.IGNORECASE | re.ASCII)


def override_value(value: Any) -> str:
    """In the grammar of Hydra's overrides, which DVC's -S shares."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{k}:{override_value(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(override_value, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    # Backslashes count only in front of a quote.
    escaped = re.sub(r'(\\*)("|\Z)', lambda m: 2 * m[1] + "\\" * len(m[2]) + m[2], value)
    return value if WORD.fullmatch(value) else f'"{escaped}"'


def experiment_command(changes: Mapping[str, Any]) -> str:
    flags = (f"-S {shlex.quote(f'{key}={override_value(v)}')}" for key, v in changes.items())
    return " ".join(["dvc exp run", *flags])
