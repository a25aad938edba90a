"""Images of more than 8 bits."""

import cv2
import numpy as np
import onnxruntime as ort
import pytest
from nets import Net

import ptqflow
from ptqflow import InputError
from ptqflow.data.loader import Loader
from ptqflow.data.recipe import load_recipe
from ptqflow.graph.signature import Port
from ptqflow.tasks.datasets.reader import read_source

SHARES = np.random.default_rng(0).random((12, 12, 3))
SHARES[0, 0] = 1


def counts(bits, dtype=np.uint16):
    return np.rint(SHARES * (2**bits - 1)).astype(dtype)


def save(path, rgb):
    assert cv2.imwrite(str(path), rgb[..., [2, 1, 0, 3][: rgb.shape[2]]] if rgb.ndim == 3 else rgb)


def read(source, side=12, dtype="float32", normalized=True, **recipe):
    port = Port("x", dtype, (1, side, side, 3))
    return read_source(source, Loader([port], load_recipe(recipe), normalized))[0]


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize(
    ("name", "values", "bits", "white"),
    [
        ("a.png", counts(10), 10, 1023),
        ("a.tif", counts(14), 14, 16383),
        ("a.tif", counts(12, np.int16) - 1024, 12, 4095),
        ("a.tif", counts(12, np.float32), 12, 4095),
        ("a.tif", np.float32(SHARES), 32, 1),
        ("a.tif", counts(8, np.uint8), 12, 255),
    ],
)
def test_levels_are_kept(tmp_path, name, values, bits, white, channels, warnings_of):
    opaque = np.full_like(values[..., :1], 255)
    save(tmp_path / name, {1: values[..., 0], 3: values, 4: np.dstack([values, opaque])}[channels])
    wanted = (values[..., [0, 0, 0]] if channels == 1 else values) / white
    samples = read(tmp_path, bit_depth=bits)
    np.testing.assert_allclose(samples[0].feed["x"][0], wanted, atol=1e-6)
    np.testing.assert_allclose(samples.unscaled()[0].feed["x"][0], wanted * 255, atol=1e-4)
    assert not warnings_of()


@pytest.mark.parametrize("side", [5, 30])
@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
def test_levels_survive_resizing(tmp_path, side, resize):
    for level in (2000, 2001):
        save(tmp_path / f"{level}.png", np.full((12, 12), level, np.uint16))
    save(tmp_path / "edges.png", np.uint16(SHARES > 0.5) * 4095)
    *flat, edges = read(tmp_path, side, bit_depth=12, resize=resize, interpolation="bicubic")
    for batch, level in zip(flat, (2000, 2001), strict=True):
        np.testing.assert_allclose(batch.feed["x"] * 4095, level, atol=0.01)
    assert 0 <= edges.feed["x"].min() < edges.feed["x"].max() <= 1


@pytest.mark.parametrize("source", ["a.npy", "a.raw"])
def test_raw_arrays_and_dumps_have_a_depth_too(tmp_path, source):
    np.save(tmp_path / "a.npy", counts(12))
    counts(12).tofile(tmp_path / "a.raw")
    (batch,) = read(tmp_path / source, normalized=False, bit_depth=12, dump_layout="nhwc")
    np.testing.assert_allclose(batch.feed["x"][0], counts(12) / 4095, atol=1e-6)


@pytest.mark.parametrize(("name", "values"), [("a.png", counts(16)), ("a.tif", SHARES)])
def test_images_that_use_their_whole_range_need_no_depth(tmp_path, name, values):
    save(tmp_path / name, values)
    np.testing.assert_allclose(read(tmp_path)[0].feed["x"][0], SHARES, atol=1 / 255)


@pytest.mark.parametrize(
    ("values", "recipe", "message"),
    [
        (counts(14), {"bit_depth": 12}, "12 bits end at 4,095"),
        (counts(12), {}, "(?s)16 levels.*bit_depth.*12 would hold them"),
        (counts(14), {}, "(?s)64 levels.*14 would hold them"),
        (np.float32(SHARES / 9), {}, "32 would hold them"),
        (counts(16), {"divisor": 65535}, "not one for bytes"),
        (counts(16), {"dtype": "uint16", "divisor": 1}, "not one for bytes"),
        (counts(12, np.int16), {}, "nothing says what is white"),
        (counts(12, np.float32), {}, "nothing says what is white"),
        (np.float32(SHARES), {"bit_depth": 16}, "black at 16 bits"),
        (counts(12), {"bit_depth": 12, "divisor": 4095}, "with a divisor of 255"),
    ],
)
def test_a_depth_that_does_not_fit_is_refused(tmp_path, values, recipe, message):
    save(tmp_path / "a.tif", values)
    with pytest.raises(InputError, match=message):
        read(tmp_path, **recipe)


@pytest.mark.parametrize(("dtype", "bits"), [("uint16", 16), ("int32", 12), ("uint8", 12)])
def test_an_integer_input_gets_the_levels_that_it_can_hold(tmp_path, dtype, bits, warnings_of):
    save(tmp_path / "a.png", counts(bits))
    wanted = np.rint(counts(12) / 4095 * 255) if dtype == "uint8" else counts(bits)
    (batch,) = read(tmp_path, dtype=dtype, bit_depth=bits, divisor=1)
    np.testing.assert_array_equal(batch.feed["x"][0], wanted)
    assert ("256 levels are left" in warnings_of()) == (dtype == "uint8")


def test_a_signed_byte_takes_pixels_only_less_128(tmp_path):
    save(tmp_path / "a.png", counts(8, np.uint8))
    (batch,) = read(tmp_path, dtype="int8", divisor=1, mean=128)
    np.testing.assert_array_equal(batch.feed["x"][0], counts(8, int) - 128)
    with pytest.raises(InputError, match="cannot hold pixels"):
        read(tmp_path, dtype="int8")


def test_a_folded_model_takes_the_files_own_values(tmp_path):
    net = Net()
    model = net.model(net.stem())
    save(tmp_path / "a.png", counts(12))
    recipe = load_recipe("vit").override({"bit_depth": 12, "resize": "stretch"})
    module = ptqflow.quantize(model, tmp_path / "a.png", recipe=recipe, effort="fast")
    module.export(tmp_path / "plain.onnx")
    module.export(tmp_path / "folded.onnx", fold_preprocessing=True)
    (feed,) = ptqflow.CalibrationReader(model, tmp_path / "a.png", recipe)
    pixels = {"x": counts(12).transpose(2, 0, 1)[None]}
    np.testing.assert_array_equal(
        ort.InferenceSession(tmp_path / "folded.onnx").run(None, pixels),
        ort.InferenceSession(tmp_path / "plain.onnx").run(None, feed),
    )
    save(tmp_path / "a.tif", np.float32(SHARES))
    module = ptqflow.quantize(model, tmp_path / "a.tif", recipe={"bit_depth": 32}, effort="fast")
    with pytest.raises(InputError, match="cannot hold 32 bits"):
        module.export(tmp_path / "floats.onnx", fold_preprocessing=True)
