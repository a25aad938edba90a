"""`recipe=auto` against the tensors of transformers, timm and Ultralytics, in levels of grey.

The pictures are noise, where a shift by one pixel or another filter costs tens of levels in most
pixels. timm and Ultralytics resize with Pillow and OpenCV, as ptqflow does, and are matched to
float32's precision. transformers resizes with torchvision, whose filters round in another way than
Pillow's on each of the two axes, so a pixel may differ by two levels. With other sizes and filters
than the defaults, up to 2% of the pixels differ by more: the two clip a filter's overshoot at other
steps, and break the ties of `nearest` in other ways.
"""

import json
import re
import shutil

import numpy as np
import pytest
from nets import Net
from scoring import saved

import ptqflow
from ptqflow.data.model_config.auto import auto_recipe
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.model_config.processor_classes import DEFAULTS

pytestmark = pytest.mark.full

# Levels, and the share of pixels that may be further off.
EXACT, RESIZED_BY_TORCH, ANY_FILTER = (0.01, 0), (2.01, 0), (2.01, 0.02)


@pytest.fixture(scope="module")
def cases(references):
    tensors = np.load(references / "tensors.npz")
    listed = json.loads((references / "cases.json").read_text())
    pictures = sorted(references.glob("*.png"))
    return [
        case | {"values": tensors[str(number)], "pictures": pictures[: len(case["shapes"]) or 1]}
        for number, case in enumerate(listed)
    ]


def model_of(shape=("C", "H", "W"), **metadata):
    """With every axis free, as Optimum exports."""
    net = Net(shape)
    model = net.model(net.op("Identity", net.x))
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=str(value))
    return model


def check(path, case, limits):
    fed = [feed["x"][0] for feed in ptqflow.CalibrationReader(path, case["pictures"], "auto")]
    said = case.get("changed"), case.get("config") or case.get("metadata")
    assert [list(tensor.shape) for tensor in fed] == case["shapes"], said
    recipe = auto_recipe(ModelConfig(path), {}).recipe
    ours = np.concatenate([tensor.ravel()[:: tensor.size // 2000 | 1] for tensor in fed])
    levels = np.abs(ours - case["values"]) * recipe.divisor * min(recipe.std)
    assert np.mean(levels > limits[0]) <= limits[1] and levels.mean() < 0.75, said


@pytest.mark.parametrize("family", DEFAULTS)
def test_a_default_processor_is_followed_with_its_keys_or_without(family, cases, tmp_path):
    (case,) = (c for c in cases if c["kind"].lower() == family and c.get("is_default"))
    bare = {"image_processor_type": case["config"]["image_processor_type"]}
    for config in case["config"], bare:
        check(saved(model_of(), tmp_path, preprocessor_config=config), case, RESIZED_BY_TORCH)


@pytest.mark.parametrize("family", DEFAULTS)
def test_each_changed_key_is_followed_or_refused_by_name(family, cases, tmp_path):
    changed = [case for case in cases if case["kind"].lower() == family and "changed" in case]
    followed, model = 0, model_of()
    for case in changed:
        try:
            path = saved(model, tmp_path, preprocessor_config=case["config"])
            check(path, case, ANY_FILTER)
            followed += 1
        except ptqflow.InputError as error:
            named = re.search(r" sets (\w+) to .* cannot follow", str(error))
            assert named and named[1] in case["config"], (case["changed"], error)
    assert followed >= 8


def test_other_processors_are_refused_by_name(cases, tmp_path):
    refused = [case for case in cases if not case["shapes"]]
    assert len(refused) == 15 and len(DEFAULTS) >= 20
    for case in refused:
        path = saved(model_of(), tmp_path, preprocessor_config=case["config"])
        with pytest.raises(ptqflow.InputError, match=f"{case['kind']}ImageProcessor"):
            ptqflow.CalibrationReader(path, case["pictures"], "auto")


def test_settings_that_a_processor_nests_in_its_own_file(cases, references, tmp_path):
    (case,) = (case for case in cases if case["kind"] == "nested")
    shutil.copy(references / "nested/processor_config.json", tmp_path)
    check(saved(model_of((3, 1024, 1024)), tmp_path), case, RESIZED_BY_TORCH)


def test_timms_transforms(cases, tmp_path):
    refused = []
    for case in (case for case in cases if case["kind"] == "timm"):
        for shape in case["shapes"][0], ("C", "H", "W"):
            path = saved(model_of(shape), tmp_path, config={"pretrained_cfg": case["config"]})
            try:
                check(path, case, EXACT)
            except ptqflow.InputError as error:
                refused.append(re.search(r" sets (\w+) to", str(error))[1])
    assert refused == ["crop_mode"] * 2 + ["interpolation"] * 2


def test_ultralytics_predictors(cases, tmp_path):
    chosen = [case for case in cases if case["kind"] == "ultralytics"]
    assert len(chosen) == 10
    for case in chosen:
        check(saved(model_of(case["shapes"][0], **case["metadata"]), tmp_path), case, EXACT)
