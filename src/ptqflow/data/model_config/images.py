"""What the readers of image recipes share: the model's image input, and its size."""

from dataclasses import dataclass

from ptqflow.data.model_config.config import ModelConfig
from ptqflow.graph.signature import Port


@dataclass(frozen=True)
class Undecided:
    """Stands for a recipe field that the config files leave open, so the user must set it."""

    reason: str


def image_input(config: ModelConfig) -> Port | None:
    """Return `pixel_values`, or else the first input, if its rank suits an image."""
    ports = sorted(config.inputs, key=lambda port: port.name != "pixel_values")[:1]
    return next((port for port in ports if port.shape is None or len(port.shape) in (3, 4)), None)


def fixed_channels(config: ModelConfig) -> int | None:
    """Return the input's number of channels, if it is fixed at 1 or 3 in either layout."""
    shape = (port.shape or ()) if (port := image_input(config)) else ()
    return next((int(size) for size in shape[-3::2] if size in (1, 3)), None)


def fixed_size(config: ModelConfig) -> list[int] | None:
    """Return the input's height and width, if the model fixes both."""
    if not (port := image_input(config)) or not port.shape:
        return None
    is_last = port.shape[-1] in (1, 3) and port.shape[-3] not in (1, 3)
    sides = port.shape[-3:-1] if is_last else port.shape[-2:]
    fixed = [side for side in sides if isinstance(side, int)]
    return fixed if len(fixed) == 2 else None
