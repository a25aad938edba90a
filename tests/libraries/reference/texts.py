"""Tokenizers as transformers saves them, and what it and sentence-transformers make of texts."""

import json
import shutil

import numpy as np
import sentence_transformers
import tokenizers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules

TEXTS = [
    "Héllo World",
    "The CAT sat on the mat, and the dog didn't. " * 3,
    "a 中文 text with </s> and [SEP] in it",
    "the dog sat on a mat. " * 600 + "The end",
]
PAIR = ["Who sat on the mat?", TEXTS[1]]
FIXED_LENGTH = 24
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Who sat on the <mat>?"},
    {"role": "assistant", "content": "The cat."},
]
TOOLS = [{"type": "function", "function": {"name": "café", "parameters": {"b": "<", "a": 1}}}]

# The class, its kind of vocabulary, and the keys to write into its saved config. None removes one.
TOKENIZERS = {
    name: (f"{name}Tokenizer", kind, {})
    for kind, names in {
        "words": "Bert DistilBert MPNet Funnel",
        "bytes": "GPT2 Roberta GPTNeoX Qwen2 Deberta Cohere CLIP",
        "pieces": "Llama Gemma",
        "unigram": "T5 XLMRoberta Albert XLNet DebertaV2 Camembert MBart",
    }.items()
    for name in names.split()
} | {
    "cased": ("BertTokenizer", "words", {"do_lower_case": False}),
    "accents": ("BertTokenizer", "words", {"strip_accents": False}),
    "chinese": ("BertTokenizer", "words", {"tokenize_chinese_chars": False}),
    "left": ("BertTokenizer", "words", {"padding_side": "left", "truncation_side": "left"}),
    "split": ("BertTokenizer", "words", {"split_special_tokens": True}),
    "no_segments": ("BertTokenizer", "words", {"model_input_names": ["input_ids"]}),
    "leftovers": ("BertTokenizer", "words", {}),
    "prefix": ("RobertaTokenizer", "bytes", {"add_prefix_space": True}),
    "pad_word": ("GPT2Tokenizer", "bytes", {"pad_token": "t"}),
    "legacy": ("LlamaTokenizer", "pieces", {"legacy": True}),
    "no_prefix": ("LlamaTokenizer", "pieces", {"add_prefix_space": False}),
    "default_side": ("LlamaTokenizer", "pieces", {"padding_side": None}),
    "add_eos": ("LlamaTokenizer", "pieces", {"add_eos_token": True}),
    "albert_cased": ("AlbertTokenizer", "unigram", {"do_lower_case": False}),
    "xlmr_no_prefix": ("XLMRobertaTokenizer", "unigram", {"add_prefix_space": False}),
}
TEMPLATES = {
    "roles": "{% for m in messages %}\n  {% if m.role == 'system' %}{% continue %}{% endif %}\n"
    "{{ bos_token + m.role }}\n{{ m.content | trim }}{{ eos_token }}\n{% endfor %}\n"
    "{% if add_generation_prompt %}assistant{% endif %}\n",
    "generation": "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}\n"
    "  {%- generation -%} {{ m.content }} {% endgeneration %}\n"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
    "tools": {
        "default": "no tools",
        "tool_use": "{{ tools | tojson }}{{ tools[0] | tojson(indent=2) }}"
        "{% set n = namespace(i=0) %}{% for m in messages %}{% set n.i = n.i + 1 %}"
        "{{ n.i }} {{ m['content'] }}{% endfor %}",
    },
}
WIDTH = 8
PROMPT = {"prompts": {"query": "the dog: "}, "default_prompt_name": "query"}


def heads():
    """The modules behind the Transformer, and the model's own settings."""
    pooling, dense = modules.Pooling, modules.Dense
    made = {mode: ([pooling(WIDTH, mode)], {}) for mode in pooling.POOLING_MODES}
    return made | {
        "joined": ([pooling(WIDTH, ("max", "cls", "mean_sqrt_len_tokens"))], {}),
        "dense": ([pooling(WIDTH), dense(WIDTH, 6), modules.Normalize(), dense(6, 4, False)], {}),
        "gelu": ([pooling(WIDTH), dense(WIDTH, 6, activation_function=torch.nn.GELU())], {}),
        "truncated": ([pooling(WIDTH), modules.Normalize()], {"truncate_dim": 3}),
        "prompt": ([pooling(WIDTH)], PROMPT),
        "prompt_left_out": ([pooling(WIDTH, ("weightedmean", "cls"), False)], PROMPT),
        "layer_norm": ([pooling(WIDTH), modules.LayerNorm(WIDTH)], {}),
        "residual": ([pooling(WIDTH), dense(WIDTH, WIDTH, use_residual=True)], {}),
    }


