"""Start a script under Hydra, with params.yaml and the command line's overrides as a Config."""

import contextlib
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from ptqflow.base.console import console
from ptqflow.base.errors import InputError
from ptqflow.base.options import unknown_key
from ptqflow.data.text import read_yaml
from ptqflow.workflow.config import Config, build_config, check_key, default_values, flatten

log = logging.getLogger(__name__)


def launch(run: Callable[[Config], None], root: Path) -> None:
    """`root` is the project's folder, which paths in the settings start from."""
    with console(), contextlib.chdir(root):
        for argument in sys.argv[1:]:
            key, equals, _ = argument.lstrip("+~").partition("=")
            if equals and not key.startswith(("-", "hydra")):
                check_key(key)
        ConfigStore.instance().store(name="params", node=_read_params(root / "params.yaml"))
        overlay = flatten(read_yaml(root / "conf/config.yaml") or {})
        if shadowing := [key for key in overlay if not key.startswith(("hydra.", "defaults"))]:
            log.warning("conf/config.yaml overrides params.yaml for %s.", ", ".join(shadowing))

        def job(composed: DictConfig) -> None:
            values: Any = OmegaConf.to_container(composed)
            # To Hydra, `recipe=NAME` chooses from the group conf/recipe.
            if chosen := HydraConfig.get().runtime.choices.get("recipe"):
                values["recipe"] = chosen
            with console():
                run(build_config(values, root / "conf/recipe"))

        hydra.main(str(root / "conf"), "config", version_base="1.3")(job)()


def _read_params(path: Path) -> dict[str, Any]:
    """The file over the defaults, so that one from an older release lacks no key."""
    values, given = default_values(), read_yaml(path) or {}
    if not isinstance(given, dict):
        raise InputError(f"{path} holds no keys.\nValid keys: {', '.join(values)}.")
    for key, value in given.items():
        if key not in values:
            raise unknown_key(str(key), list(values))
        is_section = isinstance(values[key], dict) and isinstance(value, dict | None)
        values[key] = values[key] | (value or {}) if is_section else value
    return values
