"""Seeded choices of entries that keep each class's share."""

import hashlib
from collections import defaultdict

from ptqflow.data.entries import Entry


def stratified_split(
    entries: list[Entry], count: int, seed: int
) -> tuple[list[Entry], list[Entry]]:
    """`count` entries and the rest, both in their first order.

    Ranks come from hashes of names, so that adding files to a data set moves few of the others.
    """

    def chance(*key: object) -> float:
        return int.from_bytes(hashlib.sha256(repr((seed, key)).encode()).digest()[:6]) / 2**48

    classes = defaultdict(list)
    for position, entry in enumerate(entries):
        classes[entry.label if isinstance(entry.label, int | str) else None].append(position)
    turns: dict[int, float] = {}
    for label, members in classes.items():
        members.sort(key=lambda position: chance(entries[position].name, entries[position].row))
        start = chance(label)
        turns |= {position: (rank + start) / len(members) for rank, position in enumerate(members)}
    chosen = set(sorted(turns, key=turns.__getitem__)[:count])
    return (
        [entry for position, entry in enumerate(entries) if position in chosen],
        [entry for position, entry in enumerate(entries) if position not in chosen],
    )
