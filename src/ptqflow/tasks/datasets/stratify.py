"""Split entries at random while keeping the proportion of each class."""

import hashlib
from collections import defaultdict

from ptqflow.data.entries import Entry


def stratified_split(
    entries: list[Entry], count: int, seed: int
) -> tuple[list[Entry], list[Entry]]:
    """Return `count` entries and the rest, both in their original order.

    The random ranks are hashes of names, so adding files to a data set moves few of the others.
    """

    def uniform(*key: object) -> float:
        return int.from_bytes(hashlib.sha256(repr((seed, key)).encode()).digest()[:6]) / 2**48

    classes = defaultdict(list)
    for position, entry in enumerate(entries):
        classes[entry.label if isinstance(entry.label, int | str) else None].append(position)
    quantiles: dict[int, float] = {}
    for label, members in classes.items():
        members.sort(key=lambda position: uniform(entries[position].name, entries[position].row))
        start = uniform(label)
        quantiles |= {
            position: (rank + start) / len(members) for rank, position in enumerate(members)
        }
    chosen = set(sorted(quantiles, key=quantiles.__getitem__)[:count])
    return (
        [entry for position, entry in enumerate(entries) if position in chosen],
        [entry for position, entry in enumerate(entries) if position not in chosen],
    )
