import json
import re

import pytest
from nets import ROOT

import ptqflow.stages
from docs import generate
from ptqflow import InputError
from ptqflow.data.files.text import read_yaml
from ptqflow.workflow.config import build_config, default_values, flatten
from ptqflow.workflow.layout import OUTS

PARAMS = read_yaml(ROOT / "params.yaml")
EXAMPLE_KEYS = {"model.path", "data.calibration", "data.evaluation", "recipe"}


def test_params_yaml_lists_every_key_with_the_librarys_default():
    defaults, given = json.loads(json.dumps(flatten(default_values()))), flatten(PARAMS)
    assert given.keys() == defaults.keys()
    assert {key for key in given if given[key] != defaults[key]} == EXAMPLE_KEYS


@pytest.mark.parametrize("name", generate.PAGES)
def test_the_generated_reference_is_current(name):
    text = (ROOT / "docs/reference" / name).read_text(encoding="utf-8")
    assert text == generate.PAGES[name](), "Run `python docs/generate.py`."


def test_every_key_has_a_description():
    comments = generate.read_comments()
    assert [key for key in flatten(PARAMS) if not generate.description(comments[key])] == []


def test_the_choices_in_the_comments_are_valid():
    comments, checked = generate.read_comments(), 0
    for key, (hint, _) in generate.settings().items():
        if listed := generate.CHOICES.search(comments[key]):
            assert set(listed[1].split(" | ")) <= set(generate.valid_values(hint)), key
            checked += 1
    assert checked


def test_dvc_yaml_tracks_the_folders_that_the_stages_write():
    stages = read_yaml(ROOT / "dvc.yaml")["stages"]
    for name, folder in OUTS.items():
        (out,) = stages[name]["outs"]
        assert folder.as_posix() in ([out] if isinstance(out, str) else out)


def test_the_stage_scripts_use_only_the_public_module():
    public = "Section calibrate configure evaluate export preprocess quantize stage".split()
    assert ptqflow.stages.__all__ == public
    scripts = "".join(path.read_text() for path in (ROOT / "stages").glob("*.py"))
    assert set(re.findall(r".*\bptqflow\b.*", scripts)) == {"from ptqflow import stages"}
    assert set(re.findall(r"\bstages\.(\w+)", scripts)) == set(public)


@pytest.mark.parametrize("recipe", [path.stem for path in (ROOT / "conf/recipe").glob("*.yaml")])
def test_every_recipe_loads_and_takes_overrides(recipe):
    config = build_config(PARAMS | {"recipe": recipe, "preprocess": {"mean": 0.25, "std": None}})
    assert config.preprocess.recipe.mean == (0.25,)
    assert list(config.preprocess.recipe.std) == read_yaml(ROOT / f"conf/recipe/{recipe}.yaml").get(
        "std", [1]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantise": {}}, "quantise is not a setting. Did you mean quantize"),
        ({"quantize": {"Method": "mse"}}, "Did you mean method"),
        ({"quantize": {"method": "kl"}}, "minmax, average, percentile, entropy, mse"),
        ({"quantize": {"per_channel": "no"}}, "true, false"),
        ({"quantize": {"percentile": 101}}, "from 51 to 100"),
        ({"data": {"max_calibration": True}}, "a whole number from 1 up or null"),
        ({"recipe": "imagnet"}, "efficientnet_lite, fashion, imagenet"),
        ({"preprocess": {"colour": "bgr"}}, "Did you mean color"),
        ({"preprocess": {"mean": [1, 2]}}, "mean has 2 numbers"),
        ({"recipe": "auto", "preprocess": {"task": "boxes"}}, "task cannot be 'boxes'"),
        ({"recipe": None, "preprocess": {"task": "boxes"}}, "task cannot be 'boxes'"),
        ({"recipe": None, "preprocess": {"task": 3}}, "preprocess.task cannot be 3"),
        ({"export": 3}, "must be a section"),
    ],
)
def test_wrong_settings_fail_in_two_lines(change, message):
    with pytest.raises(InputError, match=message) as raised:
        build_config(PARAMS | change)
    assert str(raised.value).count("\n") == 1
