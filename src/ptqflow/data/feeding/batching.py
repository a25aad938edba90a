"""Split arrays into samples, and join samples into the batches that a model takes."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ptqflow.data.feeding.feeds import wrong_shape
from ptqflow.data.samples import Arrays, Batch
from ptqflow.graph.signature import Port, describe
from ptqflow.utils.errors import InputError, listing

# The usual names of a dynamic batch axis.
BATCH_NAME = re.compile(r"n|b|bs|.*batch.*", re.IGNORECASE)


def fixed_batch(ports: list[Port]) -> int | None:
    firsts = {port.shape[0] for port in ports if port.shape and port.role != "optional"}
    first = firsts.pop() if len(firsts) == 1 else None
    return first if isinstance(first, int) else None


def count_rows(arrays: Arrays, ports: list[Port], name: str, stacked: bool) -> int | None:
    """Count the samples along the first axis. Return None if the arrays are a single run.

    `stacked` means that the arrays are a whole data set, such as one .npy file. Otherwise, arrays
    that fit the model are split only if their first axis is surely the batch, and not, say, time.
    """
    ports = [port for port in ports if not _is_shared(port, arrays, ports)]
    shapes = {port.name: _with_batch_axis(port, arrays[port.name]) for port in ports}
    fitting = all(port.fits(shapes[port.name]) for port in ports)
    lengths = {len(a) for p in ports if (a := arrays[p.name]).ndim and a.ndim >= _rank(p, a)}
    if fitting:
        are_batched = (_has_batch_axis(port, ports, stacked) for port in ports if port.shape != ())
        return lengths.pop() if all(are_batched) and len(lengths) == 1 else None
    if len(lengths) > 1:
        for port in ports:
            if not _could_hold_rows(port, shapes[port.name]):
                raise wrong_shape(arrays[port.name], port, name)
        listed = ", ".join(f"{key} {describe(a.shape, a.dtype)}" for key, a in arrays.items())
        cause = f"{name} has other counts of samples for each input: {listed}"
        raise InputError(f"{cause}.\nStack equally many for each of {listing(ports)}.")
    return lengths.pop() if lengths else None


def take_row(arrays: Arrays, ports: list[Port], row: int | None) -> Arrays:
    """Take one sample from the arrays, and give it a batch axis if it has none."""
    sample = {}
    for port in ports:
        array = arrays[port.name]
        surplus = array.ndim - _rank(port, array)
        if _is_shared(port, arrays, ports):
            if row and port.role == "state":
                continue
        elif surplus == -1:
            array = np.asarray(array)[None]
        elif row is not None and array.ndim:
            array = array[row] if surplus == 1 else np.asarray(array[row])[None]
        sample[port.name] = np.asarray(array)
    return sample


def as_batch(sample: Arrays, ports: list[Port], name: str, label: Any, original: Arrays) -> Batch:
    """Check a sample's shapes and make it a Batch. Errors quote the unsplit `original` arrays."""
    size = fixed_batch(ports)
    firsts = {sample[p.name].shape[:1] for p in ports if p.shape and p.role != "optional"}
    # One input may be empty, like a KV cache at the first step, but the batch may not.
    all_empty = all(not array.size for array in sample.values() if array.ndim)
    for port in ports:
        shape = sample[port.name].shape
        one_of_many = size and firsts == {(1,)} and shape and port.fits((size, *shape[1:]))
        no_rows = 0 in shape[:1] and (all_empty or _has_batch_name(port))
        if not (port.fits(shape) or one_of_many) or no_rows:
            raise wrong_shape(original[port.name], port, name)
    return Batch(sample, [name], [label])


def fill_batches(samples: Iterable[Batch], ports: list[Port]) -> Iterator[Batch]:
    """Join samples up to a fixed batch size. A short batch is padded by repeating its rows."""
    size = fixed_batch(ports) or 1
    waiting: dict[tuple[object, ...], list[Batch]] = {}
    for sample in samples:
        if all(port.fits(sample.feed[port.name].shape) for port in ports):
            yield sample
            continue
        # An input without a batch axis has one value for the run, so joined samples must share it.
        group = tuple(
            array.shape if _has_rows(key, array, ports) else (array.shape, array.tobytes())
            for key, array in sample.feed.items()
        )
        waiting.setdefault(group, []).append(sample)
        if len(waiting[group]) == size:
            yield _joined(waiting.pop(group), ports, size)
    for rest in waiting.values():
        yield _joined(rest, ports, size)


def _is_shared(port: Port, arrays: Arrays, ports: list[Port]) -> bool:
    """Tell whether an optional input or a state is given once for all rows, and not per row."""
    array, main = arrays[port.name], next((p for p in ports if not p.role), None)
    if port.role not in ("optional", "state") or main is None or not port.fits(array.shape):
        return False
    stack = arrays[main.name]
    rows = stack.shape[:1]
    if port.role == "optional":
        is_batched = _has_batch_name(port) or (port.shape or ())[:1] == (main.shape or ())[:1]
        return not (is_batched and array.ndim and array.shape[:1] == rows)
    sizes = zip(port.shape or (), array.shape, strict=False)
    lengths = {array.shape[:1], *((size,) for wanted, size in sizes if isinstance(wanted, str))}
    has_frames = _has_batch_name(main) or not main.fits(stack.shape)
    return has_frames and stack.ndim >= _rank(main, stack) and rows not in lengths


def _has_rows(key: str, array: np.ndarray, ports: list[Port]) -> bool:
    is_whole = any(p.name == key and p.role == "optional" and p.fits(array.shape) for p in ports)
    return bool(array.ndim) and not is_whole


def _joined(samples: list[Batch], ports: list[Port], size: int) -> Batch:
    rows = [samples[index % len(samples)].feed for index in range(size)]
    feed = {
        key: np.concatenate([row[key] for row in rows]) if _has_rows(key, array, ports) else array
        for key, array in rows[0].items()
    }
    names, labels = [s.names[0] for s in samples], [s.labels[0] for s in samples]
    windows = [window for sample in samples for window in sample.windows]
    return Batch(feed, names, labels, size - len(samples), windows=windows)


def _rank(port: Port, array: np.ndarray) -> int:
    return array.ndim if port.shape is None else len(port.shape)


def _with_batch_axis(port: Port, array: np.ndarray) -> tuple[int, ...]:
    return (1, *array.shape) if array.ndim + 1 == _rank(port, array) else array.shape


def _could_hold_rows(port: Port, shape: tuple[int, ...]) -> bool:
    """Tell whether some length of the first axis would make the shape fit."""
    first = port.shape[0] if port.shape and isinstance(port.shape[0], int) else 1
    return port.fits(shape) or port.fits(shape[1:]) or port.fits((first, *shape[1:]))


def _has_batch_name(port: Port) -> bool:
    return bool(port.shape and BATCH_NAME.fullmatch(str(port.shape[0])))


def _has_batch_axis(port: Port, ports: list[Port], stacked: bool) -> bool:
    if not port.shape:
        return stacked
    first = port.shape[0]
    is_image = len(ports) == 1 and len(port.shape) >= 4
    if isinstance(first, int):
        # Split a fixed axis only if `fill_batches` can rebuild it: all inputs must share its size.
        joinable = first in (1, fixed_batch(ports))
        return joinable and (stacked or is_image or len(port.shape) == 2)
    return stacked or is_image or _has_batch_name(port)
