"""The stable interface for a project's stage scripts.

The parameters of a script's `main` name what it needs: sections of params.yaml, the folders of
earlier stages, and `out`, the folder to fill. A setting that `main` does not name is not part of
the stage's cache key, so changing it does not run the stage again.
"""

from typing import Any, TypeAlias

from ptqflow.workflow.stages.configure import configure
from ptqflow.workflow.stages.stage import stage
from ptqflow.workflow.stages.steps import calibrate, evaluate, export, preprocess, quantize

# A validated section of params.yaml, which a script passes on to the functions here.
Section: TypeAlias = Any

__all__ = [
    "Section",
    "calibrate",
    "configure",
    "evaluate",
    "export",
    "preprocess",
    "quantize",
    "stage",
]
