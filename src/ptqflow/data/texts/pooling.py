"""From a text's token vectors to its one vector, by the modules of sentence-transformers."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import ml_dtypes
import numpy as np
import scipy

from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.model_config.huggingface import class_of
from ptqflow.data.model_config.keys import refuse_unknown, typed, unsupported
from ptqflow.data.model_config.sentence import MODEL_CONFIG, MODULES, Module, read_modules
from ptqflow.data.texts.tokenizer import ModelTokenizer
from ptqflow.graph.signature import Port
from ptqflow.utils.errors import InputError

SENTENCE, WEIGHTS = "sentence_embedding", "model.safetensors"
WEIGHT_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
# Each gets the tokens that count, and their positions from 1.
MODES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "cls": lambda tokens, _: tokens[0],
    "max": lambda tokens, _: tokens.max(0),
    "mean": lambda tokens, _: tokens.mean(0),
    "mean_sqrt_len_tokens": lambda tokens, _: tokens.sum(0) / np.sqrt(len(tokens)),
    "weightedmean": lambda tokens, positions: np.average(tokens, 0, positions),
    "lasttoken": lambda tokens, _: tokens[-1],
}
# Older files have a switch for each mode, and join the vectors in this order.
SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
POOLING_KEYS = "pooling_mode include_prompt embedding_dimension word_embedding_dimension".split()
DENSE_KEYS = "in_features out_features bias activation_function".split()
# The steps that have no weights: PyTorch's activations, and the module Normalize.
FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x * scipy.special.ndtr(x),
    "SiLU": lambda x: x * scipy.special.expit(x),
    "Sigmoid": lambda x: scipy.special.expit(x),
    "Normalize": lambda x: x / (np.linalg.norm(x) or 1),
}
CURE = "Export the model with its modules, so that it has an output sentence_embedding."


@dataclass(frozen=True)
class Pooling:
    # Their vectors are joined. With none, the model pools by itself.
    modes: list[str] = field(default_factory=list)
    # How many tokens at the start are left out.
    prompt_length: int = 0
    # Each is a function's name, or "Linear" for the next of the `matrices`.
    steps: list[str] = field(default_factory=list)
    # How many of the vector's values are kept.
    size: int | None = None
    # Outputs x inputs, with the bias as a last column.
    matrices: list[np.ndarray] = field(default_factory=list, compare=False)

    def pool(self, tokens: np.ndarray) -> np.ndarray:
        """`tokens` has a row for each token that is no padding."""
        start = min(self.prompt_length, len(tokens) - 1)
        positions = np.arange(start, len(tokens)) + 1
        vector = np.concatenate([MODES[mode](tokens[start:], positions) for mode in self.modes])
        matrices = iter(self.matrices)
        for step in self.steps:
            if step != "Linear":
                vector = FUNCTIONS[step](vector)
            elif (matrix := next(matrices)).shape[1] == len(vector) + 1:
                vector = matrix[:, :-1] @ vector + matrix[:, -1]
            else:
                raise InputError(
                    f"A Dense module takes {matrix.shape[1] - 1} values, and gets {len(vector)}.\n"
                    f"Check that the {MODULES} beside the model is its own."
                )
        return vector


def read_pooling(model_config: ModelConfig, tokenizer: str | None = None) -> Pooling | None:
    """None if the model's files say nothing. `tokenizer` is the user's path of tokenizer.json."""
    size = typed(MODEL_CONFIG, model_config.read(MODEL_CONFIG), "truncate_dim", int)
    if _pools_by_itself(model_config.outputs):
        return Pooling(size=size)
    modules = read_modules(model_config)[1:]
    if not modules and model_config.find("1_Pooling/config.json"):
        modules = [Module("Pooling", PurePosixPath("1_Pooling"))]
    if not modules:
        # In a decoder, only the last token has seen the whole text.
        is_causal = class_of(model_config).endswith("ForCausalLM") and model_config.config.get(
            "is_causal", True
        )
        return Pooling(["lasttoken"], size=size) if is_causal else None
    if modules[0].kind != "Pooling":
        raise unsupported(MODULES, "type", modules[0].kind, CURE)
    modes, includes_prompt = _read_modes(model_config, modules[0])
    steps, matrices = [], []
    for module in modules[1:]:
        if module.kind == "Dense":
            matrix, activation = _read_dense(model_config, module)
            steps += ["Linear", activation]
            matrices.append(matrix)
        elif module.kind == "Normalize":
            _check_keys(module, model_config.read(module.file("config.json")), [])
            steps.append("Normalize")
        elif module.kind != "Dropout":
            raise unsupported(MODULES, "type", module.kind, CURE)
    skipped = 0 if includes_prompt else ModelTokenizer(model_config, tokenizer).prompt_length()
    return Pooling(modes, skipped, steps, size, matrices)


def _pools_by_itself(outputs: list[Port]) -> bool:
    """An output with no telling name may be BERT's pooler, which the library does not use."""
    vectors = [port for port in outputs if len(port.shape or ()) == 2]
    is_named = any(port.name == SENTENCE for port in outputs)
    is_named = is_named or any("embed" in port.name for port in vectors)
    return is_named or len(vectors) == len(outputs)


