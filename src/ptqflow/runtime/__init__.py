"""Running graphs: a model and samples go in, and its outputs or inner tensors come out.

Only this package imports ONNX Runtime. Read `session.py` first, then `observe.py`.
"""

import os

# Stop ONNX Runtime from reporting usage to Microsoft. This must be set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
