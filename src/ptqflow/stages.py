"""All that a project's stage scripts import. `ptqflow init` copies those, so these names stay.

A script's `main` asks by its parameters' names for sections of params.yaml, for the folders of
earlier stages, and for `out`, the folder to fill. Just those make up its cache key.
"""

from typing import Any, TypeAlias

from ptqflow.workflow.stages.stage import configure, stage
from ptqflow.workflow.stages.steps import calibrate, evaluate, export, preprocess, quantize

# A checked section of params.yaml, to hand on to a step.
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
