"""The keys of a text model's files are followed, or refused by name."""

import json

import numpy as np
import pytest
from scoring import WORDS, ports_model, save_tokenizer, scored
from tokenizers import Tokenizer, normalizers, pre_tokenizers, processors

import ptqflow
from ptqflow.data.facts import DataFacts
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.texts.tokenizer import MIN_WINDOW, ModelTokenizer
from ptqflow.graph.files import load_model
from ptqflow.tasks.datasets.reader import ReadOptions, read_samples
from ptqflow.tasks.embedding import Embedding

TEXT = "the film is good , the plot is dull"
LANGUAGE = {"task": "language", "max_tokens": 4}


def text_model(folder, length="tokens", has_mask=True, edit=None, **files):
    names = ("input_ids", "attention_mask")[: 1 + has_mask]
    inputs = dict.fromkeys(names, (("batch", length), np.int64))
    model = ports_model(folder, inputs, "last_hidden_state", **files)
    save_tokenizer(folder)
    if edit:
        edit(tokenizer := Tokenizer.from_file(str(folder / "tokenizer.json")))
        tokenizer.save(str(folder / "tokenizer.json"))
    return model


def fed(model, texts=(TEXT,), recipe=None):
    reader = ptqflow.CalibrationReader(model, texts, recipe)
    return [" ".join(WORDS[n] for n in feed["input_ids"][0]) for feed in reader]


def with_leftovers(tokenizer):
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=12)


def cased(tokenizer):
    tokenizer.normalizer = normalizers.NFC()


def with_eos(tokenizer):
    special = [("[CLS]", 2), (".", WORDS.index("."))]
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A .", special_tokens=special)


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({}, "[CLS] the"),
        ({"tokenizer_config": {"model_max_length": 1e30}}, f"[CLS] {TEXT}"),
        ({"tokenizer_config": {"model_max_length": 3}}, "[CLS] the film"),
        ({"tokenizer_config": {"max_len": 3, "truncation_side": "left"}}, "[CLS] is dull"),
        ({"config": {"model_type": "roberta", "max_position_embeddings": 5}}, "[CLS] the film"),
        ({"genai_config": {"model": {"context_length": 3}}}, "[CLS] the film"),
        (
            {
                "tokenizer_config": {"model_max_length": 3},
                "sentence_bert_config": {"max_seq_length": 4},
            },
            "[CLS] the film is",
        ),
    ],
)
def test_texts_are_cut_where_the_library_cuts_them(files, wanted, tmp_path):
    assert fed(text_model(tmp_path, edit=with_leftovers, **files)) == [wanted]


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"padding_side": "left", "pad_token": "."}, ". . [CLS] good"),
        ({"tokenizer_class": "GemmaTokenizerFast"}, "[PAD] [PAD] [CLS] good"),
    ],
)
def test_padding_has_the_tokenizers_side_and_token(settings, wanted, tmp_path):
    assert fed(text_model(tmp_path, 4, tokenizer_config=settings), ["good"]) == [wanted]


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({}, "[CLS] [UNK]"),
        ({"tokenizer_config": {"tokenizer_class": "BertTokenizer"}}, "[CLS] good"),
        ({"sentence_bert_config": {"do_lower_case": True}}, "[CLS] good"),
        (
            {"config_sentence_transformers": {"prompts": {"q": "is "}, "default_prompt_name": "q"}},
            "[CLS] is [UNK]",
        ),
    ],
)
def test_casing_and_the_default_prompt_are_followed(files, wanted, tmp_path):
    assert fed(text_model(tmp_path, edit=cased, **files), ["Good"]) == [wanted]


