"""Read a decoder's settings from onnxruntime-genai's genai_config.json."""

import dataclasses
from typing import Any

from ptqflow.data.model_config.config import ModelConfig, typed, unsupported
from ptqflow.graph.signature import Port

FILE = "genai_config.json"
# A KV cache is batch x heads x tokens x head size. These config keys give axes 1 and 3.
CACHE_SIZES = {1: "num_key_value_heads", 3: "head_size"}
TEXT_KEYS = {"type": "model_type", "context_length": "max_position_embeddings"}
TEXT_KEYS |= {"pad_token_id": "pad_token_id"}


def text_config(config: ModelConfig) -> dict[str, Any]:
    """Return the settings under the key names of config.json, which genai models do not have."""
    model = section(config, "model")
    window = section(config, "model", "decoder", "sliding_window")
    if window and window.get("slide_inputs", True):
        raise unsupported(FILE, "sliding_window", window)
    return {TEXT_KEYS[key]: value for key, value in model.items() if key in TEXT_KEYS}


def with_cache_sizes(port: Port, config: ModelConfig) -> Port:
    """Fill in a KV cache's head count and head size, which genai's exporter may leave dynamic."""
    if port.role != "cache" or port.shape is None or len(port.shape) != 4:
        return port
    shape = list(port.shape)
    for axis, key in CACHE_SIZES.items():
        if isinstance(shape[axis], str):
            shape[axis] = typed(FILE, section(config, "model", "decoder"), key, int, shape[axis])
    return dataclasses.replace(port, shape=tuple(shape))


def section(config: ModelConfig, *keys: str) -> dict[str, Any]:
    found = config.read(FILE)
    for key in keys:
        found = typed(FILE, found, key, dict, {})
    return found
