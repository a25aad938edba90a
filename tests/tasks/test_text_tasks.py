"""Text classification, embeddings and language models."""

import json

import numpy as np
import pytest
import scipy
from language_nets import Decoder
from nets import session
from scoring import WORDS, evaluated, reviews, save_tokenizer, saved, scored, sentiment_model

import ptqflow
from ptqflow.data.texts.files import read_texts
from ptqflow.tasks.embedding import Embedding
from ptqflow.tasks.language import Language

ROWS = reviews()
NAMES = "pos", "neg"
TABLES = {
    "a.tsv": "sentence\tlabel\n" + "".join(f"{text}\t{n}\n" for text, n in ROWS),
    "b.csv": "My reviews\n\nID;Label;Text\r\n"
    + "".join(f'{i};{NAMES[n]};"{t}"\r\n;;\r\n' for i, (t, n) in enumerate(ROWS)),
    "c.jsonl": "".join(json.dumps({"text": text, "label": n}) + "\n" for text, n in ROWS),
    "d.csv": "".join(f"{text},{n}\n" for text, n in ROWS),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return sentiment_model(tmp_path_factory.mktemp("sentiment"))


@pytest.mark.parametrize("name", TABLES)
def test_tables_of_texts_give_a_top1_and_no_top5(name, model, tmp_path):
    (tmp_path / name).write_text(TABLES[name], encoding="utf-16" if name == "b.csv" else "utf-8")
    figures = evaluated(model, tmp_path / name)
    assert (figures["float_top1"], figures["samples"]) == (100, len(ROWS)) and "top5" not in figures
    assert [entry["shape"] for entry in figures["latency_shapes"]].count("1x9") == 1


def test_texts_may_be_files_in_class_folders_or_python_strings(model, tmp_path):
    for number, (text, label) in enumerate(ROWS):
        (tmp_path / NAMES[label]).mkdir(exist_ok=True)
        (tmp_path / NAMES[label] / f"{number}.txt").write_text(text.replace(" is ", "\nis "))
    assert evaluated(model, tmp_path)["float_top1"] == 100
    assert evaluated(model, [text for text, _ in ROWS], ROWS)["float_top1"] == 100


def test_a_fixed_length_is_padded_and_truncation_is_logged(tmp_path, warnings_of):
    feeds = list(
        ptqflow.CalibrationReader(sentiment_model(tmp_path, 4), ["Good", "the film is bad"])
    )
    assert [feed["input_ids"].tolist() for feed in feeds] == [[[2, 3, 0, 0]], [[2, 10, 7, 9]]]
    assert feeds[0]["attention_mask"].tolist() == [[1, 1, 0, 0]]
    assert "1 texts are cut to their first 4 tokens" in warnings_of()


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Texts need the model's tokenizer.json"), ("{}", "is not a tokenizer")],
)
def test_a_missing_or_broken_tokenizer_is_named(content, message, tmp_path):
    model, file = sentiment_model(tmp_path), tmp_path / "tokenizer.json"
    file.write_text(content) if content else file.unlink()
    with pytest.raises(ptqflow.InputError, match=message):
        ptqflow.CalibrationReader(model, ["good"])


def test_a_text_file_past_the_limit_is_refused_unread(model, tmp_path):
    with (tmp_path / "large.txt").open("wb") as file:
        file.truncate(65 << 20)
    with pytest.raises(ptqflow.InputError, match="over the limit"):
        ptqflow.CalibrationReader(model, tmp_path / "large.txt")


def test_embeddings_are_pooled_over_real_tokens_and_keep_their_neighbours():
    angles = np.array([0, 0.1, 1, 1.1])
    before, after = (
        [np.array([[[np.cos(a), np.sin(a)], [99 * a, 0]]]) for a in side]
        for side in (angles, np.add(angles, [0, 0.7, 0, 0]))
    )
    figures = scored(Embedding(), before, after, [None] * 4, {"attention_mask": np.array([[1, 0]])})
    assert figures["cosine"] == pytest.approx((3 + np.cos(0.7)) / 4)
    assert figures["neighbour_agreement"] == 75 and figures["cosine_low"] < figures["cosine_high"]


