"""A task's figures for given outputs, and small models with the files that describe them."""

import json

import numpy as np
import onnx
from nets import Net
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import ptqflow
from ptqflow.data.samples import Batch
from ptqflow.tasks.metrics import as_figures

WORDS = ["[PAD]", "[UNK]", "[CLS]", *'good bad fine dull film plot is the , . é "'.split()]
LETTERS = ["<pad>", "|", "A", "B", "C"]


def scored(task, wanted, got, labels, feed=None, resamples=100):
    """Each side has one sample's output, or its outputs by name, for each label."""
    seen = []
    for before, after, label in zip(wanted, got, labels, strict=True):
        sides = (
            own if isinstance(own, dict) else {"y": np.asarray(own)} for own in (before, after)
        )
        seen += task.observe(*sides, Batch(feed or {}, ["sample"], [label]))
    return as_figures(task.scores(seen, labels, resamples))


def evaluated(model, data, evaluation=None, scoring=None, **options):
    module = ptqflow.quantize(model, data, effort="fast", **options)
    return module.evaluate(evaluation or data, latency_runs=2, **scoring or {})


def saved(model, folder, **files):
    """With JSON files beside it, by their stems."""
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder / "model.onnx"


def ports_model(folder, inputs, output="y", **files):
    """For tests of what is fed. `inputs` has a shape and a type by name."""
    net = Net()
    net.inputs.clear()
    first, *_ = [net.input(name, *rest) for name, rest in inputs.items()]
    y = net.op("Unsqueeze", net.op("Cast", first, to=1), net.ints(-1))
    net.nodes.append(onnx.helper.make_node("Identity", [y], [output]))
    return saved(net.model(output), folder, **files)


def save_tokenizer(folder, starts=True):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.Lowercase(),
        pre_tokenizers.Whitespace(),
    )
    if starts:
        tokenizer.post_processor = processors.TemplateProcessing(
            "[CLS] $A", "[CLS] $A $B:1", [("[CLS]", 2)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))


def sentiment_model(folder, tokens="tokens"):
    """It counts good words against bad ones. Its classes are not in sorted order."""
    net = Net()
    net.inputs.clear()
    ids, mask = (net.input(n, ("batch", tokens), np.int64) for n in ("input_ids", "attention_mask"))
    table = net.rng.normal(0, 0.01, (len(WORDS), 32))
    table[3:7, 0] = 1, -1, 1, -1
    weights = net.op("Unsqueeze", net.op("Cast", mask, to=1), net.ints(2))
    words = net.op("Mul", net.op("Gather", net.const(table), ids), weights)
    head = net.rng.normal(0, 0.01, (32, 2))
    head[0] = 1, -1
    logits = net.op("MatMul", net.op("ReduceMean", words, axes=[1], keepdims=0), net.const(head))
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {0: "POS", 1: "NEG"}}
    path = saved(net.model(logits), folder, config=config)
    save_tokenizer(folder)
    return path


def reviews(count=24):
    adjectives = ["good", "bad", "fine", "dull"]
    return [(f"the film is {'plot ' * (n // 4)}{adjectives[n % 4]} .", n % 2) for n in range(count)]


def tone_model(folder):
    """Each 10 ms of sound gives the token whose pitch it has: 500 Hz for the first, and so on."""
    net = Net(("samples",), batch=1)
    phases = 2 * np.pi * np.outer(500 * np.arange(1, 6), np.arange(160) / 16000)
    filters = np.concatenate([np.sin(phases), np.cos(phases)])[:, None] / 80
    x = net.op("Conv", net.op("Unsqueeze", net.x, net.ints(1)), net.const(filters), strides=[160])
    power = net.op("Transpose", net.op("Mul", x, x), perm=[0, 2, 1])
    logits = net.op("MatMul", power, net.const(np.tile(np.eye(5), (2, 1))))
    return saved(
        net.model(logits),
        folder,
        config={"architectures": ["Wav2Vec2ForCTC"]},
        preprocessor_config={"sampling_rate": 16000, "do_normalize": True},
        vocab={letter: n for n, letter in enumerate(LETTERS)},
    )


def tones(text, rate=16000):
    tokens = [
        token for letter in text.upper().replace(" ", "|") for token in (LETTERS.index(letter), 0)
    ]
    time = np.arange(rate // 25) / rate
    return 0.3 * np.concatenate([np.sin(2 * np.pi * 500 * (token + 1) * time) for token in tokens])
