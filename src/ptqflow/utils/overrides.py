"""Write settings as command-line overrides, for Hydra and for `dvc exp run -S`."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

# Text that Hydra reads as a string without quotes.
UNQUOTED = re.compile(r"(?ai)(?!(true|false|null|inf|nan)$)[a-z_/][a-z0-9_./-]*")


def override_value(value: Any) -> str:
    """`value` in the grammar of Hydra's overrides, which DVC's -S shares."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{k}:{override_value(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(override_value, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    # Escape each quote. Double a backslash only before a quote or at the end of the value, since
    # Hydra reads all other backslashes literally.
    quoted = re.sub(r'(\\*)("|\Z)', lambda m: 2 * m[1] + "\\" * len(m[2]) + m[2], value)
    return value if UNQUOTED.fullmatch(value) else f'"{quoted}"'


def experiment_command(changes: Mapping[str, Any]) -> str:
    overrides = (f"{key}={override_value(escaped(value))}" for key, value in changes.items())
    return " ".join(["dvc exp run", *(f"-S {shlex.quote(override)}" for override in overrides)])


def escaped(value: Any) -> Any:
    """Escape each ${ in `value`, which OmegaConf would otherwise resolve as an interpolation."""
    return _with_backslashes(value, lambda run: 2 * run + "\\")


def unescaped(value: Any) -> Any:
    """Undo `escaped`. A ${...} that was never escaped stays as it is."""
    return _with_backslashes(value, lambda run: run[: len(run) // 2])


def _with_backslashes(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to the backslashes in front of each ${, in every nested string."""
    if isinstance(value, Mapping):
        return {key: _with_backslashes(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_backslashes(item, change) for item in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda match: change(match[1]) + "${", value)
    return value
