"""Which of the user's files a function's cache key covers."""

import sys
from pathlib import Path

import pytest

from ptqflow.workflow.results.sources import loaded_sources, source_files

MODULES = {
    "late.py": "def f():\n    from deep import inner",
    "deep/__init__.py": "",
    "deep/inner.py": "import late\nclass A:\n    def f(self):\n        from .near import x",
    "deep/near.py": "x = 1",
    "space/part.py": "",
    "broken.py": "def (",
    "lib/hidden.py": "",
    "env/pyvenv.cfg": "",
    "env/installed.py": "",
}
LATE = {"late.py", "deep/__init__.py", "deep/inner.py", "deep/near.py"}
EVERY = LATE | {"space/part.py", "broken.py", "lib/hidden.py"}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def write(files):
        for name, text in files.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(text)

    return write


def names(files):
    return {file.relative_to(Path.cwd()).as_posix() for file in files}


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("import json, numpy, ptqflow, absent", set()),
        ("import late", LATE),
        ("import space.part as part", {"space/part.py"}),
        ("from space import *", {"space/part.py"}),
        ("import broken", {"broken.py"}),
        ("importlib.import_module('deep.near')", {"deep/__init__.py", "deep/near.py"}),
        ("importlib.import_module(name)", EVERY),
        ("sys.path.append('lib'); import hidden", EVERY),
    ],
)
def test_imports_count_wherever_they_stand(write, body, wanted):
    write(MODULES | {"own.py": f"def score(name):\n    {body}\n"})
    assert names(source_files("own.py:score")) == names(source_files("own:score"))
    assert names(source_files("own.py:score")) == {"own.py", *wanted}


def test_a_functions_files_do_not_follow_which_others_were_loaded(write):
    text = "import sys\nsys.path.insert(0, '{}')\ndef f():\n    import namesake\n"
    for side in "ab":
        write({f"adds_{side}.py": text.format(side), f"{side}/namesake.py": ""})
    for side in "ab":
        wanted = {f"adds_{side}.py", f"{side}/namesake.py"}
        assert names(loaded_sources(f"adds_{side}.py:f")) == wanted
