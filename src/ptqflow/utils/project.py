"""Where the pipeline's own files are: inside an installed wheel, or at the top of a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent


def pipeline_files() -> Path:
    shipped = PACKAGE / "pipeline"
    return shipped if shipped.is_dir() else PACKAGE.parent.parent
