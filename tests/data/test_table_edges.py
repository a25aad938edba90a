"""Tables whose delimiter, header or kind is easy to mistake."""

import pytest

from ptqflow.data.labels.classes import Classes
from ptqflow.data.listing import list_entries
from ptqflow.data.texts.files import read_texts


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('prompt,completion\n"def f():\n","    pass"\n', ["def f():\n    pass"]),
        ("1,good; so good\n0,bad; so bad\n1,ok; so so", ["good; so good", "bad; so bad"]),
        ("text;label\nhello there\nbad day\nfine day\n", ["hello there", "bad day"]),
        ("a b,yes\nc d,no\ntext,maybe\ne f,no\ng h,yes\ni j,no\n", ["a b", "c d"]),
        ("a b,ok\nc d,question\ne f,bug\ng h,ok\ni j,bug\nk l,ok\nm n,ok", ["a b", "c d"]),
    ],
)
def test_first_texts(tmp_path, content, texts):
    (path := tmp_path / "a.csv").write_text(content)
    assert [text.parts[0] for text in read_texts(path, completes=True)][:2] == texts


def test_class_names_may_all_hold_another_delimiter(tmp_path):
    (path := tmp_path / "classes.txt").write_text("1|a, b\n0|c, d\n")
    assert Classes.read(path).names == ["c, d", "a, b"]


def test_a_badly_encoded_table_does_not_stop_the_listing(tmp_path):
    (tmp_path / "a.csv").write_text("1,2\n3,4\n")
    (tmp_path / "notes.csv").write_bytes(b"caf\xe9,x\n")
    assert [entry.name for entry in list_entries(tmp_path)] == ["a.csv"]


def test_json_lines_with_an_empty_last_text_are_texts(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"review": "", "id": 2, "label": 0}\n')
    assert list_entries(path, texts=True)[0].kind == "texts"
