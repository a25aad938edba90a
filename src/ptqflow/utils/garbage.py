"""Keep Python's collector from walking through every graph again and again."""

import contextlib
import gc
from collections.abc import Iterator

# About the objects in one copy of a large graph, most of which then die young.
OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Of calls that overlap, the first one puts the caller's setting back."""
    own = gc.get_threshold()
    is_raised = 0 < own[0] < OBJECTS_BETWEEN_COLLECTIONS
    if is_raised:
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS, *own[1:])
    try:
        yield
    finally:
        if is_raised:
            gc.set_threshold(*own)
