"""Rescales that add nodes, or suit only some weights. The target's prices decide on them."""

from typing import Any, NamedTuple

import numpy as np

from ptqflow.rescaling.v1.rewrite import Entry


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


def rescale_from_json(entry: dict[str, Any]) -> dict[str, Any]:
    """Check the fields that a replay reads. The others only describe the rewrite."""
    factors = [float(factor) for factor in entry["factors"]]
    if not factors or not all(0 < factor < np.inf for factor in factors):
        raise ValueError("a rescale needs positive factors")
    layers = [str(name) for name in entry["layers"]]
    return entry | {"technique": str(entry["technique"]), "layers": layers, "factors": factors}
