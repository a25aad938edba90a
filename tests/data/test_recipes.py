"""Each recipe against the preprocessing that it names, written out with Pillow or OpenCV."""

import cv2
import numpy as np
import onnx
import pytest
from nets import Net
from PIL import Image
from scoring import saved

import ptqflow
from ptqflow.cli import main
from ptqflow.data.files.text import read_yaml
from ptqflow.data.images.source import fitting_recipes
from ptqflow.data.model_config.auto import auto_recipe
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.graph.files import load_model
from ptqflow.graph.signature import Port
from ptqflow.tasks.datasets.reader import read_source
from ptqflow.workflow.config import build_config

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
BICUBIC, BILINEAR = Image.Resampling.BICUBIC, Image.Resampling.BILINEAR
SIZES = [(333, 500), (481, 301), (427, 640), (97, 130)]


def shorter_side(picture, side, kernel):
    longer = int(side * max(picture.size) / min(picture.size))
    return picture.resize(
        (longer, side) if picture.width > picture.height else (side, longer), kernel
    )


def centre(picture, side, to_whole):
    left, top = (to_whole((length - side) / 2) for length in picture.size)
    return np.asarray(picture.crop((left, top, left + side, top + side)))


def torchvision(side, kernel=BICUBIC):
    return lambda picture: centre(shorter_side(picture, side, kernel), 224, round)


def letterbox(picture, to_whole, is_centred):
    ratio = 224 / max(picture.size)
    width, height = (to_whole(length * ratio + 1e-9) for length in picture.size)
    top, left = (round((224 - length) / 2 - 0.1) * is_centred for length in (height, width))
    canvas = np.full((224, 224, 3), 114)
    canvas[top : top + height, left : left + width] = cv2.resize(
        np.asarray(picture), (width, height)
    )
    return canvas


def ultralytics(picture):
    return letterbox(picture, round, True)


def stretched(kernel):
    return lambda picture: np.asarray(picture.resize((224, 224), kernel))


def described(processor, **fields):
    return {"preprocessor_config": {"image_processor_type": f"{processor}ImageProcessor"} | fields}


