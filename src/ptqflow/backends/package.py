"""A quantized model in a target's own file format, for a target that does not ship ONNX."""

from pathlib import Path
from typing import Any, Protocol

from ptqflow.data.images.scaling import Scaling
from ptqflow.data.samples import Arrays
from ptqflow.runtime.session import Feed


class Package(Protocol):
    """The file's bytes, with the runtime that runs them here. Its input sizes are fixed."""

    content: bytes
    # The runtime's "name" and "version", and the steps "left_out" of the file, for metrics.json.
    facts: dict[str, Any]

    def run(self, feed: Feed, name: str = "") -> Arrays:
        """Take the ONNX model's inputs, and give its outputs."""

    def invoke(self) -> None:
        """Run the file alone once more, on the last inputs. This is what is timed."""

    def save(self, path: Path, scaling: Scaling | None) -> str:
        """Write the file and its `Backend.companions`. Return the instructions for using it."""