def test_perplexity_and_divergence_leave_out_padding():
    before, after = (np.log([[[p, 1 - p]] * 4]) for p in (0.5, 0.25))
    feed = {"input_ids": np.array([[1, 0, 0, 1]]), "attention_mask": np.array([[1, 1, 1, 0]])}
    figures = scored(Language(), [before], [after], [None], feed)
    assert (figures["float_perplexity"], figures["perplexity"]) == pytest.approx((2, 4))
    assert (figures["float_token_accuracy"], figures["token_accuracy"]) == (100, 0)
    assert figures["divergence"] == pytest.approx(0.5 * np.log(4 / 3), rel=1e-5)


@pytest.mark.parametrize(
    "form", [{}, {"cache": True, "merged": True}, {"cache": True, "tokens": 1}]
)
def test_a_text_file_gives_the_same_perplexity_through_any_cache(form, tmp_path):
    ids = np.random.default_rng(0).integers(3, 11, (4, 12))
    (tmp_path / "text.txt").write_text("\n".join(" ".join(WORDS[n] for n in row) for row in ids))
    model = saved(Decoder(**form).proto, tmp_path)
    save_tokenizer(tmp_path, starts=False)
    figures = evaluated(model, tmp_path / "text.txt", recipe={"max_tokens": 12})
    feed = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.indices(ids.shape)[1],
    }
    logs = scipy.special.log_softmax(session(Decoder().proto).run(None, feed)[0], 2)
    surprise = -np.take_along_axis(logs[:, :-1], ids[:, 1:, None], 2).mean()
    assert figures["float_perplexity"] == pytest.approx(np.exp(surprise), rel=1e-3)
    assert figures["perplexity_change_low"] <= figures["perplexity_change_high"]


@pytest.mark.parametrize(
    ("name", "content", "wanted"),
    [
        (
            "a.csv",
            "play a song,command\nwho is he,question\nwhy is it,question\nstop it now,command",
            [(("play a song",), "command"), (("who is he",), "question")],
        ),
        (
            "b.csv",
            "who is he,question\nplay a song,command\nwhy is it,question",
            [(("who is he",), "question")],
        ),
        (
            "c.txt",
            "Sit down\nGood morning, class\nOne, two, three",
            [(("Sit down",), None), (("Good morning, class",), None)],
        ),
        ("d.txt", "text\tintent\nplay a song\tcommand", [(("play a song",), "command")]),
        ("g.csv", "source,target\nit rains,il pleut\nI go,je vais", [(("it rains",), "il pleut")]),
        ("e.csv", "id,text\na17,play a song\nb2,stop it", [(("play a song",), None)]),
        (
            "f.csv",
            "question,context,label\nwho is he,he is me,1",
            [(("who is he", "he is me"), "1")],
        ),
    ],
)
def test_data_is_distinguished_from_headings_and_ids_from_labels(name, content, wanted, tmp_path):
    (tmp_path / name).write_text(content)
    assert [text[1:] for text in read_texts(tmp_path / name)][: len(wanted)] == wanted


def test_a_column_of_texts_that_goes_unused_is_named(tmp_path, warnings_of):
    (tmp_path / "a.csv").write_text("question,evidence,label\nwho is he,he is the one,1")
    read_texts(tmp_path / "a.csv")
    assert "gets 'question', and not 'evidence'" in warnings_of()


def test_a_text_with_no_label_is_named(model, tmp_path):
    (tmp_path / "a.tsv").write_text(TABLES["a.tsv"] + "a good plot\t\n")
    with pytest.raises(ptqflow.InputError, match=r"1 of 25 texts have no label: a\.tsv, line 26"):
        evaluated(model, tmp_path / "a.tsv")


def test_labels_that_are_classes_only_in_part_are_not_dropped_in_silence(model, warnings_of):
    assert "top1" not in evaluated(model, [*ROWS, ("a good plot", 0.5)])
    assert "Only 24 of 25 labels are classes" in warnings_of()


def test_a_head_on_a_backbones_config_is_a_classifier(tmp_path):
    model = sentiment_model(tmp_path)
    model.with_name("config.json").write_text('{"architectures": ["BertModel"]}')
    (tmp_path / "a.tsv").write_text(TABLES["a.tsv"])
    assert evaluated(model, tmp_path / "a.tsv", recipe="auto")["float_top1"] == 100
