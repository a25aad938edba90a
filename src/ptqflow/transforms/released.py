"""The pass orders of earlier releases, which their stored plans still need.

A plan holds no graph, only the fingerprint of the normalized and rescaled float model. Recovering
the plan must rebuild that model bit for bit, and tests/released pins the result of each order.
Each order only added steps around the one before it, so each is still a stage of `normalize.py`.

- Before a pass or a stage changes its output, copy it into this file and use the copy here.
- Before changing `normalize` itself after a release, list its copy here under the name in
  `core.plan.CURRENT_PASSES`, and give that constant a new name.
"""

import onnx_ir as ir

from ptqflow.transforms.normalize import adapt_to_runtime, expose_layers, fold, normalize, simplify
from ptqflow.transforms.rescale import Entry, replay

# Newest first. Plans of releases 0.1.0 and 0.2.0 do not say which of these made them.
RELEASED_ORDERS = {"v4": expose_layers, "v3": simplify, "v2": adapt_to_runtime, "v1": fold}


def rebuild(original: ir.Model, passes: str | None, rescales: list[Entry]) -> ir.Model:
    """Return the float model that a plan with these passes and rescales was made for."""
    model = RELEASED_ORDERS.get(passes or "", normalize)(original)
    replay(model, rescales)
    return model
