"""Remove absolute paths and the host name from settings, figures and files that get shared."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ptqflow.utils.errors import InputError
from ptqflow.utils.files import read_json
from ptqflow.utils.paths import short_path, without_paths

# These settings hold names of tensors or nodes. Those often start with a slash, but are not paths.
NAME_SETTINGS = re.compile(r"(?:^|\.)(?:pin|states|include|exclude|operators)(?:\.|$)")
# Hugging Face configs record local paths under keys such as `_name_or_path` and `tokenizer_file`.
PATH_KEY = re.compile(r"(?:path|file|dir)$")


def public_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Shorten the paths in settings, whose keys may be dotted or nested."""
    public = dict(values)
    for key, value in values.items():
        if isinstance(value, Mapping | str) and not NAME_SETTINGS.search(key):
            public[key] = short_path(value) if isinstance(value, str) else public_settings(value)
    return public


def public_figures(values: Mapping[str, Any]) -> dict[str, Any]:
    public = {key: value for key, value in values.items() if key != "host"}
    if refusal := public.get("runtime", {}).get("refusal"):
        public["runtime"] = public["runtime"] | {"refusal": without_paths(refusal)}
    return public


def public_evaluation(evaluation: Mapping[str, Any]) -> dict[str, Any]:
    """Remove private paths and the host name from the content of evaluation.json or a manifest."""
    cleaners = {"parameters": public_settings, "metrics": public_figures}
    return {k: cleaners[k](part) if k in cleaners else part for k, part in evaluation.items()}


def clean_model_config(path: Path) -> None:
    """Shorten the paths in a JSON file, in place. A file with no path in it keeps its bytes."""

    def public(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: public(entry, name) for name, entry in value.items()}
        return short_path(value) if isinstance(value, str) and PATH_KEY.search(key) else value

    try:
        content = read_json(path)
    except InputError:
        return  # Not JSON, such as a list of tokens.
    if (cleaned := public(content)) != content:
        path.write_text(json.dumps(cleaned, indent=2) + "\n", encoding="utf-8", newline="\n")