def _read_modes(model_config: ModelConfig, module: Module) -> tuple[list[str], bool]:
    """Also whether the prompt's tokens count."""
    file = _needed(model_config, module, "config.json")
    config = model_config.read(file)
    refuse_unknown(file, config, [*POOLING_KEYS, *SWITCHES])
    switched = [mode for key, mode in SWITCHES.items() if config.get(key)]
    named = typed(file, config, "pooling_mode", str | list) or switched or "mean"
    modes = [named] if isinstance(named, str) else list(map(str, named))
    if not MODES.keys() >= set(modes):
        raise unsupported(file, "pooling_mode", named, CURE)
    return modes, typed(file, config, "include_prompt", bool, True)


def _read_dense(model_config: ModelConfig, module: Module) -> tuple[np.ndarray, str]:
    file = _needed(model_config, module, "config.json")
    config = model_config.read(file)
    _check_keys(module, config, DENSE_KEYS)
    named = typed(file, config, "activation_function", str, "torch.nn.Tanh")
    if not named.startswith("torch.") or (activation := named.split(".")[-1]) not in FUNCTIONS:
        raise unsupported(file, "activation_function", named, CURE)
    name = _needed(model_config, module, WEIGHTS)
    path = model_config.files[name]
    try:
        tensors = _read_safetensors(path)
        weight = tensors["linear.weight"]
        bias = tensors.get("linear.bias", np.zeros(len(weight), np.float32))
        return np.column_stack([weight, bias]), activation
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} holds no weights of a Dense module.\nCopy it from the model's repository."
        ) from error


def _check_keys(module: Module, config: dict[str, Any], known: list[str]) -> None:
    usual = dict.fromkeys(("module_input_name", "module_output_name"), SENTENCE)
    changed = {k: v for k, v in config.items() if v != (usual | {"use_residual": False}).get(k)}
    refuse_unknown(module.file("config.json"), changed, known)


def _needed(model_config: ModelConfig, module: Module, name: str) -> str:
    if model_config.find(file := module.file(name)) is None:
        raise InputError(
            f"The model's {MODULES} has a {module.kind} module, and {file} is not beside "
            f"{model_config}.\n"
            "Save the model again with sentence-transformers, which writes that file."
        )
    return file


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """The file has the length of a JSON header, that header, and the tensors' bytes."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    tensors = {}
    for name, entry in json.loads(content[8:start]).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            values = np.frombuffer(
                content[start + first : start + last], WEIGHT_TYPES[entry["dtype"]]
            )
            tensors[name] = values.reshape(entry["shape"]).astype(np.float32)
    return tensors