def test_a_chosen_tokenizer_brings_its_own_config(tmp_path):
    text_model(tmp_path / "other", tokenizer_config={"model_max_length": 2})
    recipe = {"tokenizer": str(tmp_path / "other/tokenizer.json")}
    assert fed(text_model(tmp_path / "model"), recipe=recipe) == ["[CLS] the"]


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"tokenizer_config": {"reverse_words": True}}, "reverse_words"),
        ({"tokenizer_config": {"auto_map": {"AutoTokenizer": ["a.B", None]}}}, "auto_map"),
        ({"tokenizer_config": {"add_eos_token": True, "eos_token": "."}}, "add_eos_token"),
        ({"tokenizer_config": {"add_bos_token": False, "bos_token": "[CLS]"}}, "add_bos_token"),
        ({"tokenizer_config": {"padding_side": "both"}}, "padding_side"),
        ({"tokenizer_config": {"added_tokens_decoder": {"3": {"content": "x"}}}}, "added_tokens"),
        ({"sentence_bert_config": {"query_length": 32}}, "query_length"),
        ({"config_sentence_transformers": {"query_prefix": "[Q] "}}, "query_prefix"),
        ({"modules": [{"path": "", "type": "custom_st.Transformer"}]}, "custom_st.Transformer"),
        ({"genai_config": {"model": {"decoder": {"sliding_window": {"a": 1}}}}}, "sliding_window"),
    ],
)
def test_keys_that_are_not_followed_are_refused_by_name(files, name, tmp_path):
    with pytest.raises(ptqflow.InputError, match=name):
        fed(text_model(tmp_path, **files))


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "DebertaTokenizer", "add_bos_token": False, "bos_token": "[CLS]"},
        {"problem_type": "regression", "num_labels": 1, "return_offsets_mapping": True},
    ],
)
def test_keys_that_the_tokenizer_never_reads_are_passed_over(settings, tmp_path):
    assert fed(text_model(tmp_path, tokenizer_config=settings)) == [f"[CLS] {TEXT}"]


def test_each_passage_starts_with_bos_and_only_the_last_has_eos(tmp_path):
    wanted = ["[CLS] the film is", "[CLS] good , the", "[CLS] plot is dull", "[CLS] ."]
    assert fed(text_model(tmp_path, edit=with_eos), recipe=LANGUAGE) == wanted


def test_a_text_under_a_fixed_length_is_padded_or_refused_and_never_dropped(tmp_path):
    texts = ["good", "the film is"]
    wanted = ["[CLS] good [PAD] [PAD]", "[CLS] the film is"]
    assert fed(text_model(tmp_path, 4), texts, LANGUAGE) == wanted
    with pytest.raises(ptqflow.InputError, match=r"Text 0.*with no mask"):
        fed(text_model(tmp_path, 4, has_mask=False), texts, LANGUAGE)


