"""Start a script under Hydra, with params.yaml and the command line's overrides as a Config."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from ptqflow.base.console import console
from ptqflow.data.text import read_yaml
from ptqflow.workflow.config import Config, build_config, check_key, flatten
from ptqflow.workflow.params import read_params
from ptqflow.workflow.sweep import Folders, Sweep

log = logging.getLogger(__name__)

# The parts of an override that are Hydra's to judge.
NOT_SETTINGS = ("-", "hydra", "sweep")


def launch(
    run: Callable[[Config], None], root: Path, run_point: Callable[[Config], Folders] | None = None
) -> Sweep:
    """`root` is the project's folder, which paths in the settings start from."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    sweep = Sweep.new(root)

    def job(composed: DictConfig) -> float | None:
        """A launcher may run this in another process, or on another machine."""
        values: Any = OmegaConf.to_container(composed)
        context = HydraConfig.get()
        # To Hydra, `recipe=NAME` chooses from the group conf/recipe.
        if chosen := context.runtime.choices.get("recipe"):
            values["recipe"] = chosen
        with console(), contextlib.chdir(root):
            if run_point is None or context.mode != RunMode.MULTIRUN:
                run(build_config(values, root / "conf/recipe"))
                return None
            if "optuna" in context.sweeper._target_ and not values["data"]["tuning"]:
                log.warning("The score is on samples that were fitted to. Set data.tuning.")
            return sweep.run_point(context.job.num, values, list(context.overrides.task), run_point)

    with console(), contextlib.chdir(root):
        for argument in sys.argv[1:]:
            key, equals, _ = argument.lstrip("+~").partition("=")
            if equals and not key.startswith(NOT_SETTINGS):
                check_key(key)
        own = {"hydra": {"sweep": {"dir": str(sweep.folder)}}}
        ConfigStore.instance().store(name="params", node=read_params(root) | own)
        overlay = flatten(read_yaml(root / "conf/config.yaml") or {})
        if shadowing := [key for key in overlay if not key.startswith(("hydra.", "defaults"))]:
            log.warning("conf/config.yaml overrides params.yaml for %s.", ", ".join(shadowing))
        hydra.main(str(root / "conf"), "config", version_base="1.3")(job)()
    return sweep
