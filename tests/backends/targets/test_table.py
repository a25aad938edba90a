"""Code outside `backends` reads a target's record, and never branches on which target it is."""

import ast

import pytest
from nets import ROOT

import ptqflow
from ptqflow.backends.targets import TARGETS

SOURCE = ROOT / "src/ptqflow"
FILES = {path.stem for path in (SOURCE / "backends/targets").iterdir()}


def branches_on_a_target(code):
    """List the lines that tell targets apart by name, class or architecture."""

    def is_name(node):
        return isinstance(node, ast.Constant) and node.value in TARGETS

    def holds_names(node):
        return is_name(node) or any(map(is_name, getattr(node, "elts", ())))

    def asks(node):
        if isinstance(node, ast.Compare):
            return any(map(holds_names, (node.left, *node.comparators)))
        if isinstance(node, ast.MatchValue):
            return is_name(node.value)
        if isinstance(node, ast.Dict):
            return any(map(is_name, node.keys))
        if isinstance(node, ast.Subscript):
            return ast.unparse(node.value) == "TARGETS" and is_name(node.slice)
        if isinstance(node, ast.Attribute):
            of_a_target = "target" in ast.unparse(node.value).lower()
            return of_a_target and node.attr in ("architecture", "policy", "startswith")
        if isinstance(node, ast.ImportFrom):
            paths = {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            return any(
                path.startswith("ptqflow.backends.targets.") and path.split(".")[3] in FILES
                for path in paths
            )
        return False

    return [node.lineno for node in ast.walk(ast.parse(code)) if asks(node)]


def test_no_code_outside_the_package_asks_which_target_it_is():
    files = [path for path in SOURCE.rglob("*.py") if SOURCE / "backends" not in path.parents]
    branches = [
        f"{path}:{line}" for path in files for line in branches_on_a_target(path.read_text())
    ]
    assert len(files) > 100 and not branches


@pytest.mark.parametrize(
    "code",
    [
        'parameters["target"] != "npu"',
        'plan.target in ("x86", "arm64")',
        'match name:\n  case "tensorrt": pass',
        '{"npu": 1}[name]',
        'target is TARGETS["x86"]',
        "TARGETS[name].architecture",
        'plan.target.startswith("x")',
        "from ptqflow.backends.targets.cpu import X86",
        "from ptqflow.backends.targets import npu",
    ],
)
def test_each_way_of_asking_is_seen(code):
    assert branches_on_a_target(code)


def test_the_table_gives_the_valid_names():
    for name, target in TARGETS.items():
        assert ptqflow.capabilities(name.upper())["target"] == target.name == name
    with pytest.raises(ptqflow.InputError, match=f"Valid values: {', '.join(TARGETS)}"):
        ptqflow.capabilities("tpu")
