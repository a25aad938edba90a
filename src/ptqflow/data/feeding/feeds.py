"""Match arrays to a model's inputs: by name or order, then by type and shape."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ptqflow.data.arrays.files import StoredArray
from ptqflow.data.samples import Arrays
from ptqflow.graph.signature import Port, describe
from ptqflow.utils.errors import InputError, listing

LABEL_KEYS = ("label", "labels")


def unpack(item: Any, ports: list[Port], name: str) -> tuple[Arrays, Any]:
    """Return an item's arrays by input name, and its label if it has one.

    An item is an array, or a tuple or dict of arrays. It may also be a pair: (inputs, label).
    """
    label, needed = None, [port for port in ports if not port.role]
    # A tuple holds all inputs, or the unpinned inputs, or only the inputs that ptqflow cannot
    # compute. The tuple's length tells which. Optional inputs can be given only in a dict.
    ordered = [port for port in ports if port.role != "optional"]
    forms = [ordered, [port for port in ordered if port.role != "pinned"], needed]
    is_pair = isinstance(item, Sequence) and len(item) == 2
    if is_pair and any(_holds_inputs(item[0], len(form)) for form in forms):
        item, label = item
    if isinstance(item, Mapping):
        fed = [port for port in ports if port.name in item]
        extra = [key for key in item if key not in (port.name for port in ports)]
        if len(extra) == 1 and extra[0] in LABEL_KEYS:
            label = item[extra.pop()]
        if extra or any(port.name not in item for port in needed):
            taken = [port for port in ports if port.role != "pinned"]
            cause = f"{name} has the keys {listing(item)}, but the model takes {listing(taken)}"
            raise InputError(f"{cause}.\nKey each array by its input's name, and add no others.")
        values = [item[port.name] for port in fed]
    else:
        is_list = isinstance(item, tuple | list) and len(item) > 0
        is_several = is_list and (len(needed) > 1 or hasattr(item[0], "shape"))
        values = list(item) if is_several else [item]
        is_whole = any(len(values) == len(form) for form in forms)
        has_more = any(len(values) == len(form) + 1 for form in forms)
        if has_more and not is_whole:
            # The surplus value is the label, unless it is shaped like the first input.
            first, last = (tuple(getattr(values[n], "shape", ())) for n in (0, -1))
            if len(last) < 2 or last != first:
                label = values.pop()
        fed = next((form for form in forms if len(form) == len(values)), forms[1])
    if len(values) != len(fed):
        cause = f"{name} has {len(values)} arrays, but the model takes {len(fed)}: {listing(fed)}"
        raise InputError(f"{cause}.\nGive one for each input, as a tuple in order or by name.")
    arrays = {}
    for port, value in zip(fed, values, strict=True):
        if port.value is not None:
            _check_pinned(as_array(value, name), port.value, port, name)
        elif port.dtype == "str":
            arrays[port.name] = _text(value, port, name)
        else:
            # An array in a file stays unread until a row is taken.
            is_stored = isinstance(value, StoredArray) and value.dtype.kind in "biuf"
            arrays[port.name] = value if is_stored else as_array(value, name)
    return arrays, label


def _check_pinned(array: np.ndarray, pinned: np.ndarray, port: Port, name: str) -> None:
    rows = array.reshape(-1, pinned.size) if array.size and not array.size % pinned.size else None
    tolerance = 1e-3 if pinned.dtype.kind == "f" else 0
    if rows is None or not np.allclose(rows, pinned.reshape(-1), tolerance, 0):
        cure = f"Pin it to the data's value instead of {pinned}, or leave such samples out."
        raise InputError(f"{name} has another value for {port.name} than model.pin.\n{cure}")


def _text(value: Any, port: Port, name: str) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "US" and not all(isinstance(item, str) for item in array.flat):
        raise _mismatch(array, port, name, "Give it text.")
    return np.char.decode(array) if array.dtype.kind == "S" else array.astype(str)


def as_array(value: Any, name: str) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        cause = f"{name} holds a {type(value).__name__} that is no array of numbers"
        raise InputError(f"{cause}.\nGive a numpy array for each input, in a tuple or dict.")
    return array


def with_dtype(array: np.ndarray, port: Port, name: str) -> np.ndarray:
    """Convert to the input's dtype, but never between floats and integers."""
    wanted = np.dtype(port.dtype)
    if array.dtype == wanted or (array.dtype.kind == wanted.kind and wanted.kind in "fU"):
        return np.asarray(array, wanted)
    if "f" not in (array.dtype.kind, wanted.kind) and (array.astype(wanted) == array).all():
        return array.astype(wanted)
    if array.dtype == np.uint8 and wanted.kind == "f":
        cure = "If these are raw pixels, set normalized to false and choose a recipe."
    else:
        cure = f"If the values are right for the model, convert them with .astype('{wanted}')."
    raise _mismatch(array, port, name, cure)


def wrong_shape(array: np.ndarray, port: Port, name: str) -> InputError:
    shape = port.shape or ()
    tail = Port(port.name, port.dtype, shape[-3:])
    last = array.shape[-3:]
    if len(shape) == 4 and len(last) == 3 and tail.fits((last[2], *last[:2])):
        cure = "It has its channels last: move them with numpy.moveaxis(array, -1, -3)."
    elif len(shape) == 4 and len(last) == 3 and tail.fits((*last[1:], last[0])):
        cure = "It has its channels first: move them with numpy.moveaxis(array, -3, -1)."
    else:
        cure = "Resize or reshape it to that, or give the files of the images or recordings."
    return _mismatch(array, port, name, cure)


def _mismatch(array: np.ndarray, port: Port, name: str, cure: str) -> InputError:
    actual = describe(array.shape, array.dtype)
    return InputError(f"{name} is {actual}, but input {port} is wanted.\n{cure}")


def _holds_inputs(first: Any, count: int) -> bool:
    nested = isinstance(first, tuple | list) and len(first) == count
    return isinstance(first, Mapping) or (nested and all(hasattr(part, "shape") for part in first))


def spread_labels(labels: Any, count: int) -> Any:
    """Split a batch's labels into one for each of its `count` samples."""
    if hasattr(labels, "detach"):
        labels = as_array(labels, "A label")
    if not hasattr(labels, "shape"):
        is_several = isinstance(labels, list | tuple) and len(labels) == count
        # For a single sample, [3] means class 3, while [box] is a list of boxes.
        is_several = is_several and (count > 1 or isinstance(labels[0], int | str))
        return list(labels) if is_several else [labels if count == 1 else None] * count
    if math.prod(labels.shape) == count and count in (1, *labels.shape):
        plain = np.ravel(labels)
        return (np.char.decode(plain) if plain.dtype.kind == "S" else plain).tolist()
    if labels.shape[:1] == (count,):
        return labels
    return np.asarray(labels)[None] if count == 1 else [None] * count
