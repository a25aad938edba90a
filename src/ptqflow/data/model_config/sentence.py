"""What the files of sentence-transformers say of a model's texts, and which modules it has."""

from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ptqflow.data.files.text import read_json_text
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.model_config.keys import refuse_unknown, typed, unsupported
from ptqflow.utils.errors import InputError

MODULES, MODEL_CONFIG = "modules.json", "config_sentence_transformers.json"
MODEL_KEYS = """__version__ model_type prompts default_prompt_name truncate_dim similarity_fn_name
activation_fn requirements""".split()
# Early releases named the Transformer module's file after the architecture.
ARCHITECTURES = "bert roberta distilbert camembert albert xlm-roberta xlnet".split()
TOKENIZER_ARGUMENTS = ("tokenizer_args", "processor_kwargs")
TRANSFORMER_KEYS = """max_seq_length do_lower_case transformer_task modality_config
module_output_name unpad_inputs backend model_args model_kwargs config_args config_kwargs""".split()


class Module(NamedTuple):
    # The class's name alone if it is the library's, and else its whole path.
    kind: str
    folder: PurePosixPath

    def file(self, name: str) -> str:
        return str(self.folder / name)


class TextSettings(NamedTuple):
    max_tokens: int | None
    lowercase: bool
    # Put in front of each text.
    prompt: str
    # These overrule tokenizer_config.json.
    tokenizer_arguments: dict[str, Any]


def read_modules(model_config: ModelConfig) -> list[Module]:
    if (file := model_config.find(MODULES)) is None:
        return []
    try:
        listed = [
            (own["type"].split("."), PurePosixPath(own["path"])) for own in read_json_text(file)
        ]
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{file} is no list of modules.\nCopy it from the model's repository."
        ) from error
    modules = []
    for names, folder in listed:
        if folder.is_absolute() or ".." in folder.parts:
            raise unsupported(MODULES, "path", str(folder), "Keep modules in the model's folder.")
        is_builtin = names[0] == "sentence_transformers"
        modules.append(Module(names[-1] if is_builtin else ".".join(names), folder))
    return modules


def read_text_settings(model_config: ModelConfig) -> TextSettings:
    modules, file, config = read_modules(model_config), "", dict[str, Any]()
    first = modules[0] if modules else Module("Transformer", PurePosixPath())
    if first.kind not in ("Transformer", "MLMTransformer"):
        raise unsupported(MODULES, "type", first.kind)
    for name in ARCHITECTURES if modules else ARCHITECTURES[:1]:
        if config := model_config.read(file := first.file(f"sentence_{name}_config.json")):
            break
    refuse_unknown(file, config, [*TRANSFORMER_KEYS, *TOKENIZER_ARGUMENTS])
    # With it, each text would become a conversation.
    if "message" in typed(file, config, "modality_config", dict, {}):
        raise unsupported(file, "modality_config", "message")
    arguments: dict[str, Any] = {}
    if config.get("transformer_task") in ("text-generation", "any-to-any"):
        arguments["padding_side"] = "left"
    for key in TOKENIZER_ARGUMENTS:
        arguments |= typed(file, config, key, dict, {})
    limit = arguments.get("model_max_length") or typed(file, config, "max_seq_length", int)
    return TextSettings(limit, bool(config.get("do_lower_case")), _prompt(model_config), arguments)


def _prompt(model_config: ModelConfig) -> str:
    """The other prompts apply only where the caller names them."""
    config = model_config.read(MODEL_CONFIG)
    refuse_unknown(MODEL_CONFIG, config, MODEL_KEYS)
    prompts = typed(MODEL_CONFIG, config, "prompts", dict, {})
    if (name := typed(MODEL_CONFIG, config, "default_prompt_name", str)) is None:
        return ""
    if name not in prompts:
        raise unsupported(MODEL_CONFIG, "default_prompt_name", name, "Add it to the prompts.")
    return str(prompts[name] or "")
