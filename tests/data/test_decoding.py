import codecs

import pytest

from ptqflow import InputError
from ptqflow.data.files.text import read_text

# Short texts, which detectors that go by statistics take for other languages.
WESTERN = ["", "1", "é", "¼", "ÿ\n", "café\nthé\n", "Größe;Maß", "“q” €5…", "°C µm ½ ²", "+AGE-"]
ENCODINGS = {
    "utf-8": b"",
    "utf-8-sig": b"",
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_text_reads_the_same_in_each_encoding(tmp_path, encoding, warnings_of):
    late_accent = "x.png,cat\n" * 2000 + "y.png,crème\n"
    others = ["猫\n犬\n", "кот", "🐱"]
    for text in (*WESTERN, late_accent, *others):
        content = ENCODINGS[encoding] + text.replace("\n", "\r\n").encode(encoding)
        (tmp_path / "a.txt").write_bytes(content)
        assert read_text(tmp_path / "a.txt") == text
    assert not warnings_of()


def test_what_is_no_text_is_refused(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"PK\x03\x04\x14\0\0\0")
    with pytest.raises(InputError, match="not a text file"):
        read_text(tmp_path / "a.csv")


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_byte_that_does_not_decode_is_refused_with_its_line(tmp_path, mark, end):
    (tmp_path / "a.txt").write_bytes(mark + f"café{end}thé{end}".encode() + b"cr\xe8me")
    with pytest.raises(InputError, match=r"line 3, is not UTF-8: it has the byte 0xe8"):
        read_text(tmp_path / "a.txt")
