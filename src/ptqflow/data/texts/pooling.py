"""Pool a text's token vectors into one embedding, as the modules of sentence-transformers do."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import onnx_ir as ir
import scipy

from ptqflow.data.model_config.config import ModelConfig, refuse_unknown, typed, unsupported
from ptqflow.data.model_config.huggingface import architecture
from ptqflow.data.model_config.sentence import MODEL_CONFIG, MODULES, Module, read_modules
from ptqflow.data.texts.tokenizer import ModelTokenizer
from ptqflow.graph.signature import Port
from ptqflow.utils.errors import InputError

SENTENCE, WEIGHTS = "sentence_embedding", "model.safetensors"
WEIGHT_TYPES = {"F64": "DOUBLE", "F32": "FLOAT", "F16": "FLOAT16", "BF16": "BFLOAT16"}
# Each mode takes the tokens' vectors and their positions, which count from 1.
MODES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "cls": lambda tokens, _: tokens[0],
    "max": lambda tokens, _: tokens.max(0),
    "mean": lambda tokens, _: tokens.mean(0),
    "mean_sqrt_len_tokens": lambda tokens, _: tokens.sum(0) / np.sqrt(len(tokens)),
    "weightedmean": lambda tokens, positions: np.average(tokens, 0, positions),
    "lasttoken": lambda tokens, _: tokens[-1],
}
# Older config files have a boolean for each mode. The results are concatenated in this order.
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
    # Keys of MODES, whose results are concatenated. Empty if the ONNX model already pools.
    modes: list[str] = field(default_factory=list)
    # The number of leading tokens to leave out of the pooling, because they are the prompt's.
    prompt_length: int = 0
    # Each step is a key of FUNCTIONS, or "Linear" to apply the next of the `matrices`.
    steps: list[str] = field(default_factory=list)
    # The embedding is truncated to this length.
    size: int | None = None
    # The weights of the Dense modules. Each is outputs x inputs, with the bias as an extra column.
    matrices: list[np.ndarray] = field(default_factory=list, compare=False)

    def pool(self, tokens: np.ndarray) -> np.ndarray:
        """Pool `tokens`, which has one row for each token that is not padding."""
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
                cause = f"A Dense module takes {matrix.shape[1] - 1} values, and gets {len(vector)}"
                raise InputError(f"{cause}.\nCheck that {MODULES} is this model's.")
        return vector


def read_pooling(config: ModelConfig, tokenizer: str | None = None) -> Pooling | None:
    size = typed(MODEL_CONFIG, config.read(MODEL_CONFIG), "truncate_dim", int)
    if _pools_by_itself(config.outputs):
        return Pooling(size=size)
    modules = read_modules(config)[1:]
    if not modules and config.find("1_Pooling/config.json"):
        modules = [Module("Pooling", PurePosixPath("1_Pooling"))]
    if not modules:
        # In a decoder, only the last token has seen the whole text.
        is_decoder = architecture(config).endswith("ForCausalLM")
        is_causal = is_decoder and config.json.get("is_causal", True)
        return Pooling(["lasttoken"], size=size) if is_causal else None
    if modules[0].kind != "Pooling":
        raise unsupported(MODULES, "type", modules[0].kind, CURE)
    modes, includes_prompt = _read_modes(config, modules[0])
    steps, matrices = [], []
    for module in modules[1:]:
        if module.kind == "Dense":
            matrix, activation = _read_dense(config, module)
            steps += ["Linear", activation]
            matrices.append(matrix)
        elif module.kind == "Normalize":
            _check_keys(module, config.read(module.file("config.json")), [])
            steps.append("Normalize")
        elif module.kind != "Dropout":
            raise unsupported(MODULES, "type", module.kind, CURE)
    skipped = 0 if includes_prompt else ModelTokenizer(config, tokenizer).prompt_length()
    return Pooling(modes, skipped, steps, size, matrices)


def _pools_by_itself(outputs: list[Port]) -> bool:
    """Tell whether the model outputs the final embedding. BERT's `pooler_output` does not count."""
    vectors = [port for port in outputs if len(port.shape or ()) == 2]
    is_named = any("embed" in port.name for port in vectors)
    return is_named or len(vectors) == len(outputs) or any(p.name == SENTENCE for p in outputs)


def _read_modes(config: ModelConfig, module: Module) -> tuple[list[str], bool]:
    """Return the pooling modes, and whether the prompt's tokens are pooled too."""
    file = _required_file(config, module, "config.json")
    settings = config.read(file)
    refuse_unknown(file, settings, [*POOLING_KEYS, *SWITCHES])
    switched = [mode for key, mode in SWITCHES.items() if settings.get(key)]
    named = typed(file, settings, "pooling_mode", str | list) or switched or "mean"
    modes = [named] if isinstance(named, str) else list(map(str, named))
    if not MODES.keys() >= set(modes):
        raise unsupported(file, "pooling_mode", named, CURE)
    return modes, typed(file, settings, "include_prompt", bool, True)


def _read_dense(config: ModelConfig, module: Module) -> tuple[np.ndarray, str]:
    file = _required_file(config, module, "config.json")
    settings = config.read(file)
    _check_keys(module, settings, DENSE_KEYS)
    named = typed(file, settings, "activation_function", str, "torch.nn.Tanh")
    if not named.startswith("torch.") or (activation := named.split(".")[-1]) not in FUNCTIONS:
        raise unsupported(file, "activation_function", named, CURE)
    name = _required_file(config, module, WEIGHTS)
    path = config.files[name]
    try:
        tensors = _read_safetensors(path)
        weight = tensors["linear.weight"]
        bias = tensors.get("linear.bias", np.zeros(len(weight), np.float32))
        return np.column_stack([weight, bias]), activation
    except (LookupError, TypeError, ValueError) as error:
        cure = "Copy it from the model's repository."
        raise InputError(f"{path} holds no weights of a Dense module.\n{cure}") from error


def _check_keys(module: Module, settings: dict[str, Any], known: list[str]) -> None:
    usual = {"module_input_name": SENTENCE, "module_output_name": SENTENCE, "use_residual": False}
    changed = {key: value for key, value in settings.items() if value != usual.get(key)}
    refuse_unknown(module.file("config.json"), changed, known)


def _required_file(config: ModelConfig, module: Module, name: str) -> str:
    if config.find(file := module.file(name)) is None:
        cause = f"The model's {MODULES} has a {module.kind} module, and {file} is not beside it"
        raise InputError(f"{cause}.\nSave the model again with sentence-transformers.")
    return file


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """Parse the format: 8 bytes with a JSON header's length, that header, and the raw tensors."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    tensors = {}
    for name, entry in json.loads(content[8:start]).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            dtype = ir.DataType[WEIGHT_TYPES[entry["dtype"]]].numpy()
            values = np.frombuffer(content[start + first : start + last], dtype)
            tensors[name] = values.reshape(entry["shape"]).astype(np.float32)
    return tensors
