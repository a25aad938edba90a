"""Read the modules and the text settings from the config files of sentence-transformers."""

from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ptqflow.data.files.text import read_json_text
from ptqflow.data.model_config.config import ModelConfig, refuse_unknown, typed, unsupported
from ptqflow.utils.errors import InputError

MODULES, MODEL_CONFIG = "modules.json", "config_sentence_transformers.json"
MODEL_KEYS = """__version__ model_type prompts default_prompt_name truncate_dim similarity_fn_name
activation_fn requirements""".split()
# Early sentence-transformers named this config after the architecture: sentence_xlnet_config.json.
ARCHITECTURES = "bert roberta distilbert camembert albert xlm-roberta xlnet".split()
TOKENIZER_ARGUMENTS = ("tokenizer_args", "processor_kwargs")
TRANSFORMER_KEYS = """max_seq_length do_lower_case transformer_task modality_config
module_output_name unpad_inputs backend model_args model_kwargs config_args config_kwargs""".split()


class Module(NamedTuple):
    # The class name of a built-in module, or the full import path of any other.
    kind: str
    folder: PurePosixPath

    def file(self, name: str) -> str:
        return str(self.folder / name)


class TextSettings(NamedTuple):
    max_tokens: int | None
    lowercase: bool
    # This is put in front of every text, such as "query: ".
    prompt: str
    # These override tokenizer_config.json.
    tokenizer_arguments: dict[str, Any]


def read_modules(config: ModelConfig) -> list[Module]:
    if (file := config.find(MODULES)) is None:
        return []
    try:
        listed = [(m["type"].split("."), PurePosixPath(m["path"])) for m in read_json_text(file)]
    except (LookupError, TypeError, AttributeError) as error:
        cure = "Copy it from the model's repository."
        raise InputError(f"{file} is not a list of modules.\n{cure}") from error
    modules = []
    for names, folder in listed:
        if folder.is_absolute() or ".." in folder.parts:
            raise unsupported(MODULES, "path", str(folder), "Keep modules in the model's folder.")
        is_builtin = names[0] == "sentence_transformers"
        modules.append(Module(names[-1] if is_builtin else ".".join(names), folder))
    return modules


def read_text_settings(config: ModelConfig) -> TextSettings:
    modules, file, settings = read_modules(config), "", dict[str, Any]()
    first = modules[0] if modules else Module("Transformer", PurePosixPath())
    if first.kind not in ("Transformer", "MLMTransformer"):
        raise unsupported(MODULES, "type", first.kind)
    for name in ARCHITECTURES if modules else ARCHITECTURES[:1]:
        if settings := config.read(file := first.file(f"sentence_{name}_config.json")):
            break
    refuse_unknown(file, settings, [*TRANSFORMER_KEYS, *TOKENIZER_ARGUMENTS])
    # With this modality the library wraps each text in a chat template, which ptqflow does not do.
    if "message" in typed(file, settings, "modality_config", dict, {}):
        raise unsupported(file, "modality_config", "message")
    arguments: dict[str, Any] = {}
    if settings.get("transformer_task") in ("text-generation", "any-to-any"):
        arguments["padding_side"] = "left"
    for key in TOKENIZER_ARGUMENTS:
        arguments |= typed(file, settings, key, dict, {})
    limit = arguments.get("model_max_length") or typed(file, settings, "max_seq_length", int)
    return TextSettings(limit, bool(settings.get("do_lower_case")), _prompt(config), arguments)


def _prompt(config: ModelConfig) -> str:
    """Return the default prompt, the only one that sentence-transformers applies unasked."""
    settings = config.read(MODEL_CONFIG)
    refuse_unknown(MODEL_CONFIG, settings, MODEL_KEYS)
    prompts = typed(MODEL_CONFIG, settings, "prompts", dict, {})
    if (name := typed(MODEL_CONFIG, settings, "default_prompt_name", str)) is None:
        return ""
    if name not in prompts:
        raise unsupported(MODEL_CONFIG, "default_prompt_name", name, "Add it to the prompts.")
    return str(prompts[name] or "")
