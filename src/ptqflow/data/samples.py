"""Model inputs, ready to feed and kept on disk."""

import dataclasses
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ptqflow.data.labels.array_label import ArrayLabel
from ptqflow.utils.files import hash_json, read_document, write_document
from ptqflow.utils.spool import Slot, Spool

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Scaling:
    """Turns pixels into a model's input. It waits until they are read, so they store as bytes."""

    divisor: float
    mean: Sequence[float]
    std: Sequence[float]
    channel_axis: int
    dtype: str
    # Of the pictures, if they keep more than 8 bits, as fractions from 0 to 255.
    bit_depth: int | None = None

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        shape = [-1 if axis == self.channel_axis else 1 for axis in range(pixels.ndim)]
        mean, std = (np.array(terms, np.float32).reshape(shape) for terms in (self.mean, self.std))
        values = (pixels.astype(np.float32) / np.float32(self.divisor) - mean) / std
        if pixels.dtype.kind == "f" and np.dtype(self.dtype).kind in "iu":
            limits = np.iinfo(self.dtype)
            values = np.rint(values).clip(limits.min, limits.max)
        return np.asarray(values, self.dtype)

    def to_json(self) -> dict[str, Any]:
        content = {
            "divisor": self.divisor,
            "mean": list(self.mean),
            "std": list(self.std),
            "channel_axis": self.channel_axis,
            "dtype": self.dtype,
        }
        # Left out when unset, so that the fingerprints of 8-bit samples stay as they were stored.
        return content | ({"bit_depth": self.bit_depth} if self.bit_depth else {})

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Scaling":
        return cls(
            content["divisor"],
            tuple(content["mean"]),
            tuple(content["std"]),
            content["channel_axis"],
            content["dtype"],
            content.get("bit_depth"),
        )


class Frame(NamedTuple):
    """A batch's place in a sequence. Its feed has the states that the float model gave."""

    sequence: int
    number: int
    # By input name: the output of the frame before that it takes.
    sources: dict[str, str]
    # Of a piece of a text: the token that comes next, in each row.
    next_tokens: Sequence[int] = ()

    def follows(self, other: "Frame | None") -> bool:
        return other is not None and other[:2] == (self.sequence, self.number - 1)


