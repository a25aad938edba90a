"""What the readers of picture recipes share."""

from dataclasses import dataclass
from typing import Any

from ptqflow.data.model_config.config import ModelConfig
from ptqflow.graph.signature import Port


@dataclass(frozen=True)
class Undecided:
    """In place of a recipe's field that the files leave open, and the user must set."""

    reason: str


def cannot_follow(key: str, value: Any, where: str = "") -> ValueError:
    return ValueError(f"{key} is {value!r:.60}, which ptqflow cannot follow {where}".strip())


def image_input(model_config: ModelConfig) -> Port | None:
    """The input that is named so, or else the first, if it can take a picture."""
    ports = sorted(model_config.inputs, key=lambda port: port.name != "pixel_values")[:1]
    return next((port for port in ports if port.shape is None or len(port.shape) in (3, 4)), None)


def fixed_size(model_config: ModelConfig) -> list[int] | None:
    """The picture's height and width, if the model states both."""
    if not (port := image_input(model_config)) or not port.shape:
        return None
    is_last = port.shape[-1] in (1, 3) and port.shape[-3] not in (1, 3)
    sides = port.shape[-3:-1] if is_last else port.shape[-2:]
    fixed = [side for side in sides if isinstance(side, int)]
    return fixed if len(fixed) == 2 else None
