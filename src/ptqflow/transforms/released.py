"""Normalize a model as an earlier release did, so that the plans it stored still load.

A plan holds no graph, only the fingerprint of the normalized and rescaled float model, so that
model must be rebuilt bit for bit. tests/released checks this for each earlier order of the passes.
Releases have only added passes so far, so each earlier order is still a function in `normalize.py`.

- Before you change what a pass produces, copy the old code here, for the old orders to call.
- Before you change a released `normalize`, copy it here and add it to `RELEASED_ORDERS`, with the
  value of `core.plan.CURRENT_PASSES` as its key. Then give that constant a new value.
"""

import onnx_ir as ir

from ptqflow.transforms.normalize import adapt_to_runtime, expose_layers, fold, normalize, simplify
from ptqflow.transforms.rescale import Rescale, replay

# Plans of releases 0.1.0 and 0.2.0 do not name their pass order, so each is tried, newest first.
RELEASED_ORDERS = {"v4": expose_layers, "v3": simplify, "v2": adapt_to_runtime, "v1": fold}


def rebuild(original: ir.Model, passes: str | None, rescales: list[Rescale]) -> ir.Model:
    """Return the float model that a plan with these passes and rescales was made for."""
    model = RELEASED_ORDERS.get(passes or "", normalize)(original)
    replay(model, rescales)
    return model
