"""Everything that runs a graph. ONNX Runtime sessions are made here alone."""

import os

# ONNX Runtime reads this as it loads, and otherwise reports usage to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
