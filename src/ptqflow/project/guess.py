"""Settings for a model whose files do not describe it, from its shapes and operators."""

from typing import Any

import onnx_ir as ir

from ptqflow.data.card.card import Card
from ptqflow.graph.signature import inputs_of, outputs_of
from ptqflow.tasks.decoders import STRIDES

IMAGENET_WITH_BACKGROUND = 1001


def guess_settings(model: ir.Model) -> dict[str, Any]:
    """By flat key. No model states its mean and std, so those are its family's usual ones."""
    first, *others = inputs_of(model)
    picture, output = (first.shape or ())[-3:], outputs_of(model)[0].shape or ()
    settings: dict[str, Any] = {"recipe": "imagenet"}
    if others or len(first.shape or ()) not in (3, 4) or not {picture[0], picture[2]} & {1, 3}:
        return settings
    channels, *size = picture if picture[0] in (1, 3) else (picture[2], *picture[:2])
    if decoder := _decoder(size, output):
        settings["recipe"] = decoder
    elif any(node.op_type == "LayerNormalization" for node in model.graph) and any(
        node.op_type == "Softmax" for node in list(model.graph)[:-1]
    ):
        settings["recipe"] = "vit"
    if channels == 1:
        settings |= {"preprocess.color": "grey", "preprocess.resize": "stretch"}
        settings |= {"preprocess.mean": 0.0, "preprocess.std": 1.0}
    return settings


def fitting_settings(card: Card) -> dict[str, Any]:
    """Those that hold whatever the recipe is."""
    settings: dict[str, Any] = {}
    if (card.outputs[0].shape or ())[-1:] == (IMAGENET_WITH_BACKGROUND,):
        settings["data.label_offset"] = 1
    # It marks a batch's padding, and one picture has none.
    if any(port.name == "pixel_mask" for port in card.inputs):
        settings["model.pin"] = {"pixel_mask": 1}
    return settings


def _decoder(size: list[int | str], output: tuple[int | str, ...]) -> str | None:
    height, width = size
    if len(output) != 3 or not (isinstance(height, int) and isinstance(width, int)):
        return None
    cells = sum(-(-height // stride) * -(-width // stride) for stride in STRIDES[:3])
    fits = {
        "yolox": output[1] == cells,
        "yolov5": output[1] == 3 * cells,
        "yolov8": output[2] == cells,
    }
    return next((name for name in fits if fits[name]), None)
