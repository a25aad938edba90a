"""The Python examples in the README and the docs run as written."""

import re

import onnx
import pytest
from nets import ROOT, operators

# The examples on these pages are source files, which have tests of their own.
TESTED_ELSEWHERE = ("extending.md", "pipeline.md")


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if "```python" in page.read_text() and page.name not in TESTED_ELSEWHERE
]


def test_the_stage_script_in_the_docs_is_the_real_one():
    page = (ROOT / "docs/guides/pipeline.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert example in (ROOT / "stages/calibrate.py").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    for folder in ("models", "data"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})
    written = [path for path in tmp_path.glob("*.onnx") if path.stem != "secret"]
    assert written and all(operators(onnx.load(path))["DequantizeLinear"] for path in written)
