"""Our token ids and sentence vectors equal those of transformers and sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
from scoring import ports_model

import ptqflow
from ptqflow.data.facts import DataFacts
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.samples import Batch
from ptqflow.tasks.embedding import Embedding

pytestmark = pytest.mark.full

INPUTS = "input_ids", "attention_mask", "token_type_ids"
TOKENIZERS = """Bert DistilBert MPNet Funnel GPT2 Roberta GPTNeoX Qwen2 Deberta Cohere CLIP Llama
Gemma T5 XLMRoberta Albert XLNet DebertaV2 Camembert cased accents chinese left split no_segments
leftovers prefix pad_word legacy no_prefix default_side""".split()
HEADS = """cls max mean mean_sqrt_len_tokens weightedmean lasttoken joined dense gelu truncated
prompt prompt_left_out""".split()


@pytest.fixture(scope="module")
def wanted(references):
    return json.loads((references / "wanted.json").read_text())


@pytest.fixture
def model_of(references, tmp_path):
    def make(case, length="tokens", output="last_hidden_state"):
        shutil.copytree(references / case, tmp_path / "model", dirs_exist_ok=True)
        inputs = dict.fromkeys(INPUTS, (("batch", length), np.int64))
        return ports_model(tmp_path / "model", inputs, output)

    return make


def fed(model, source):
    feeds = list(ptqflow.CalibrationReader(model, source, "auto"))
    return {name: [row.tolist() for feed in feeds for row in feed[name]] for name in INPUTS}


@pytest.mark.parametrize("case", TOKENIZERS)
def test_a_tokenizer_gives_the_same_inputs(case, wanted, model_of, tmp_path):
    pairs = tmp_path / "pair.jsonl"
    pairs.write_text(json.dumps(dict(zip(("text", "text_pair"), wanted["pair"], strict=True))))
    for form, theirs in wanted["tokenizers"][case].items():
        model = model_of(f"tokenizers/{case}", "tokens" if form == "free" else 24)
        ours = fed(model, pairs if form == "pair" else wanted["texts"])
        assert "input_ids" in theirs and {name: ours[name] for name in theirs} == theirs, form


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("tokenizers/MBart", "tokenizer_class"),
        ("tokenizers/add_eos", "add_eos_token"),
        ("tokenizers/albert_cased", "do_lower_case"),
        ("tokenizers/xlmr_no_prefix", "add_prefix_space"),
        ("sentences/layer_norm", "LayerNorm"),
        ("sentences/residual", "use_residual"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(case, name, wanted, model_of):
    with pytest.raises(ptqflow.InputError, match=name):
        fed(model_of(case), wanted["texts"])


@pytest.mark.parametrize("case", ["roles", "generation", "tools"])
def test_a_chat_template_gives_the_same_tokens(case, wanted, model_of, tmp_path):
    (tmp_path / "chat.jsonl").write_text(json.dumps(wanted["chat"]))
    model, recipe = model_of(f"chats/{case}"), {"task": "language", "max_tokens": 512}
    (feed,) = ptqflow.CalibrationReader(model, tmp_path / "chat.jsonl", recipe)
    assert feed["input_ids"].tolist() == [wanted["chats"][case]]


@pytest.mark.parametrize("case", HEADS)
def test_a_sentence_model_gives_the_same_inputs_and_vectors(case, wanted, model_of):
    model = model_of(f"sentences/{case}")
    theirs = dict(np.load(model.with_name("wanted.npz")))
    rows = zip(theirs["ids"], theirs["mask"], strict=True)
    assert fed(model, wanted["texts"])["input_ids"] == [ids[m == 1].tolist() for ids, m in rows]
    task = Embedding(DataFacts(task="embedding").with_pooling(ModelConfig(model)))
    outputs, names = {"last_hidden_state": theirs["tokens"]}, wanted["texts"]
    batch = Batch({"attention_mask": theirs["mask"]}, names, [None] * len(names))
    ours = [before for before, _ in task.observe(outputs, outputs, batch)]
    vectors = theirs["vectors"] / np.linalg.norm(theirs["vectors"], axis=1, keepdims=True)
    np.testing.assert_allclose(ours, vectors, atol=1e-5)
