"""Arrays whose values are not what they are said to be."""

import numpy as np
import pytest

from ptqflow import InputError
from ptqflow.data.loader import Loader
from ptqflow.data.recipe import load_recipe
from ptqflow.graph.signature import Port
from ptqflow.tasks.datasets.reader import read_source

RNG = np.random.default_rng(0)
PIXELS = np.float32(RNG.integers(0, 256, (4, 3, 8, 8)))
MEAN, STD = (
    np.reshape([0.485, 0.456, 0.406], (3, 1, 1)),
    np.reshape([0.229, 0.224, 0.225], (3, 1, 1)),
)
READY = np.float32((PIXELS / 255 - MEAN) / STD)
UNCROPPED = load_recipe("imagenet").override({"resize": "stretch", "dump_layout": "nchw"})
CAFFE = {"divisor": 1, "mean": [104, 117, 123]}


def read(data, recipe, origin="argument", normalized=True, source=None):
    port = Port("x", data.dtype.name, ("N", *data.shape[1:]))
    loader = Loader([port], load_recipe(recipe), normalized, recipe_origin=origin)
    samples, _ = read_source(data if source is None else source, loader)
    return np.concatenate([batch.feed["x"] for batch in samples])


@pytest.mark.parametrize("origin", ["argument", "settings"])
@pytest.mark.parametrize("source", [None, "all.npy", "all.npz", "*.rgb"])
def test_raw_pixels_are_not_taken_as_ready(tmp_path, source, origin):
    np.save(tmp_path / "all.npy", PIXELS)
    np.savez(tmp_path / "all.npz", x=PIXELS)
    for number, picture in enumerate(PIXELS):
        picture.tofile(tmp_path / f"{number}.rgb")
    given = source and tmp_path / source
    with pytest.raises(InputError, match=r"(?s)0 to 255.*-2.118 to 2.64.*normalized to false"):
        read(PIXELS, "imagenet", origin, source=given)
    np.testing.assert_allclose(read(PIXELS, UNCROPPED, origin, False, given), READY, atol=1e-5)


@pytest.mark.parametrize(
    ("data", "recipe"),
    [
        (PIXELS * 1.04 - 5.5, "vit"),
        (PIXELS // 4, "yolov8"),
        (PIXELS[:, :1], "fashion"),
        (PIXELS.transpose(0, 2, 3, 1), CAFFE),
        (PIXELS / 255, "yolox"),
        (READY, "yolox"),
        (PIXELS / 255, CAFFE),
    ],
)
@pytest.mark.parametrize("origin", ["argument", "settings"])
def test_another_scale_than_the_recipes_is_refused(data, recipe, origin):
    with pytest.raises(InputError, match="but the recipe gives"):
        read(data, recipe, origin)


def test_a_missing_mean_is_refused_or_said(warnings_of):
    with pytest.raises(InputError, match="from 0 to 1, but the recipe"):
        read(PIXELS / 255, "imagenet")
    read(PIXELS / 255, "imagenet", "settings")
    assert "from 0 to 1, but the recipe" in warnings_of()


@pytest.mark.parametrize(
    ("data", "recipe"), [(READY, "imagenet"), (PIXELS, "yolox"), (PIXELS[:, 0, 0], "imagenet")]
)
def test_a_recipe_that_was_asked_for_is_not_dropped_unsaid(data, recipe, warnings_of):
    np.testing.assert_array_equal(read(data, recipe, "settings"), data)
    assert not warnings_of()
    np.testing.assert_array_equal(read(data, recipe), data)
    assert "recipe is not applied" in warnings_of()


@pytest.mark.parametrize("origin", ["settings", "default"])
@pytest.mark.parametrize("recipe", ["imagenet", "fashion", {"color": "grey"}])
def test_other_models_ignore_the_recipe_that_is_always_there(origin, recipe, warnings_of):
    for data in (
        RNG.integers(0, 250, (4, 16)),
        np.float32(RNG.integers(0, 250, (4, 16))),
        np.float32(RNG.normal(0, 9000, (4, 1, 64))),
        np.float32(RNG.uniform(-80, 0, (4, 1, 8, 8))),
    ):
        np.testing.assert_array_equal(read(data, recipe, origin), data)
    assert not warnings_of()


@pytest.mark.parametrize(("recipe", "origin"), [("imagenet", "default"), ("fashion", "settings")])
def test_a_recipe_that_nobody_meant_refuses_nothing(recipe, origin, warnings_of):
    read(PIXELS / 255, recipe, origin)
    assert not warnings_of()
    np.testing.assert_array_equal(read(PIXELS, recipe, origin), PIXELS)
    assert "look like raw pixels" in warnings_of()


@pytest.mark.parametrize("recipe", ["imagenet", "yolox", CAFFE])
@pytest.mark.parametrize("data", [READY, PIXELS / 255])
def test_scaled_values_are_not_scaled_again(data, recipe):
    with pytest.raises(InputError, match="scaled already"):
        read(data, recipe, normalized=False)


def test_pixels_from_0_to_1_have_their_cure():
    recipe = UNCROPPED.override({"bit_depth": 32})
    np.testing.assert_allclose(read(PIXELS / 255, recipe, normalized=False), READY, atol=1e-5)


@pytest.mark.parametrize(
    ("data", "recipe", "message"),
    [
        (PIXELS * 16, "vit", "Set its bit_depth"),
        (PIXELS - 117, "vit", "far below black"),
        (PIXELS - 117, CAFFE, "taken off already"),
    ],
)
def test_raw_pixels_of_another_range_are_refused(data, recipe, message):
    with pytest.raises(InputError, match=message):
        read(data, recipe, normalized=False)


def test_values_outside_a_named_recipes_range_are_refused():
    with pytest.raises(InputError, match="but the recipe gives"):
        read(READY, "vit")