def vocabulary(kind):
    """The arguments of a tokenizer's class."""
    letters = sorted({*"".join(TEXTS + PAIR), *"".join(TEXTS + PAIR).lower()} - {" "})
    words = ["the", "cat", "hello", "Hello", "héllo", "World", "world"]
    if kind == "words":
        special = "[PAD] [UNK] [CLS] [SEP] [MASK] <s> </s> <pad> <unk> <mask> <cls> <sep>".split()
        tokens = [*special, *letters, *(f"##{letter}" for letter in letters), *words]
        return {"vocab": {token: n for n, token in enumerate(tokens)}}
    if kind == "unigram":
        special = "<s> <pad> </s> <unk> [CLS] [SEP] <cls> <sep> ▁".split()
        tokens = [*special, *letters, *(f"▁{word}" for word in words)]
        return {"vocab": [(token, -1.0) for token in tokens]}
    space = "Ġ" if kind == "bytes" else "▁"
    merges = [("t", "h"), ("th", "e"), (space, "the"), ("a", "t"), (space, "H")]
    if kind == "bytes":
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        letters += [f"{letter}</w>" for letter in letters]
    else:
        letters += [space, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens = ["<unk>", "<s>", "</s>", "<pad>", *letters, *map("".join, merges)]
    return {"vocab": {token: n for n, token in enumerate(tokens)}, "merges": merges}


def edit(file, changes):
    content = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({k: v for k, v in content.items() if v is not None}))


def write_tokenizer(folder, name, kind, changes):
    more = {"add_bos_token": True, "pad_token": "<pad>"} if name == "LlamaTokenizer" else {}
    made = getattr(transformers, name)(**vocabulary(kind), model_max_length=32, **more)
    if made.pad_token is None:
        made.pad_token = made.eos_token
    if folder.name == "leftovers":
        made(TEXTS[0], truncation=True, padding="max_length", max_length=6, padding_side="left")
    made.save_pretrained(folder)
    edit(folder / "tokenizer_config.json", changes)
    loaded = transformers.AutoTokenizer.from_pretrained(folder)
    fixed = {"truncation": True, "padding": "max_length", "max_length": FIXED_LENGTH}
    return {
        "free": dict(loaded(TEXTS, truncation=True)),
        "fixed": dict(loaded(TEXTS, **fixed)),
        "pair": dict(loaded(PAIR[:1], PAIR[1:], **fixed, return_token_type_ids=changes == {})),
    }


def write_chat(folder, template):
    made = transformers.LlamaTokenizer(**vocabulary("pieces"), add_bos_token=True)
    made.chat_template = template
    made.save_pretrained(folder)
    loaded = transformers.AutoTokenizer.from_pretrained(folder)
    return loaded.apply_chat_template(CHAT, tools=TOOLS)["input_ids"]


def write_sentence_models(folder):
    """A cased tokenizer, which sentence-transformers is told to lower-case for."""
    torch.manual_seed(0)
    base, words = folder / "base", vocabulary("words")
    transformers.BertTokenizer(**words, do_lower_case=False).save_pretrained(base)
    sizes = dict.fromkeys(("hidden_size", "intermediate_size"), WIDTH)
    config = transformers.BertConfig(
        vocab_size=len(words["vocab"]), num_hidden_layers=1, num_attention_heads=1, **sizes
    )
    transformers.BertModel(config).save_pretrained(base)
    first = modules.Transformer(str(base), model_kwargs={"use_kernels": False})
    for name, (later, settings) in heads().items():
        place = folder / name
        model = sentence_transformers.SentenceTransformer(modules=[first, *later], **settings)
        model.save(str(place), create_model_card=False)
        edit(place / "sentence_bert_config.json", {"max_seq_length": 20, "do_lower_case": True})
        model = sentence_transformers.SentenceTransformer(
            str(place), device="cpu", model_kwargs={"use_kernels": False}
        )
        features = model.preprocess(TEXTS, prompt=model.prompts.get(model.default_prompt_name))
        with torch.no_grad():
            tokens = model[0](dict(features))["token_embeddings"]
        np.savez(
            place / "wanted.npz",
            ids=features["input_ids"],
            mask=features["attention_mask"],
            tokens=tokens,
            vectors=model.encode(TEXTS),
        )
    shutil.rmtree(base)


def write(folder):
    wanted = {"texts": TEXTS, "pair": PAIR, "chat": {"messages": CHAT, "tools": TOOLS}}
    wanted["tokenizers"] = {
        case: write_tokenizer(folder / "tokenizers" / case, *rest)
        for case, rest in TOKENIZERS.items()
    }
    wanted["chats"] = {
        case: write_chat(folder / "chats" / case, template) for case, template in TEMPLATES.items()
    }
    write_sentence_models(folder / "sentences")
    (folder / "wanted.json").write_text(json.dumps(wanted))
