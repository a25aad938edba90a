"""Fit names and values to MLflow's limits. It refuses a whole batch for one bad name."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ptqflow.utils.errors import InputError
from ptqflow.utils.files import hash_json
from ptqflow.workflow.config import Config

MAX_NAME, MAX_VALUE = 250, 6000


def check_names(config: Config) -> None:
    """Refuse experiment and registry names that MLflow would reject, before any work is done."""
    name = config.export.register
    if (name or config.tracking.enabled) and not config.tracking.experiment.strip():
        raise InputError("tracking.experiment is empty.\nGive the name of an MLflow experiment.")
    if not name:
        return
    if not name.strip() or re.search(r"[/:]|^\.$|^\.\.", name) or len(name) > MAX_NAME:
        raise InputError(
            f"export.register cannot be {name!r}: MLflow refuses that name.\n"
            f"Give one of up to {MAX_NAME} characters, with no / or : and no .. at its start."
        )
    # On Databricks the registry is Unity Catalog, unless another is named.
    registry = os.environ.get("MLFLOW_REGISTRY_URI")
    is_databricks = os.environ.get("MLFLOW_TRACKING_URI", "").partition(":")[0] == "databricks"
    is_catalog = registry.startswith(("databricks-uc", "uc:")) if registry else is_databricks
    if is_catalog and not re.fullmatch(r"[^.\s]+\.[^.\s]+\.[^.\s]+", name):
        raise InputError(
            f"export.register cannot be {name!r} in Unity Catalog.\nWrite catalog.schema.model."
        )


def flat_names(values: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten nested values under dotted names that are unique and valid in MLflow."""
    flat: dict[str, Any] = {}
    for path, value in _leaves(values):
        name = ".".join(path)
        # MLflow also rejects names that would be unsafe as relative paths.
        if name in flat or name in ("", ".") or name.startswith(".."):
            name = f"{_digest(path)}-{name}"
        flat[shortened(name)] = value
    return flat


def shortened(name: str) -> str:
    """Replace the middle of a long name by a hash. The end stays, since it names the figure."""
    if len(name) <= MAX_NAME:
        return name
    middle = f"-{_digest(name)}-"
    kept = (MAX_NAME - len(middle)) // 2
    return name[:kept] + middle + name[-kept:]


def as_text(value: Any) -> str:
    """A value as one would type it in an override, cut to MLflow's limit."""
    return (value if isinstance(value, str) else json.dumps(value))[:MAX_VALUE]


def _leaves(values: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each nested value with its cleaned keys. Keys that would collide get a hash."""
    cleaned = {key: re.sub(r"[^\w.-]", "_", str(key)) for key in values}
    uses = Counter(cleaned.values())
    for key, value in values.items():
        name = cleaned[key]
        if name != key and uses[name] > 1:
            name += f"-{_digest(key)}"
        if isinstance(value, Mapping):
            yield from (((name, *path), leaf) for path, leaf in _leaves(value))
        else:
            yield (name,), value


def _digest(content: object) -> str:
    return hash_json(content)[:8]
