"""Delimiters, quotes, titles and headers in tables of texts."""

import csv
import io
from random import Random

import pytest

from ptqflow import InputError
from ptqflow.data.files.tables import read_rows
from ptqflow.data.texts.files import read_texts


def texts_of(path, content):
    path.write_text(content)
    return [(*text.parts, text.label) for text in read_texts(path)]


@pytest.mark.parametrize("seed", range(40))
def test_tsv_gives_its_rows_whether_it_is_quoted_or_not(tmp_path, seed):
    random = Random(seed)

    def rows(words):
        def text():
            return " ".join(random.choices(words, k=3)).strip()

        return [(f"{text()} a", f"b {text()}", str(n % 2)) for n in range(random.randint(3, 12))]

    header, words = ("sentence1", "sentence2", "label"), [*["film"] * 9, '"', '"so', 'so"', "a,"]
    plain = rows(words)
    content = "".join("\t".join(row) + "\n" for row in (header, *plain))
    assert texts_of(tmp_path / "a.tsv", content) == plain
    awkward, saved = rows([*words, "x\ny", "x\ty"]), io.StringIO()
    quoting = random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(saved, delimiter="\t", quoting=quoting).writerows([header, *awkward])
    assert texts_of(tmp_path / "a.tsv", saved.getvalue()) == awkward


def test_one_column_with_quotes_over_several_lines_needs_evidence(tmp_path):
    path, content = tmp_path / "a.tsv", 'sentence\n"one, two\nthree"\n'
    with pytest.raises(InputError, match="lines 2 to 3 are one quoted text, or several"):
        texts_of(path, content)
    assert [row[0] for row in texts_of(path, content + 'a 5" disk')] == [
        '"one, two',
        'three"',
        'a 5" disk',
    ]
    assert [row[0] for row in texts_of(path, content + '"a 5"" disk"')] == [
        "one, two\nthree",
        'a 5" disk',
    ]


def test_an_open_quote_in_a_csv_is_refused_with_its_line(tmp_path):
    (tmp_path / "a.csv").write_text('file,label\na.png,"cat\nb.png,dog\n')
    with pytest.raises(InputError, match="line 2 has a quote"):
        read_rows(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "title", ["Film reviews, March 2024", "Sentiment,", "Review", "Review, March\nBy Ann,\n,"]
)
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("text", "{text}"),
        ("id,sentence", "{n},{text}"),
        ("text,label", "{text},{label}"),
        ("speaker;sentence", "s{label};{text}"),
    ],
)
def test_a_title_above_the_header_changes_nothing(tmp_path, title, header, row):
    rows = [row.format(n=n, text=f"the film is number {n}", label=n % 2) for n in range(6)]
    clean = texts_of(tmp_path / "a.csv", "\n".join([header, *rows]))
    assert [text for text, _ in clean] == [f"the film is number {n}" for n in range(6)]
    assert texts_of(tmp_path / "a.csv", "\n".join([title, header, *rows])) == clean


def test_a_title_above_a_header_in_another_language(tmp_path):
    content = "Kritiken,\nSatz,Klasse\nein guter Film,1\nein langer Film,0\n"
    assert texts_of(tmp_path / "a.csv", content) == [
        ("ein guter Film", "1"),
        ("ein langer Film", "0"),
    ]


def test_a_title_may_be_a_plain_header(tmp_path):
    content = "Text\nSatz,label\nein guter Film,1\n"
    assert texts_of(tmp_path / "a.csv", content) == [("ein guter Film", "1")]


def test_a_text_that_is_a_headers_word_costs_no_row(tmp_path):
    texts = ["so good", "so bad", "so dull", "comment", "so long"]
    assert [row[0] for row in texts_of(tmp_path / "a.csv", "\n".join(texts))] == texts


@pytest.mark.parametrize("word", ["comment", "sentence", '"yes, comment"'])
@pytest.mark.parametrize("place", [0, 1])
def test_nothing_below_a_plain_header_is_taken_for_another(tmp_path, word, place):
    texts = ["so good", "so bad", "so long"]
    texts.insert(place, word)
    read = texts_of(tmp_path / "a.csv", "\n".join(["text", *texts]))
    assert [row[0] for row in read] == [text.strip('"') for text in texts]


@pytest.mark.parametrize("first", ["-1", "2.5", ""])
def test_first_rows_with_other_numbers_are_no_header(tmp_path, first):
    rows = [("so good", first), ("so bad", first), ("so dull", "0"), ("so long", "1")]
    read = texts_of(tmp_path / "a.csv", "\n".join(map(",".join, rows)))
    assert read == [(text, label or None) for text, label in rows]


def test_a_space_before_a_quoted_text_changes_nothing(tmp_path):
    content = 'label, text\n0, "long, and dull"\n1, "good"\n'
    assert texts_of(tmp_path / "a.csv", content) == [("long, and dull", "0"), ("good", "1")]


def test_empty_objects_hold_no_texts(tmp_path):
    assert texts_of(tmp_path / "a.jsonl", "{}\n{}\n") == []


def test_rows_with_no_text_are_not_dropped_in_silence(tmp_path, warnings_of):
    assert texts_of(tmp_path / "a.csv", "text,label\ngood,1\n,0") == [("good", "1")]
    assert "no text on line 3" in warnings_of()
    with pytest.raises(InputError, match="line 2 has its text in another column"):
        texts_of(tmp_path / "a.jsonl", '{"text": "good"}\n{"body": "it is all too long"}')


def test_commas_in_the_title_and_in_every_text_do_not_hide_the_semicolons(tmp_path):
    content = "Reviews, March\nBy Ann, Rome\ntext;label\ngood, short;1\nbad, long;0\n"
    assert texts_of(tmp_path / "a.csv", content) == [("good, short", "1"), ("bad, long", "0")]


def test_prose_that_ends_in_a_name_for_labels_is_no_header(tmp_path):
    lines = ["Good morning, class", "Sit down, please", '"Why", she asked, "now']
    assert [row[0] for row in texts_of(tmp_path / "a.txt", "\n".join(lines))] == lines


def test_a_tsv_whose_quotes_fit_both_ways_is_refused(tmp_path):
    content = 'text\tlabel\n"def f():\n\tone\n\ttwo\n\tthree"\t0\nplain\t1\n'
    with pytest.raises(InputError, match="lines 2 to 5 are one quoted text, or several"):
        texts_of(tmp_path / "a.tsv", content)
