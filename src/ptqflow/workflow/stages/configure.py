"""The first stage: check the settings, and write down what each later stage depends on.

DVC compares that file, build/settings.json, to decide which stages to run.
"""

from pathlib import Path

from ptqflow.export.bundle import has_another_password
from ptqflow.utils.files import write_json
from ptqflow.workflow.config import Config
from ptqflow.workflow.dvc_context import dvc_stage
from ptqflow.workflow.layout import OUTPUTS, OUTS, RECORD, SETTINGS
from ptqflow.workflow.results import stale, user_files
from ptqflow.workflow.stages.launch import launch
from ptqflow.workflow.stages.push_flags import update_push_flags
from ptqflow.workflow.stages.stage import load_stage
from ptqflow.workflow.stages.user_stages import run_user_stages
from ptqflow.workflow.tracking.names import check_names


def configure(root: Path) -> None:
    """Check the settings of the project in `root`, and write down what each stage depends on."""
    launch(_write_settings, root)


def _write_settings(config: Config) -> None:
    under_dvc = dvc_stage() == "configure"
    if under_dvc:
        # This comes first, so that the weights stay private even if a later check fails.
        update_push_flags(config)
        # DVC deletes a stage's folder before it runs the stage.
        for folder in OUTS.values():
            user_files.move_out(folder)
    config.export.password()  # Raises if the password is needed and missing.
    check_names(config)
    if under_dvc:
        run_user_stages(config)
    stages = {name: load_stage(name) for name in OUTPUTS}
    settings = {name: stage.dvc_key(config) for name, stage in stages.items()}
    if has_another_password(OUTS["export"], config.export):
        # Not even a hash of the password may be stored. Deleting a file makes DVC export again.
        (OUTS["export"] / RECORD).unlink(missing_ok=True)
    if under_dvc:
        identities = {name: stage.identity(config).content for name, stage in stages.items()}
        stale.mark_outdated(identities)
    write_json(SETTINGS, settings)
