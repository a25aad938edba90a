"""Find the templates of a project, and recognize stage scripts that need `ptqflow upgrade`."""

import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
# Every stage script of release 0.1.0 has this import. Later scripts import only `ptqflow.stages`.
OLD_IMPORT = b"from ptqflow.workflow.stages import "


def pipeline_files() -> Path:
    """The folder of the templates: inside an installed wheel, or at the top of a checkout."""
    shipped = PACKAGE / "pipeline"
    return shipped if shipped.is_dir() else PACKAGE.parent.parent


def exit_if_old_script(name: str) -> None:
    """Exit with advice if the file `name` is a 0.1.0 stage script, whose imports would fail."""
    script = Path(name)
    is_stage = script.is_file() and script.absolute().parent.name == "stages"
    if is_stage and OLD_IMPORT in script.read_bytes():
        sys.exit(
            f"error: {name} is from an older ptqflow, and imports modules that no longer exist.\n"
            "Run `ptqflow upgrade`. In a script of your own, import only ptqflow.stages."
        )