IMAGENET = {"image_mean": MEAN, "image_std": STD}
TIMM = {
    "input_size": [3, 224, 224],
    "crop_pct": 0.9,
    "interpolation": "bicubic",
    "mean": MEAN,
    "std": STD,
}
CASES = {
    "imagenet": (None, torchvision(256), MEAN, STD),
    "efficientnet_lite": (None, torchvision(256), 127 / 255, 128 / 255),
    "yolox": (None, lambda picture: letterbox(picture, int, False)[..., ::-1], 0, 1 / 255),
    "yolov5": (None, ultralytics, 0, 1),
    "yolov8": (None, ultralytics, 0, 1),
    "detr": (None, stretched(BILINEAR), MEAN, STD),
    "Hugging Face's ViT": (described("ViT"), stretched(BILINEAR), 0.5, 0.5),
    "Swin": (described("ViT", size=224, resample=3, **IMAGENET), stretched(BICUBIC), MEAN, STD),
    "ConvNeXt": (
        described("ConvNext", size={"shortest_edge": 224}, **IMAGENET),
        lambda picture: centre(shorter_side(picture, 256, BICUBIC), 224, int),
        MEAN,
        STD,
    ),
    "DeiT": (
        described("DeiT"),
        lambda p: centre(p.resize((256, 256), BICUBIC), 224, int),
        0.5,
        0.5,
    ),
    "timm": ({"config": {"pretrained_cfg": TIMM}}, torchvision(248), MEAN, STD),
    "Ultralytics": ({"task": "detect", "imgsz": "[224, 224]"}, ultralytics, 0, 1),
    "Ultralytics' classifier": (
        {"task": "classify", "imgsz": "[224, 224]"},
        torchvision(224, BILINEAR),
        0,
        1,
    ),
}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Noise, in which a shift by one pixel shows."""
    folder, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for number, size in enumerate(SIZES):
        Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)).save(
            folder / f"{number}.png"
        )
    return folder


def model_of(size=(224, 224)):
    net = Net((3, *size), batch=1)
    return net.model(net.stem())


def greys(feed, mean, std):
    return 255 * (np.moveaxis(feed["x"][0], 0, 2) * std + mean)


@pytest.mark.parametrize("name", CASES)
def test_a_recipe_is_within_a_level_of_grey_of_its_original(name, pictures, tmp_path):
    stated, prepare, mean, std = CASES[name]
    model, files = model_of(), stated or {}
    for key in ("task", "imgsz") if "task" in files else ():
        model.metadata_props.add(key=key, value=files[key])
    path = saved(model, tmp_path, **files)
    feeds = ptqflow.CalibrationReader(path, pictures, "auto" if stated else name)
    for feed, file in zip(feeds, sorted(pictures.iterdir()), strict=True):
        np.testing.assert_allclose(greys(feed, mean, std), prepare(Image.open(file)), atol=0.01)


def test_a_classifier_of_the_yolov5_repository_is_no_detector(pictures):
    net = Net((3, 8, 8), batch=1)
    model = net.model(net.op("Flatten", net.stem()))
    for key, value in ("stride", "32"), ("names", "{0: 'a'}"):
        model.metadata_props.add(key=key, value=value)
    with pytest.raises(ptqflow.InputError, match="no file of the model gives one"):
        ptqflow.CalibrationReader(model, pictures, "auto")


def test_vit_crops_as_it_always_has(pictures):
    feed = ptqflow.CalibrationReader(model_of(), pictures / "0.png", "vit").get_next()
    wanted = centre(Image.open(pictures / "0.png").resize((384, 256), BICUBIC), 224, int)
    np.testing.assert_allclose(greys(feed, 0.5, 0.5), wanted, atol=0.01)


def test_free_sizes_follow_the_image(pictures, tmp_path):
    model, picture = model_of(("H", "W")), Image.open(pictures / "0.png")
    path = saved(
        model, tmp_path, **described("Detr", size={"shortest_edge": 200, "longest_edge": 400})
    )
    detr, dbnet = (
        ptqflow.CalibrationReader(path, pictures, name).get_next() for name in ("auto", "dbnet")
    )
    np.testing.assert_allclose(
        greys(detr, MEAN, STD), picture.resize((300, 200), BILINEAR), atol=0.01
    )
    wanted = cv2.resize(np.asarray(picture), (512, 320))[..., ::-1]
    np.testing.assert_allclose(greys(dbnet, 0.5, 0.5), wanted, atol=0.01)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no file of model.onnx gives one.*\n.*efficientnet_lite, imagenet, vit"),
        ({"tokenizer": {}}, "no file of model.onnx gives one"),
        (described("Unknown", size=224), "sets image_processor_type to 'UnknownImageProcessor'"),
        ({"preprocessor_config": {"size": 224}}, "it lacks image_processor_type"),
        ({"preprocessor_config": [1]}, "holds no JSON object"),
        ({"processor_config": {"image_processor": "CLIP"}}, "sets image_processor to 'CLIP'"),
        (described("ViT", do_blur=True), "sets do_blur to True"),
        (described("ViT", gamma=2.2), "sets gamma to 2.2"),
        (described("ViT", do_rescale="false"), "sets do_rescale to 'false'"),
        (described("ViT", resample=5), "sets resample to 5"),
        (described("Segformer", do_center_crop=True), "sets do_center_crop to True"),
        (described("Detr"), "size keeps each image's proportions"),
        (described("DPT", keep_aspect_ratio=True), "keep_aspect_ratio keeps"),
        (described("Detr", pad_size=1333), "sets pad_size to 1333"),
        (described("ViT", do_resize=False), "becomes 333x500, which does not fit"),
        ({"config": {"pretrained_cfg": TIMM | {"color_space": "bgr"}}}, "color_space to 'bgr'"),
    ],
)
def test_auto_never_guesses_and_arrays_need_no_recipe(files, message, pictures, tmp_path):
    path, ready = saved(model_of(), tmp_path, **files), np.zeros((1, 3, 224, 224), np.float32)
    with pytest.raises(ptqflow.InputError, match=message):
        ptqflow.CalibrationReader(path, pictures, "auto")
    assert len(ptqflow.CalibrationReader(path, ready, "auto")) == 1


@pytest.mark.parametrize("recipe", [None, {}, {"task": "classification"}])
def test_fields_that_say_nothing_of_images_are_no_recipe_for_them(recipe, pictures):
    with pytest.raises(ptqflow.InputError, match="efficientnet_lite, imagenet, vit"):
        ptqflow.CalibrationReader(model_of(), pictures, recipe)


@pytest.mark.parametrize(
    ("shape", "output", "wanted"),
    [
        ((1, 64, 64, 3), (1, 1001), ["efficientnet_lite", "imagenet", "vit"]),
        ((1, 1, 28, 28), (1, 10), ["fashion"]),
        ((1, 3, 64, 64), (1, 84, 85), ["yolox"]),
        ((1, 3, 64, 64), (1, 252, 85), ["yolov5"]),
        ((1, 3, 64, 64), (1, 24, 84), ["yolov8"]),
        ((1, 3, "H", "W"), (1, 1, "H", "W"), ["dbnet", "efficientnet_lite", "imagenet", "vit"]),
        ((1, 4, 64, 64), (1, 10), []),
    ],
)
def test_the_recipes_that_fit_a_models_shapes(shape, output, wanted):
    assert fitting_recipes([Port("x", "float32", shape)], [Port("y", "float32", output)]) == wanted


@pytest.mark.parametrize(
    ("processor", "more"),
    [
        ("Blip", {"do_pad": True, "size_divisor": 32}),
        ("Mask2Former", {"_max_size": 1333, "size_divisibility": 32}),
        ("OwlViT", {"rescale": True}),
        ("PoolFormer", {"do_resize_and_center_crop": True}),
        ("ViT", {"id2label": {"0": "cat"}, "_name_or_path": "mine"}),
    ],
)
def test_leftover_keys_of_published_models_change_nothing(processor, more, pictures, tmp_path):
    def feed(**keys):
        files = described(processor, size={"height": 224, "width": 224}, **keys)
        path = saved(model_of(), tmp_path, **files)
        return ptqflow.CalibrationReader(path, pictures / "0.png", "auto").get_next()["x"]

    np.testing.assert_array_equal(feed(**more), feed())


@pytest.mark.parametrize("named", [{}, {"feature_extractor_type": "ImageFeatureExtractor"}])
def test_a_file_that_states_every_step_needs_no_known_class(named, pictures, tmp_path):
    steps = dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True)
    steps |= {"size": {"height": 224, "width": 224}, "resample": 3} | IMAGENET | named
    path = saved(model_of(), tmp_path, preprocessor_config=steps, config={"model_type": "mine"})
    feed = ptqflow.CalibrationReader(path, picture := pictures / "0.png", "auto").get_next()
    wanted = stretched(BICUBIC)(Image.open(picture))
    np.testing.assert_allclose(greys(feed, MEAN, STD), wanted, atol=0.01)


def test_nested_settings_come_first_and_axes_may_be_free(pictures, tmp_path):
    nested = described("ViT", size=224, do_rescale=False, image_mean=MEAN)["preprocessor_config"]
    net = Net(("num_channels", "height", "width"))
    model = net.model(net.op("Identity", net.x))
    path = saved(model, tmp_path, processor_config={"image_processor": nested}, **described("DeiT"))
    feed, picture = ptqflow.CalibrationReader(path, pictures, "auto").get_next(), pictures / "0.png"
    wanted = stretched(BILINEAR)(Image.open(picture))
    np.testing.assert_allclose(greys(feed, MEAN, 0.5) / 255, wanted, atol=0.01)
    assert ptqflow.CalibrationReader(path, picture, "vit").get_next()["x"].shape == (1, 3, 224, 224)


@pytest.mark.parametrize(
    "size", [{"shortest_edge": 224, "longest_edge": 224}, {"max_height": 224, "max_width": 224}]
)
def test_padding_is_zero_after_normalizing(size, pictures, tmp_path):
    path = saved(model_of(), tmp_path, **described("Detr", size=size, pad_size=224))
    feed = ptqflow.CalibrationReader(path, pictures, "auto").get_next()
    wanted = Image.open(pictures / "0.png").resize((224, 149), BILINEAR)
    np.testing.assert_allclose(greys(feed, MEAN, STD)[:149], wanted, atol=0.01)
    np.testing.assert_allclose(feed["x"][:, :, 149:], 0, atol=1e-6)


def test_converting_to_rgb_lays_transparent_pixels_over_white(tmp_path):
    Image.new("RGBA", (8, 8), (0, 0, 0, 51)).save(picture := tmp_path / "a.png")
    path = saved(model_of(), tmp_path, **described("Siglip"))
    feed = ptqflow.CalibrationReader(path, picture, "auto").get_next()
    np.testing.assert_allclose(greys(feed, 0.5, 0.5), 204, atol=0.01)


def ultralytics_config(output, **metadata):
    net = Net((3, 64, 64), batch=1)
    model = net.model(result := net.op("Identity", net.x))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(result, 1, output))
    stated = {"task": "detect", "imgsz": [64, 64], "names": {0: "a", 1: "b", 2: "c"}} | metadata
    onnx.helper.set_model_props(model, {key: str(value) for key, value in stated.items()})
    return ModelConfig(None, load_model(model))


@pytest.mark.parametrize(
    ("output", "metadata", "decoder"),
    [
        ((1, 7, 84), {"description": "Ultralytics beats_rtdetr model"}, "yolov8"),
        ((1, 300, 7), {"description": "Ultralytics best model"}, "rtdetr"),
        ((1, 300, 6), {"description": "Ultralytics rtdetr-l model trained on a.yaml"}, "rtdetr"),
        ((1, 300, 6), {"description": "Ultralytics YOLOv10n model trained on rtdetr/"}, "end2end"),
        ((1, 300, 6), {"description": "Ultralytics rtdetr model", "head": "Detect"}, "end2end"),
    ],
)
def test_what_makes_an_rtdetr(output, metadata, decoder):
    recipe = auto_recipe(ultralytics_config(output, **metadata), {}).recipe
    assert (recipe.decoder, recipe.resize == "stretch") == (decoder, decoder == "rtdetr")


@pytest.mark.parametrize(("output", "decoder"), [((1, 252, 8), "yolov5"), ((1, 7, 84), "yolov8")])
def test_yolov9_has_the_metadata_of_yolov5_and_the_output_of_yolov8(output, decoder):
    config = ultralytics_config(output, task=None, imgsz=None, stride=32)
    assert auto_recipe(config, {}).recipe.decoder == decoder


@pytest.mark.parametrize(("key", "value"), [("task", "track"), ("channels", 10), ("mean", 0.5)])
def test_metadata_that_is_not_followed_is_named(key, value):
    assert f"sets {key} to" in str(
        auto_recipe(ultralytics_config((1, 7, 84), **{key: value}), {}).error
    )


def test_overrides_go_on_the_models_files_and_never_on_a_guess(pictures, tmp_path):
    def recipe(files, **overrides):
        path = saved(model_of(), tmp_path / str(len(files)), **files)
        config = build_config({"model": {"path": str(path)}, "preprocess": overrides})
        loader = config.preprocess.loader(load_model(path), config.data)
        return read_source(pictures, loader)[1].recipe

    assert recipe(described("Detr"), resize="letterbox").mean == tuple(MEAN)
    with pytest.raises(ptqflow.InputError, match="None is named"):
        recipe({}, size=224, mean=0.5)
    whole = {"resize": "stretch", "color": "bgr", "divisor": 1, "mean": 0, "std": 1}
    assert recipe({}, **whole).color == "bgr"


@pytest.mark.parametrize("more", [[], ["-S", "preprocess.size=224"]])
def test_the_command_and_init_stop_without_a_recipe(more, pictures, tmp_path, capsys):
    model, out = str(saved(model_of(), tmp_path / "model")), tmp_path / "out.onnx"
    for arguments in (
        ["quantize", model, str(pictures), "-o", str(out), *more],
        ["init", str(out), "--model", model, "--calibration", str(pictures)],
    ):
        with pytest.raises(SystemExit):
            main(arguments)
        assert "efficientnet_lite, imagenet, vit" in capsys.readouterr().err and not out.exists()


def test_init_needs_no_recipe_for_a_function(pictures, tmp_path):
    (tmp_path / "own.py").write_text("def read(path):\n    return [0.0]\n")
    model = str(saved(model_of(), tmp_path, **described("Unknown")))
    given = ["--model", model, "--calibration", str(pictures)]
    main(["init", str(tmp_path), *given, "--function", f"{tmp_path}/own.py:read"])
    params = read_yaml(tmp_path / "params.yaml")
    assert (params["recipe"], params["preprocess"]["function"]) == (None, "own.py:read")