@dataclass(frozen=True)
class Batch:
    """The inputs of one run. The last `padding` rows only fill up a fixed batch size."""

    feed: Arrays
    names: list[str]
    labels: list[Any]
    padding: int = 0
    frame: Frame | None = None
    # For a detector: each picture's left, top, width and height in the input.
    windows: Sequence[Sequence[int]] = ()

    def trim(self, tensor: np.ndarray) -> np.ndarray:
        """Drop what the padding rows gave, from a tensor whose first axis runs over the batch."""
        size = len(self.names) + self.padding
        if not self.padding or tensor.ndim == 0 or len(tensor) % size:
            return tensor
        return tensor[: len(tensor) // size * len(self.names)]

    def without_repeats(self, tensor: np.ndarray) -> np.ndarray:
        """`trim` for an inner tensor, whose first axis may be time: only repeats are dropped."""
        kept = self.trim(tensor)
        if kept.size == tensor.size:
            return tensor
        repeats = np.allclose(tensor, np.resize(kept, tensor.shape), 1e-3, 1e-5, equal_nan=True)
        return kept if repeats else tensor


@dataclass(frozen=True)
class _Record:
    slots: dict[str, Slot]
    names: list[str]
    labels: list[Any]
    padding: int
    # A hash of each sample's content.
    digests: list[str]
    frame: Frame | None = None
    windows: Sequence[Sequence[int]] = ()

    def to_json(self) -> dict[str, Any]:
        """Array labels have a key of their own, so that older releases see no labels there."""
        arrays = [own.to_json() if isinstance(own, ArrayLabel) else None for own in self.labels]
        content = {
            "slots": {name: [s.offset, list(s.shape), s.dtype] for name, s in self.slots.items()},
            "names": self.names,
            "labels": [None if isinstance(own, ArrayLabel) else own for own in self.labels],
            "padding": self.padding,
            "digests": self.digests,
        }
        later: dict[str, Any] = {"frame": self.frame, "array_labels": any(arrays) and arrays}
        later["windows"] = self.windows
        return content | {key: value for key, value in later.items() if value}

    @classmethod
    def from_json(cls, content: dict[str, Any], spool: Spool) -> "_Record":
        slots = {
            name: Slot(offset, tuple(shape), dtype)
            for name, (offset, shape, dtype) in content["slots"].items()
        }
        names, labels, frame = content["names"], content["labels"], content.get("frame")
        for row, stored in enumerate(content.get("array_labels", ())):
            labels[row] = ArrayLabel.from_json(stored, spool) if stored else labels[row]
        return cls(
            slots,
            names,
            labels,
            content["padding"],
            content["digests"],
            frame and Frame(*frame),
            content.get("windows", ()),
        )


@dataclass(frozen=True)
class Samples:
    """A sequence of batches."""

    _spool: Spool = field(repr=False)
    _records: list[_Record] = field(repr=False)
    scaling: Scaling | None

    @classmethod
    def write(
        cls, batches: Iterable[Batch], scaling: Scaling | None = None, folder: Path | None = None
    ) -> "Samples":
        """Store batches in `folder`, or in a temporary file that goes with the result."""
        if folder:
            folder.mkdir(parents=True)
        spool = Spool(folder / "samples.bin", "w+b") if folder else Spool()
        records = []
        for batch in batches:
            slots = {name: spool.append(array) for name, array in batch.feed.items()}
            labels = [_kept(label, spool) for label in batch.labels]
            records.append(
                _Record(
                    slots,
                    batch.names,
                    labels,
                    batch.padding,
                    _digests(batch),
                    batch.frame,
                    batch.windows,
                )
            )
        return cls(spool, records, scaling)

    def save_index(self, folder: Path) -> None:
        """Make the folder that these batches were written to one that `open` reads."""
        content = {
            "scaling": self.scaling and self.scaling.to_json(),
            "batches": [record.to_json() for record in self._records],
        }
        write_document(folder, "samples", content)

    @classmethod
    def open(cls, folder: Path) -> "Samples":
        content = read_document(folder, "samples")
        spool = Spool(folder / "samples.bin")
        records = [_Record.from_json(entry, spool) for entry in content["batches"]]
        scaling = content["scaling"] and Scaling.from_json(content["scaling"])
        return cls(spool, records, scaling)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Batch:
        record = self._records[index]
        feed = {name: self._spool.read(slot) for name, slot in record.slots.items()}
        if self.scaling:
            feed = {name: self.scaling.apply(pixels) for name, pixels in feed.items()}
        return Batch(
            feed, record.names, record.labels, record.padding, record.frame, record.windows
        )

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    @property
    def names(self) -> list[str]:
        return [name for record in self._records for name in record.names]

    @property
    def labels(self) -> list[Any]:
        return [label for record in self._records for label in record.labels]

    @property
    def digests(self) -> list[str]:
        return [digest for record in self._records for digest in record.digests]

    @property
    def shapes(self) -> list[dict[str, tuple[int, ...]]]:
        """Of each batch's inputs, which are not read for this."""
        return [{name: slot.shape for name, slot in r.slots.items()} for r in self._records]

    @property
    def real_shares(self) -> list[Fraction]:
        """Of each batch's rows, those that are no padding."""
        return [Fraction(len(r.names), len(r.names) + r.padding) for r in self._records]

    @property
    def longest_sequence(self) -> int:
        """In frames. It is 0 unless the batches carry states."""
        return max((record.frame.number + 1 for record in self._records if record.frame), default=0)

    def frames_apart(self) -> "Samples":
        """Each batch on its own, with the float model's states."""
        records = [dataclasses.replace(record, frame=None) for record in self._records]
        return dataclasses.replace(self, _records=records)

    def fingerprint(self) -> str:
        labels = [own.digest if isinstance(own, ArrayLabel) else own for own in self.labels]
        return hash_json([self.digests, labels, self.scaling and self.scaling.to_json()])

    def select(self, indices: Iterable[int]) -> "Samples":
        return Samples(self._spool, [self._records[index] for index in indices], self.scaling)

    def apart_from(self, other: "Samples") -> "Samples":
        """Without the batches that hold any of the other's samples.

        A sequence stays whole unless most of it is shared, since many begin with the same frames.
        """
        seen, sequences = set(other.digests), defaultdict(list)
        for index, record in enumerate(self._records):
            key = ("sequence", record.frame.sequence) if record.frame else ("batch", index)
            sequences[key].append((index, not seen.isdisjoint(record.digests)))
        kept = (own for own in sequences.values() if 2 * sum(s for _, s in own) <= len(own))
        return self.select(sorted(index for own in kept for index, _ in own))

    def indices_of(self, node_settings: "Samples") -> list[int]:
        """Where the batches of a selection from these samples lie among them."""
        places = {id(record): index for index, record in enumerate(self._records)}
        return [places[id(record)] for record in node_settings._records]

    def locate(self, sample: int) -> tuple[int, int]:
        """A sample's batch, and its row there."""
        ends = np.cumsum([0, *(len(record.names) for record in self._records)])
        batch = int(np.searchsorted(ends, sample, side="right")) - 1
        return batch, sample - int(ends[batch])

    def unscaled(self) -> "Samples":
        """The pixels as they are stored: bytes, or floats on the same scale."""
        return dataclasses.replace(self, scaling=None)

    def followed_by(self, other: "Samples") -> "Samples":
        if self.scaling != other.scaling:
            return Samples.write(itertools.chain(self, other))
        return Samples.write(itertools.chain(self.unscaled(), other.unscaled()), self.scaling)

    def at_most(self, count: int) -> "Samples":
        """Batches spread evenly over the whole, which hold about `count` samples."""
        batches = max(1, min(len(self), len(self) * count // len(self.names)))
        return self.select(index * len(self) // batches for index in range(batches))

    def with_mirror_images(self) -> "Samples":
        """Each batch and then its left-right mirror image, if the input is a picture."""

        def both(batch: Batch) -> Iterator[Batch]:
            yield batch
            (name, array), *others = batch.feed.items()
            if not others and array.ndim == 4:
                mirrored = np.flip(array, 2 if array.shape[3] in (1, 3) else 3)
                yield dataclasses.replace(batch, feed={name: mirrored})

        return Samples.write(twin for batch in self for twin in both(batch))

    def split(self, share: float, seed: int) -> tuple["Samples", "Samples"]:
        """A seeded `share` of the batches, and the rest. Neither is empty, given two batches."""
        order = np.random.default_rng(seed).permutation(len(self))
        cut = min(max(1, round(share * len(self))), len(self) - 1)
        if self.longest_sequence:
            # Frames in a row, so that they show the drift. A recording's ends are often silent.
            order = np.roll(np.arange(len(self)), -((len(self) - cut) // 2))
        return self.select(sorted(order[:cut])), self.select(sorted(order[cut:]))


def _kept(label: Any, spool: Spool) -> Any:
    if isinstance(label, np.ndarray) and not label.dtype.hasobject:
        label = ArrayLabel.of(label)
    return label.moved_to(spool) if isinstance(label, ArrayLabel) else label


def _digests(batch: Batch) -> list[str]:
    size = len(batch.names) + batch.padding
    digests = []
    for row in range(len(batch.names)):
        digest = hashlib.sha256()
        for array in batch.feed.values():
            by_row = size > 1 and array.ndim and len(array) == size
            digest.update(np.ascontiguousarray(array[row] if by_row else array).data)
        digests.append(digest.hexdigest()[:16])
    return digests
