"""Sixteen real models, quantized with the defaults and compared with reference figures."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
