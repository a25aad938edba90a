"""Running graphs: a model and samples go in, and its outputs or inner tensors come out.

Only this package imports ONNX Runtime. Read `session.py` first, then `observe.py`.
"""

import os

# ONNX Runtime reads this as it loads, and otherwise reports usage to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
