"""The manual's links, commands and settings exist, and so do the pages that the source names."""

import re
import shlex
from pathlib import Path

import pytest
import yaml
from nets import ROOT

from ptqflow.cli.commands import build_parser

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SOURCES = [
    *(ROOT / name for name in ("Makefile", "pyproject.toml", "params.yaml", "dvc.yaml", ".ci/run")),
    *(
        path
        for folder in ("src", "stages", "conf", "benchmarks")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".yaml", ".html")
    ),
]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def prose(page: Path) -> str:
    return re.sub(r"```.*?```", "", text(page), flags=re.DOTALL)


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> list[tuple[Path, str]]:
    """The file and the anchor of each relative link."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@each([*MANUAL, ROOT / "CHANGELOG.md"])
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        (path, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    readme, *pages = MANUAL
    assert set(pages) <= {path for path, _ in links(readme)}


def test_the_pages_that_the_source_names_exist():
    named = {name for path in SOURCES for name in re.findall(r"docs/[\w/-]+\.\w+", text(path))}
    assert named and not [name for name in named if not (ROOT / name).exists()]


def test_the_commands_in_the_manual_parse():
    blocks = re.findall(r"```(?:sh|console)\n(.*?)```", "".join(map(text, MANUAL)), re.DOTALL)
    commands = re.findall(r"(?m)^(?:\$ )?ptqflow ([^&\n]*)", "".join(blocks))
    assert commands
    for command in commands:
        build_parser().parse_args(shlex.split(command, comments=True))


def test_the_settings_in_the_manual_exist():
    params = yaml.safe_load(text(ROOT / "params.yaml"))
    sections = "|".join(name for name, keys in params.items() if isinstance(keys, dict))
    named = re.findall(rf"[`' ]({sections})\.(\w+)[`=]", "".join(map(text, MANUAL)))
    # Names such as model.onnx and data.yaml are files.
    settings = {pair for pair in named if pair[1] not in ("onnx", "rknn", "tflite", "yaml", "py")}
    assert settings and not [pair for pair in settings if pair[1] not in params[pair[0]]]
