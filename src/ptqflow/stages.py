"""The stable interface for a project's stage scripts.

The parameters of a script's `main` name what it needs: sections of params.yaml, the folders of
earlier stages, and `out`, the folder to fill. Only those make up its cache key.
"""

from typing import Any, TypeAlias

from ptqflow.workflow.stages.configure import configure
from ptqflow.workflow.stages.stage import stage
from ptqflow.workflow.stages.steps import calibrate, evaluate, export, preprocess, quantize

# A checked section of params.yaml, which a script passes on to the functions here.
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
