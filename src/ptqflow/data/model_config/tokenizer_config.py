"""Apply tokenizer_config.json and the tokenizer class's own rules, as transformers does."""

import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import ByteLevel, Metaspace, Sequence, WhitespaceSplit

from ptqflow.data.model_config.config import ModelConfig, refuse_unknown, typed, unsupported

Settings = dict[str, Any]

FILE = "tokenizer_config.json"
FOLLOWED_KEYS = """tokenizer_class model_max_length max_len padding_side truncation_side
model_input_names added_tokens_decoder additional_special_tokens extra_special_tokens
model_specific_special_tokens split_special_tokens chat_template add_prefix_space legacy
do_lower_case strip_accents tokenize_chinese_chars keep_accents""".split()
# These keys are safe to ignore. They affect only decoding, loading or pure-Python tokenizers, or
# are arguments of a single call that transformers happened to save.
IGNORED_KEYS = """clean_up_tokenization_spaces spaces_between_special_tokens errors trim_offsets
response_schema response_template chat_control_tokens use_default_system_prompt name_or_path
_name_or_path _commit_hash _from_auto special_tokens_map_file tokenizer_file full_tokenizer_file
vocab_file merges_file processor_class _processor_class backend is_local local_files_only from_slow
use_fast trust_remote_code cache_dir revision device_map torch_dtype dtype vocab_size extra_ids
do_basic_tokenize never_split sp_model_kwargs vocab_type remove_space wordpieces_prefix max_length
stride padding truncation truncation_strategy pad_to_multiple_of pad_token_type_id return_tensors
return_token_type_ids return_attention_mask add_special_tokens tool_parser_type unk_id offset
mask_token_sent model_type tokenizer_name token subfolder force_download
clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output""".split()
# transformers saves every argument of from_pretrained, even those that no tokenizer reads.
IGNORED_KEYS += """problem_type num_labels id2label label2id config task device fast use_cache
from_pt from_tf low_cpu_mem_usage attn_implementation ignore_mismatched_sizes load_in_4bit
load_in_8bit resume_download transformers_version _from_pipeline verbose batched return_dict
return_offsets_mapping return_special_tokens_mask return_length pad_to_max_length""".split()
# Each of these keys is accepted only with the value given here, at which it has no effect.
NEUTRAL = dict.fromkeys(("split_by_punct", "fix_mistral_regex", "sanitize_control_tokens"), False)
NEUTRAL["clean_text"] = True
TOKEN_KEY = re.compile(r".*_token(_id)?")
TOKEN_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")

# Below, a tokenizer class goes by its short name: "bert" for BertTokenizer. See `class_name`.
GENERIC = "pretrained"
BERT = """bert distilbert electra mobilebert squeezebert convbert layoutlm lxmert mpnet funnel
splinter dprcontextencoder dprquestionencoder dprreader ernie megatronbert nomicbert""".split()
BYTE_LEVEL = "gpt2 roberta bart longformer led deberta gptneox codegen mvp".split()
SPLITS_AT_SPACES = "t5 mt5 xlmroberta camembert albert rembert xlnet".split()
PADS_LEFT = "llama codellama gemma cohere xlnet siglip2 bloom".split()
# These classes ignore add_bos_token and add_eos_token, even if the config file sets them.
FIXED_SPECIAL_TOKENS = [*BERT, *"roberta xlmroberta bart deberta debertav2 t5 clip".split()]
# These classes insert a language or task token in Python code, which ptqflow does not reproduce.
UNSUPPORTED = "mbart mbart50 nllb m2m100 seamlessm4t whisper".split()
# The SentencePiece classes that read the casing keys, with their defaults.
CASING = {
    "albert": {"do_lower_case": True, "keep_accents": False},
    "xlnet": {"do_lower_case": False, "keep_accents": False},
    "rembert": {"do_lower_case": False, "keep_accents": True},
    "debertav2": {"do_lower_case": False},
}
SAVE_AGAIN = "Load the tokenizer with transformers and save it again, or remove the key."


def read_settings(config: ModelConfig, chosen: str | None) -> Settings:
    settings = _read_beside(config, FILE, chosen)
    if "added_tokens_decoder" not in settings:
        settings |= _read_beside(config, "special_tokens_map.json", chosen)
        if added := _read_beside(config, "added_tokens.json", chosen):
            settings["added_tokens_decoder"] = {n: {"content": t} for t, n in added.items()}
    return settings


def class_name(settings: Settings, config_json: Settings) -> str:
    """Return a short name such as "bert" for BertTokenizerFast, or GENERIC with no settings."""
    if not settings:
        return GENERIC
    named = settings.get("tokenizer_class") or config_json.get("tokenizer_class")
    name = str(named or config_json.get("model_type") or "").lower()
    return re.sub(r"tokenizer(fast)?$|[_-]", "", name)


