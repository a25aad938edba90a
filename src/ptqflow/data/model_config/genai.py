"""Read a decoder's settings from onnxruntime-genai's genai_config.json."""

import dataclasses
from typing import Any

from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.model_config.keys import typed, unsupported
from ptqflow.graph.signature import Port

FILE = "genai_config.json"
# The key that gives each axis of a cache, which is batch x heads x tokens x head size.
CACHE_SIZES = {1: "num_key_value_heads", 3: "head_size"}


def text_config(config: ModelConfig) -> dict[str, Any]:
    """Return the settings under the keys of transformers' config.json, which genai folders lack."""
    model = _section(config, "model")
    window = _section(config, "model", "decoder", "sliding_window")
    if window and window.get("slide_inputs", True):
        raise unsupported(FILE, "sliding_window", window)
    keys = {
        "model_type": "type",
        "max_position_embeddings": "context_length",
        "pad_token_id": "pad_token_id",
    }
    return {key: model[name] for key, name in keys.items() if name in model}


def with_cache_sizes(ports: list[Port], config: ModelConfig) -> list[Port]:
    """Fill in the KV cache's head sizes, which the model builder leaves dynamic."""

    def sized(port: Port) -> Port:
        if port.role != "cache" or port.shape is None or len(port.shape) != 4:
            return port
        shape = list(port.shape)
        for axis, key in CACHE_SIZES.items():
            if isinstance(shape[axis], str):
                shape[axis] = typed(
                    FILE, _section(config, "model", "decoder"), key, int, shape[axis]
                )
        return dataclasses.replace(port, shape=tuple(shape))

    return list(map(sized, ports))


def _section(config: ModelConfig, *keys: str) -> dict[str, Any]:
    section = config.read(FILE)
    for key in keys:
        section = typed(FILE, section, key, dict, {})
    return section
