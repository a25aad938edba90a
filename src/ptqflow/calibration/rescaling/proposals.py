"""Rescales that add nodes, or suit only some weights. The target's prices decide on them."""

from typing import Any, NamedTuple

from ptqflow.core.plan import rescale_from_json
from ptqflow.transforms.rescale import Entry


class Proposal(NamedTuple):
    # All for one group of layers, but for those that suit per-tensor weights.
    entries: list[Entry]
    # How many times smaller the noise of those layers' inputs and weights is expected to become.
    gain: float
    for_per_tensor_weights: bool = False

    def to_json(self) -> dict[str, Any]:
        return {
            "entries": self.entries,
            "gain": self.gain,
            "per_tensor": self.for_per_tensor_weights,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Proposal":
        entries = list(map(rescale_from_json, content["entries"]))
        return cls(entries, float(content["gain"]), bool(content["per_tensor"]))