def check_keys(settings: Settings, name: str) -> None:
    if name in UNSUPPORTED:
        raise unsupported(FILE, "tokenizer_class", settings.get("tokenizer_class", name))
    known = [*FOLLOWED_KEYS, *IGNORED_KEYS, *filter(TOKEN_KEY.fullmatch, settings)]
    known += [key for key, value in NEUTRAL.items() if settings.get(key) == value]
    if "AutoTokenizer" not in typed(FILE, settings, "auto_map", dict, {}):
        known.append("auto_map")
    refuse_unknown(FILE, settings, known)


def special_tokens(settings: Settings) -> dict[str, str]:
    """Return the text of each special token by its key, such as bos_token."""
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        named |= settings[key] if isinstance(settings.get(key), dict) else {}
    return {key: text for key, token in named.items() if (text := _content(token))}


def configure(tokenizer: Tokenizer, settings: Settings, name: str, model_type: Any) -> None:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # BPE dropout is for training, and would give different tokens on each run.
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    _set_casing(tokenizer, settings, name)
    _set_spacing(tokenizer, settings, name, model_type)
    _add_tokens(tokenizer, settings)
    tokenizer.encode_special_tokens = typed(FILE, settings, "split_special_tokens", bool, False)


def _set_casing(tokenizer: Tokenizer, settings: Settings, name: str) -> None:

    if name in BERT:
        tokenizer.normalizer = BertNormalizer(
            handle_chinese_chars=typed(FILE, settings, "tokenize_chinese_chars", bool, True),
            strip_accents=typed(FILE, settings, "strip_accents", bool),
            lowercase=typed(FILE, settings, "do_lower_case", bool, True),
        )
    actual = {
        "do_lower_case": "A" not in _normalized(tokenizer, "A"),
        "keep_accents": not _normalized(tokenizer, "é").endswith("e"),
    }
    # Refuse casing settings that contradict tokenizer.json. With no class name, check both keys.
    for key, default in (CASING.get(name, {}) if name else actual).items():
        if (wanted := typed(FILE, settings, key, bool, default)) != actual[key]:
            raise unsupported(FILE, f"{key}, unlike tokenizer.json,", wanted, SAVE_AGAIN)


def _set_spacing(tokenizer: Tokenizer, settings: Settings, name: str, model_type: Any) -> None:

    wanted, splitter = typed(FILE, settings, "add_prefix_space", bool), tokenizer.pre_tokenizer
    if name in SPLITS_AT_SPACES and isinstance(splitter, Metaspace):
        tokenizer.pre_tokenizer = splitter = Sequence([WhitespaceSplit(), splitter])
    # Other model types name LlamaTokenizer too, but transformers changes spacing only for Llama.
    is_llama = name == "llama" and model_type in ("llama", None)
    if name in BYTE_LEVEL and isinstance(splitter, ByteLevel):
        splitter.add_prefix_space = bool(wanted)
    elif is_llama and getattr(tokenizer.model, "byte_fallback", False):
        scheme = "never" if wanted is False else "always" if settings.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = Metaspace(prepend_scheme=scheme, split=False)
    elif wanted is not None:
        text = _normalized(tokenizer, "a b")
        text = "".join(word for word, _ in splitter.pre_tokenize_str(text)) if splitter else text
        marks = [character in "▁Ġ" for character in text]
        if any(marks) and marks[0] != wanted:
            raise unsupported(FILE, "add_prefix_space, unlike tokenizer.json,", wanted, SAVE_AGAIN)


def _add_tokens(tokenizer: Tokenizer, settings: Settings) -> None:
    """Register the added tokens, which are matched before a text is split into words."""
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    listed = typed(FILE, settings, "added_tokens_decoder", dict, {})
    # Add them in the order of their ids, which JSON stores as strings.
    for number in sorted(listed, key=lambda number: str(number).zfill(12)):
        token = typed(FILE, listed, number, dict, {})
        content = typed(FILE, token, "content", str, "")
        if len(token) > 1 or content not in present:
            flags = {key: token[key] for key in TOKEN_FLAGS if key in token}
            tokenizer.add_tokens([AddedToken(**flags)])
        if str(tokenizer.token_to_id(content)) != str(number):
            raise unsupported(FILE, "added_tokens_decoder", {number: content}, SAVE_AGAIN)
        present.add(content)
    named = list(special_tokens(settings).values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        named += map(_content, settings[key]) if isinstance(settings.get(key), list) else []
    # Skip a token that the vocabulary lacks, since the model has no embedding for it.
    known = (text for text in named if tokenizer.token_to_id(text) is not None)
    tokenizer.add_special_tokens([text for text in known if text not in present])


def _content(token: Any) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _normalized(tokenizer: Tokenizer, text: str) -> str:
    return str(tokenizer.normalizer.normalize_str(text)) if tokenizer.normalizer else text


def find_beside(config: ModelConfig, name: str, chosen: str | None) -> Path | None:
    """Look beside the tokenizer.json that the user has `chosen`, and then beside the model."""
    path = Path(chosen).expanduser().with_name(name) if chosen else None
    return config.find(name, str(path) if path and path.is_file() else None)


def _read_beside(config: ModelConfig, name: str, chosen: str | None) -> Settings:
    return config.read(name) if find_beside(config, name, chosen) else {}
