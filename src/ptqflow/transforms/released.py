"""Normalize a model as an earlier release did, so that the plans it stored still load.

A stored plan holds no graph, only a hash of the normalized and rescaled float model. To load the
plan, that model must be rebuilt bit for bit, which tests/released checks.

`RELEASED_ORDERS` maps each earlier version of the passes to a function that runs that version.
Those functions are still in `normalize.py`, since releases have so far only added passes.

- Before you change what a pass produces, copy its code here, for the earlier versions to call.
- Before you change a released `normalize`, copy it here and add it to `RELEASED_ORDERS`, with the
  value of `core.plan.CURRENT_PASSES` as its key. Then give that constant a new value.
"""

import onnx_ir as ir

from ptqflow.transforms.normalize import adapt_to_runtime, expose_layers, fold, normalize, simplify
from ptqflow.transforms.rescale import Rescale, replay

# Newest first. Plans of releases 0.1.0 and 0.2.0 name no version, so loading tries these in order.
RELEASED_ORDERS = {"v4": expose_layers, "v3": simplify, "v2": adapt_to_runtime, "v1": fold}


def rebuild(original: ir.Model, passes: str | None, rescales: list[Rescale]) -> ir.Model:
    """Return the float model that a plan with these passes and rescales was made for."""
    model = RELEASED_ORDERS.get(passes or "", normalize)(original)
    replay(model, rescales)
    return model