def test_a_corpus_of_one_line_has_no_seams(tmp_path):
    def with_marked_spaces(tokenizer):
        steps = [normalizers.Prepend("."), normalizers.Replace(" ", ".")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.pre_tokenizer = pre_tokenizers.Split(".", "isolated")

    tokenizer = ModelTokenizer(ModelConfig(text_model(tmp_path, edit=with_marked_spaces)))
    ids = tokenizer.encode_whole(" ".join(["good"] * 30_000))
    assert ids.tolist() == [WORDS.index("."), WORDS.index("good")] * 30_000


@pytest.mark.parametrize(("side", "wanted"), [("right", "good good"), ("left", "bad bad")])
def test_the_tokenizer_sees_no_more_of_a_long_text_than_is_needed(
    side, wanted, tmp_path, monkeypatch
):
    seen, encode = [], ModelTokenizer._ids
    monkeypatch.setattr(ModelTokenizer, "_ids", lambda s, t: seen.append(len(t)) or encode(s, t))
    model = text_model(tmp_path, tokenizer_config={"max_len": 3, "truncation_side": side})
    assert fed(model, ["good " * 50_000 + "bad " * 50_000]) == [f"[CLS] {wanted}"]
    with pytest.raises(ptqflow.InputError, match="give under 2 tokens"):
        fed(model, ["x" * 500_000])
    assert max(seen) == 2 * MIN_WINDOW


@pytest.mark.parametrize(
    ("lengths", "kept"), [((9, 1), (4, 1)), ((9, 8), (3, 2)), ((8, 8), (2, 3))]
)
def test_the_longer_of_a_pair_is_cut_first(lengths, kept, tmp_path):
    parts = "good " * lengths[0], "bad " * lengths[1]
    tokens = ModelTokenizer(ModelConfig(text_model(tmp_path))).encode(parts, 6)
    assert tokens.ids.tolist() == [2, *[3] * kept[0], *[4] * kept[1]]
    assert tokens.segments.tolist() == [0] * (1 + kept[0]) + [1] * kept[1]


def sentence_model(folder, **modules):
    """Each module's config by its class."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config in modules.items():
        listed.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(config))
    return text_model(folder, modules=listed)


def facts_of(model):
    return read_samples([TEXT], ReadOptions().loader(load_model(model), model), "calibration")[1]


def cosine(facts):
    """Of three tokens behind one of padding, all the same in the float model."""
    before, after = np.array([[[1.0, 0]] * 4]), np.array([[[9.0, -9], [3, 4], [0, 1], [12, 5]]])
    feed = {"attention_mask": np.array([[0, 1, 1, 1]])}
    return scored(Embedding(facts), [before], [after], [None], feed)["cosine"]


@pytest.mark.parametrize(
    ("config", "vector"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, (3, 4)),
        ({"pooling_mode": "lasttoken"}, (12, 5)),
        ({"pooling_mode": "weightedmean"}, (39, 21)),
        ({}, (15, 10)),
    ],
)
def test_the_cosine_is_of_the_vector_that_the_model_pools(config, vector, tmp_path):
    facts = facts_of(sentence_model(tmp_path, Pooling=config))
    assert cosine(facts) == pytest.approx(vector[0] / np.hypot(*vector))


def test_a_dense_module_is_applied_and_its_weights_are_not_stored(tmp_path):
    identity = {"activation_function": "torch.nn.modules.linear.Identity"}
    model = sentence_model(tmp_path, Pooling={"pooling_mode": "cls"}, Dense=identity)
    with pytest.raises(ptqflow.InputError, match=r"Dense/model\.safetensors is not beside"):
        facts_of(model)
    entry = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}
    header, weight = json.dumps({"linear.weight": entry}).encode(), np.float32([[4, 0], [0, 1.25]])
    content = len(header).to_bytes(8, "little") + header + weight.tobytes()
    (tmp_path / "Dense/model.safetensors").write_bytes(content)
    (stored := tmp_path / "stored").mkdir()
    facts_of(model).save(stored)
    loaded = DataFacts.load(stored)
    assert "Pooling/config.json" in loaded.companions and not list(stored.rglob("*.safetensors"))
    assert cosine(loaded.with_pooling(ModelConfig(model))) == pytest.approx(12 / 13)


@pytest.mark.parametrize(
    ("modules", "name"),
    [
        ({"Pooling": {"pooling_mode": "median"}}, "median"),
        ({"Pooling": {"pooling_mode_attention": True}}, "pooling_mode_attention"),
        ({"Pooling": {}, "LSTM": {}}, "LSTM"),
        ({"Pooling": {}, "Dense": {"activation_function": "torch.nn.Mish"}}, "Mish"),
    ],
)
def test_modules_that_are_not_followed_are_refused_by_name(modules, name, tmp_path):
    with pytest.raises(ptqflow.InputError, match=name):
        facts_of(sentence_model(tmp_path, **modules))


def test_a_symbolic_head_size_comes_from_genais_config(tmp_path):
    inputs = {
        "input_ids": (("batch", "tokens"), np.int64),
        "past_key_values.0.key": (("batch", 2, "past_sequence_length", "kv_cache_dim"), np.float32),
    }
    model = ports_model(tmp_path, inputs, genai_config={"model": {"decoder": {"head_size": 16}}})
    save_tokenizer(tmp_path)
    (feed,) = ptqflow.CalibrationReader(model, [TEXT])
    assert feed["past_key_values.0.key"].shape == (1, 2, 0, 16)
