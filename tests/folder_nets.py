"""Tiny export folders with random weights, in the forms that the real exporters give them.

Each of `whisper`, `t5`, `decoder`, `genai` and `embedder` fills a folder and returns its path.
`as_web` and `as_sentence_model` rearrange one. `write_texts` and `write_recordings` make data.
"""

import csv
import json

import numpy as np
import onnx
import soundfile
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

WORDS, WIDTH, HEADS, LAYERS, PLACES = 256, 64, 2, 2, 128
HEAD = WIDTH // HEADS
# Whisper hears one second here: 100 frames, which its encoder halves.
MELS, FRAMES, RATE = 80, 100, 16000
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
LEXICON = [first + second for first in SYLLABLES[:4] for second in SYLLABLES]
WHISPER_TOKENS = """endoftext startoftranscript en de translate transcribe startoflm startofprev
nocaptions notimestamps""".split()
KEY_VALUE = ("key", "value")


class Graph:
    """Nodes that read named weights. Two graphs with one `weights` share those of the same name."""

    def __init__(self, weights, is_t5=False):
        self.weights, self.is_t5 = weights, is_t5
        self.nodes, self.inputs, self.outputs, self.used = [], [], [], {}

    def input(self, name, shape, kind=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def tokens(self, name, length):
        return self.input(name, ("batch_size", length), TensorProto.INT64)

    def output(self, name, value, shape):
        for node in self.nodes:
            for names in node.input, node.output:
                names[:] = [name if old == value else old for old in names]
        self.outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def op(self, kind, *inputs, outputs=1, **attributes):
        name = f"/{kind}_{len(self.nodes)}"
        results = [f"{name}_output_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, results, name, **attributes))
        return results[0] if outputs == 1 else results

    def const(self, value, dtype=np.float32):
        return self.op("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def ints(self, *values):
        return self.const(values, np.int64)

    def weight(self, name, shape, spread, mean=0.0):
        if name not in self.weights:
            rng = np.random.default_rng(list(name.encode()))
            self.weights[name] = rng.normal(mean, spread, shape).astype(np.float32)
        self.used[name] = numpy_helper.from_array(self.weights[name], name)
        return name

    def linear(self, x, name, rows=WIDTH, columns=WIDTH, gain=1.0):
        y = self.op("MatMul", x, self.weight(f"{name}.weight", (rows, columns), gain * rows**-0.5))
        return y if self.is_t5 else self.op("Add", self.weight(f"{name}.bias", columns, 0.05), y)

    def norm(self, x, name):
        gain = self.weight(f"{name}.weight", WIDTH, 0.1, mean=1)
        if not self.is_t5:
            return self.op("LayerNormalization", x, gain, self.weight(f"{name}.bias", WIDTH, 0.05))
        power = self.op("ReduceMean", self.op("Pow", x, self.const(2)), self.ints(-1))
        root = self.op("Sqrt", self.op("Add", power, self.const(1e-6)))
        return self.op("Mul", gain, self.op("Mul", x, self.op("Div", self.const(1), root)))

    def gelu(self, x):
        erf = self.op("Erf", self.op("Div", x, self.const(2**0.5)))
        return self.op(
            "Mul", self.op("Mul", x, self.op("Add", erf, self.const(1))), self.const(0.5)
        )

    def heads(self, x, name, gain=1.0):
        split = self.op("Reshape", self.linear(x, name, gain=gain), self.ints(0, 0, HEADS, HEAD))
        return self.op("Transpose", split, perm=[0, 2, 1, 3])

    def keys_and_values(self, x, name):
        return [self.heads(x, f"{name}.{part}") for part in KEY_VALUE]

    def attend(self, x, keys, values, mask, name):
        keys = self.op("Transpose", keys, perm=[0, 1, 3, 2])
        scores = self.op("MatMul", self.heads(x, f"{name}.query", gain=2 * HEAD**-0.5), keys)
        shares = self.op("Softmax", self.op("Add", scores, mask) if mask else scores)
        y = self.op("Transpose", self.op("MatMul", shares, values), perm=[0, 2, 1, 3])
        return self.linear(self.op("Reshape", y, self.ints(0, 0, WIDTH)), f"{name}.out")

    def feed_forward(self, x, name):
        y = self.linear(self.norm(x, f"{name}.norm"), f"{name}.up", columns=2 * WIDTH)
        y = self.op("Relu", y) if self.is_t5 else self.gelu(y)
        return self.op("Add", x, self.linear(y, f"{name}.down", rows=2 * WIDTH))

    def padding(self, mask):
        mask = self.op("Cast", self.op("Unsqueeze", mask, self.ints(1, 2)), to=TensorProto.FLOAT)
        return self.op("Mul", self.op("Sub", self.const(1), mask), self.const(np.finfo("f").min))

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), self.const(axis, np.int64))

    def count(self, start, stop):
        return self.op("Range", start, stop, self.const(1, np.int64))

    def embed(self, ids, places, name):
        words = self.op("Gather", self.weight("shared.weight", (WORDS, WIDTH), 0.25), ids)
        table = self.weight(f"{name}.places", (PLACES, WIDTH), 0.5)
        return self.op("Add", words, self.op("Gather", table, places))

    def encode(self, x, mask):
        for name in (f"encoder.{layer}" for layer in range(LAYERS)):
            y = self.norm(x, f"{name}.norm")
            x = self.op("Add", x, self.attend(y, *self.keys_and_values(y, name), mask, name))
            x = self.feed_forward(x, f"{name}.mlp")
        return self.norm(x, "encoder.norm")

    def head(self, x, tied):
        x, table = self.norm(x, "decoder.norm"), self.weight("shared.weight", (WORDS, WIDTH), 0.25)
        if tied:
            return self.op("MatMul", x, self.op("Transpose", table, perm=[1, 0]))
        self.weights["onnx::MatMul_head"] = self.weights[table].T.copy()
        return self.op("MatMul", x, self.weight("onnx::MatMul_head", None, None))

    def model(self):
        graph = helper.make_graph(self.nodes, "main", self.inputs, self.outputs, self.used.values())
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [helper.make_opsetid("", 18), *(helper.make_opsetid(d, 1) for d in domains)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def _weights(end, frequent):
    """The end token takes the place of one that the model often says, so some texts end early."""
    table = np.random.default_rng(0).normal(0, 0.25, (WORDS, WIDTH)).astype(np.float32)
    table[[end, frequent]] = table[[frequent, end]]
    return {"shared.weight": table}


def _cache_shape(length):
    return "batch_size", HEADS, length, HEAD


def _text_encoder(weights, is_t5):
    g = Graph(weights, is_t5)
    length = "encoder_sequence_length" if is_t5 else "sequence_length"
    ids, mask = g.tokens("input_ids", length), g.tokens("attention_mask", length)
    x = g.embed(ids, g.count(g.const(0, np.int64), g.size(ids, 1)), "encoder")
    if not is_t5:
        types = g.weight("types", (2, WIDTH), 0.1)
        x = g.op("Add", x, g.op("Gather", types, g.tokens("token_type_ids", length)))
    g.output("last_hidden_state", g.encode(x, g.padding(mask)), ("batch_size", length, WIDTH))
    return g.model()


def _sound_encoder(weights):
    g = Graph(weights)
    x = g.input("input_features", ("batch_size", MELS, FRAMES))
    for stride, channels in (1, MELS), (2, WIDTH):
        kernel = g.weight(f"conv{stride}.weight", (WIDTH, channels, 3), 2 * channels**-0.5)
        bias = g.weight(f"conv{stride}.bias", WIDTH, 0.05)
        x = g.gelu(g.op("Conv", x, kernel, bias, kernel_shape=[3], pads=[1, 1], strides=[stride]))
    places = g.weight("encoder.places", (FRAMES // 2, WIDTH), 0.5)
    x = g.encode(g.op("Add", g.op("Transpose", x, perm=[0, 2, 1]), places), None)
    g.output("last_hidden_state", x, ("batch_size", FRAMES // 2, WIDTH))
    return g.model()


def _decoder(weights, family, tied, has_past):
    """`family` is "t5", "whisper", or "gpt2" for a decoder that has no encoder."""
    g, is_alone = Graph(weights, family == "t5"), family == "gpt2"
    own, length = ("", "sequence_length") if is_alone else (".decoder", "decoder_sequence_length")
    past_length, heard = f"past_{length}", "encoder_sequence_length"
    cross_mask = g.padding(g.tokens("encoder_attention_mask", heard)) if g.is_t5 else None
    ids = g.tokens("input_ids", length)
    if not has_past:
        g.input("encoder_hidden_states", ("batch_size", heard, WIDTH))
    sides = {own: past_length} if is_alone else {own: past_length, ".encoder": f"{heard}_out"}
    for layer in range(LAYERS * has_past):
        for side, size in sides.items():
            for part in KEY_VALUE:
                g.input(f"past_key_values.{layer}{side}.{part}", _cache_shape(size))
    zero = g.const(0, np.int64)
    past = g.size(f"past_key_values.0{own}.key", 2) if has_past else zero
    total = g.op("Add", past, g.size(ids, 1))
    places = g.count(past, total)
    is_seen = g.op("LessOrEqual", g.count(zero, total), g.op("Unsqueeze", places, g.ints(1)))
    mask = g.const(0)
    if is_alone:
        mask = g.padding(g.tokens("attention_mask", f"{past_length} + {length}"))
        places = g.tokens("position_ids", length)
    mask = g.op("Where", is_seen, mask, g.const(np.finfo("f").min))
    x, presents = g.embed(ids, places, "decoder"), []
    for layer in range(LAYERS):
        name = f"decoder.{layer}"
        y = g.norm(x, f"{name}.norm")
        cache = g.keys_and_values(y, name)
        if has_past:
            pasts = (f"past_key_values.{layer}{own}.{part}" for part in KEY_VALUE)
            cache = [g.op("Concat", *pair, axis=2) for pair in zip(pasts, cache, strict=True)]
        x = g.op("Add", x, g.attend(y, *cache, mask, name))
        presents.append((f"{layer}{own}", cache, f"{past_length} + {length}"))
        if not is_alone:
            cache = [f"past_key_values.{layer}.encoder.{part}" for part in KEY_VALUE]
            if not has_past:
                cache = g.keys_and_values("encoder_hidden_states", f"{name}.cross")
                presents.append((f"{layer}.encoder", cache, f"{heard}_out"))
            y = g.norm(x, f"{name}.cross.norm")
            x = g.op("Add", x, g.attend(y, *cache, cross_mask, f"{name}.cross"))
        x = g.feed_forward(x, f"{name}.mlp")
    g.output("logits", g.head(x, tied), ("batch_size", length, WORDS))
    for name, cache, size in presents:
        for part, value in zip(KEY_VALUE, cache, strict=True):
            g.output(f"present.{name}.{part}", value, _cache_shape(size))
    return g


def _merged(first, later):
    """One If, as Optimum makes it. With a cache, the encoder's part of it comes out empty."""
    nodes, given = list(later.nodes), {port.name for port in later.outputs}
    empty = numpy_helper.from_array(np.zeros((0, HEADS, 1, HEAD), np.float32))
    names = [port.name for port in first.outputs]
    nodes += [helper.make_node("Constant", [], [n], value=empty) for n in names if n not in given]
    g = Graph({})
    g.inputs = list({port.name: port for port in first.inputs + later.inputs}.values())
    g.outputs, g.used = first.outputs, first.used | later.used
    branches = {
        "then_branch": helper.make_graph(nodes, "with_past", [], first.outputs),
        "else_branch": helper.make_graph(first.nodes, "no_past", [], first.outputs),
    }
    flag = g.input("use_cache_branch", (1,), TensorProto.BOOL)
    g.nodes = [helper.make_node("If", [flag], names, "optimum::if", **branches)]
    return g


def _write(folder, graphs, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    for name, model in graphs.items():
        onnx.save(model, folder / f"{name}.onnx")
    for name, content in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(content), encoding="utf-8")
    return folder


def _decoders(weights, family, merged, tied):
    first, later = (_decoder(weights, family, tied, has_past) for has_past in (False, True))
    graphs = {"decoder_model": first.model(), "decoder_with_past_model": later.model()}
    return graphs | ({"decoder_model_merged": _merged(first, later).model()} if merged else {})


def _word_tokenizer(specials, template):
    words = {word: index for index, word in enumerate([*specials, *LEXICON][:WORDS])}
    tokenizer = Tokenizer(models.WordLevel(words, specials[2]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(specials)
    marks = [(token, words[token]) for token in specials if token in template]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=marks)
    return json.loads(tokenizer.to_str())


def _byte_tokenizer(specials):
    """GPT-2's kind, with the special tokens last. A word is a token for each syllable."""
    merges = [("Ġ", letter) for letter in sorted({syllable[0] for syllable in SYLLABLES})]
    merges += [(start + s[0], s[1]) for start in ("Ġ", "") for s in SYLLABLES]
    pieces = ["Ġ", "Ċ", *map(chr, range(33, 127)), *map("".join, merges)][: WORDS - len(specials)]
    pieces += [f"Ġ{word}" for word in LEXICON][: WORDS - len(specials) - len(pieces)]
    merges = [pair for pair in merges if "".join(pair) in pieces]
    vocabulary = {piece: index for index, piece in enumerate([*pieces, *specials])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    return json.loads(tokenizer.to_str())


def whisper(folder, merged=True, tied=False):
    specials = [f"<|{name}|>" for name in WHISPER_TOKENS]
    ids = {name: index for index, name in enumerate(WHISPER_TOKENS, WORDS - len(specials))}
    end, weights = ids["endoftext"], _weights(ids["endoftext"], 178)
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end)
    tokens |= {"decoder_start_token_id": ids["startoftranscript"]}
    config = {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]}
    config |= {"is_encoder_decoder": True, "d_model": WIDTH, "vocab_size": WORDS}
    config |= {"num_mel_bins": MELS, "max_source_positions": FRAMES // 2}
    config |= {"max_target_positions": PLACES}
    for side in "encoder", "decoder":
        config |= {f"{side}_layers": LAYERS, f"{side}_attention_heads": HEADS}
    generation = {
        "max_length": 24,
        "is_multilingual": True,
        "lang_to_id": {f"<|{name}|>": ids[name] for name in ("en", "de")},
        "task_to_id": {name: ids[name] for name in ("transcribe", "translate")},
        "no_timestamps_token_id": ids["notimestamps"],
        "forced_decoder_ids": [[1, None], [2, ids["transcribe"]]],
        "begin_suppress_tokens": [0, end],
        "suppress_tokens": [1, 2, 7, *range(end + 1, WORDS)],
    }
    features = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": MELS}
    features |= {"chunk_length": 1, "hop_length": 160, "n_fft": 400, "sampling_rate": RATE}
    features |= {"n_samples": RATE, "nb_max_frames": FRAMES, "processor_class": "WhisperProcessor"}
    names = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), specials[0])
    names |= {"tokenizer_class": "WhisperTokenizer", "additional_special_tokens": specials}
    return _write(
        folder,
        {"encoder_model": _sound_encoder(weights)} | _decoders(weights, "whisper", merged, tied),
        config=config | tokens,
        generation_config=generation | tokens,
        preprocessor_config=features,
        tokenizer=_byte_tokenizer(specials),
        tokenizer_config=names,
    )


def t5(folder, merged=True, tied=False):
    weights = _weights(1, 29)
    tokens = {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1}
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}
    config |= {"is_encoder_decoder": True, "d_model": WIDTH, "d_kv": HEAD, "vocab_size": WORDS}
    config |= {"num_heads": HEADS, "num_layers": LAYERS, "num_decoder_layers": LAYERS}
    names = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    settings = {"tokenizer_class": "T5Tokenizer", "model_max_length": PLACES, "extra_ids": 0}
    return _write(
        folder,
        {"encoder_model": _text_encoder(weights, True)} | _decoders(weights, "t5", merged, tied),
        config=config | tokens,
        generation_config=tokens,
        tokenizer=_word_tokenizer(list(names.values()), "$A </s>"),
        tokenizer_config=names | settings,
    )


def _decoder_tokenizer():
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
    settings = {"tokenizer_class": "GPT2Tokenizer", "model_max_length": PLACES}
    return {"tokenizer": _byte_tokenizer(["<|endoftext|>"]), "tokenizer_config": names | settings}


def decoder(folder, tied=True):
    """A language model as Optimum exports it: one graph, whose cache may be empty."""
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id"), WORDS - 1)
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "vocab_size": WORDS}
    config |= {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "n_positions": PLACES}
    graphs = {"model": _decoder(_weights(WORDS - 1, 117), "gpt2", tied, has_past=True).model()}
    return _write(
        folder, graphs, config=config | tokens, generation_config=tokens, **_decoder_tokenizer()
    )


def genai(folder):
    """Llama as onnxruntime-genai builds it: fused operators, external data and no config.json."""
    g = Graph(_weights(WORDS - 1, 47), is_t5=True)
    ids = g.tokens("input_ids", "sequence_length")
    mask = g.tokens("attention_mask", "total_sequence_length")
    lengths = g.op("Sub", g.op("ReduceSum", mask, g.ints(1), keepdims=0), g.ints(1))
    lengths, total = (g.op("Cast", x, to=TensorProto.INT32) for x in (lengths, g.size(mask, 1)))
    angles = np.outer(np.arange(PLACES), 1e4 ** -np.linspace(0, 1, HEAD // 2, endpoint=False))
    g.weights |= {"cos_cache": np.float32(np.cos(angles)), "sin_cache": np.float32(np.sin(angles))}
    rotary = [g.weight(name, None, None) for name in ("cos_cache", "sin_cache")]

    def add_and_norm(x, y, name):
        gain = g.weight(f"{name}.weight", WIDTH, 0.1, mean=1)
        kind = "SkipSimplifiedLayerNormalization"
        normed, _, _, summed = g.op(kind, x, y, gain, outputs=4, domain="com.microsoft")
        g.nodes[-1].output[1:3] = ["", ""]
        return summed, normed

    x, presents = g.op("Gather", g.weight("shared.weight", None, None), ids), {}
    y = g.op("SimplifiedLayerNormalization", x, g.weight("norm", WIDTH, 0.1, mean=1), axis=-1)
    for layer in range(LAYERS):
        name, shape = f"layers.{layer}", ("batch_size", 1, "past_sequence_length", "kv_cache_dim")
        pasts = [g.input(f"past_key_values.{layer}.{part}", shape) for part in KEY_VALUE]
        packed = g.linear(y, f"{name}.qkv", columns=WIDTH + 2 * HEAD)
        sizes = {"num_heads": HEADS, "kv_num_heads": 1, "do_rotary": 1, "domain": "com.microsoft"}
        inputs = packed, "", "", *pasts, lengths, total, *rotary
        y, *cache = g.op("GroupQueryAttention", *inputs, outputs=3, **sizes)
        presents |= {f"present.{layer}.{p}": v for p, v in zip(KEY_VALUE, cache, strict=True)}
        x, y = add_and_norm(x, g.linear(y, f"{name}.out"), f"{name}.attention_norm")
        gate, up = (g.linear(y, f"{name}.{part}", columns=2 * WIDTH) for part in ("gate", "up"))
        y = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up)
        x, y = add_and_norm(x, g.linear(y, f"{name}.down", rows=2 * WIDTH), f"{name}.mlp_norm")
    g.weights["lm_head"] = g.weights["shared.weight"].T.copy()
    logits = g.op("MatMul", y, g.weight("lm_head", None, None))
    g.output("logits", logits, ("batch_size", "sequence_length", WORDS))
    for name, value in presents.items():
        g.output(name, value, ("batch_size", 1, "total_sequence_length", "kv_cache_dim"))
    inputs = {name: name for name in (ids, mask)}
    inputs |= {f"past_{part}_names": f"past_key_values.%d.{part}" for part in KEY_VALUE}
    outputs = {"logits": "logits"} | {f"present_{p}_names": f"present.%d.{p}" for p in KEY_VALUE}
    graph = {"filename": "model.onnx", "inputs": inputs, "outputs": outputs, "head_size": HEAD}
    graph |= {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_key_value_heads": 1}
    graph |= {"num_hidden_layers": LAYERS, "session_options": {"provider_options": []}}
    model = {"type": "llama", "context_length": PLACES, "vocab_size": WORDS, "decoder": graph}
    model |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), WORDS - 1)
    search = {"do_sample": False, "max_length": PLACES, "past_present_share_buffer": True}
    _write(folder, {}, genai_config={"model": model, "search": search}, **_decoder_tokenizer())
    onnx.save(
        g.model(), folder / "model.onnx", save_as_external_data=True, location="model.onnx.data"
    )
    return folder


def embedder(folder):
    config = {"model_type": "bert", "architectures": ["BertModel"], "vocab_size": WORDS}
    config |= {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS}
    names = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "cls", "unk", "sep", "mask")}
    tokenizer = _word_tokenizer(list(names.values()), "[CLS] $A [SEP]")
    steps = {"clean_text": True, "handle_chinese_chars": True, "lowercase": True}
    tokenizer["normalizer"] = {"type": "BertNormalizer", "strip_accents": None} | steps
    pieces = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    tokenizer["model"] |= {"type": "WordPiece"} | pieces
    return _write(
        folder,
        {"model": _text_encoder({}, is_t5=False)},
        config=config | {"max_position_embeddings": PLACES},
        tokenizer=tokenizer,
        tokenizer_config=names | {"tokenizer_class": "BertTokenizer", "model_max_length": PLACES},
    )


def as_web(folder):
    """Move the graphs into onnx/, where transformers.js looks for them."""
    (folder / "onnx").mkdir()
    for path in list(folder.glob("*.onnx*")):
        path.rename(folder / "onnx" / path.name)
    return folder


def as_sentence_model(folder):
    """Turn an embedder into a repository of sentence-transformers."""
    places = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(places.items())
    ]
    pooling = {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True}
    _write(folder / "1_Pooling", {}, config=pooling)
    return _write(as_web(folder), {}, modules=modules, sentence_bert_config={"max_seq_length": 64})


def texts(count=24, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(LEXICON[:240], rng.integers(4, 16))) for _ in range(count)]


def write_texts(folder, count=24, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "texts.txt").write_text("\n".join(texts(count, seed)) + "\n", encoding="utf-8")
    return folder


def write_recordings(folder, count=12, seed=0):
    """Short tunes, with transcripts that have nothing to do with them."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(seed), [("file", "transcript")]
    for index, text in enumerate(texts(count, seed)):
        pitches = np.repeat(rng.uniform(100, 5000, rng.integers(3, 9)), RATE // 8)
        sound = 0.5 * np.sin(2 * np.pi * np.cumsum(pitches) / RATE)
        soundfile.write(folder / f"{index:02}.wav", sound + rng.normal(0, 0.01, len(sound)), RATE)
        rows.append((f"{index:02}.wav", text))
    with (folder / "transcripts.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return folder
