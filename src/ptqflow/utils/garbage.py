"""Make Python's garbage collector run less often, since each run walks every graph in memory."""

import contextlib
import gc
from collections.abc import Iterator

# About as many Python objects as a large ONNX graph has, so a temporary copy of a graph is usually
# freed before it triggers a collection.
OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Raise the collector's threshold during the block. A nested call changes nothing."""
    thresholds = gc.get_threshold()
    is_raised = 0 < thresholds[0] < OBJECTS_BETWEEN_COLLECTIONS
    if is_raised:
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS, *thresholds[1:])
    try:
        yield
    finally:
        if is_raised:
            gc.set_threshold(*thresholds)
