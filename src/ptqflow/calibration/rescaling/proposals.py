"""A rescale that calibration only proposes, since its benefit depends on the target."""

from typing import Any, NamedTuple

from ptqflow.core.plan import rescale_from_json
from ptqflow.transforms.rescale import Entry


class Proposal(NamedTuple):
    # The entries share one group of layers, unless `for_per_tensor_weights` is set.
    entries: list[Entry]
    # The predicted noise of those layers' inputs and weights before the rescale, over that after.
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
