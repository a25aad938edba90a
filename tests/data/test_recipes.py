"""Each recipe against the preprocessing that it names, written out with Pillow or OpenCV."""

import cv2
import numpy as np
import pytest
from nets import Net
from PIL import Image
from scoring import saved

import ptqflow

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
    said, prepare, mean, std = CASES[name]
    model, files = model_of(), said or {}
    for key in ("task", "imgsz") if "task" in files else ():
        model.metadata_props.add(key=key, value=files[key])
    path = saved(model, tmp_path, **files)
    feeds = ptqflow.CalibrationReader(path, pictures, "auto" if said else name)
    for feed, file in zip(feeds, sorted(pictures.iterdir()), strict=True):
        np.testing.assert_allclose(greys(feed, mean, std), prepare(Image.open(file)), atol=0.01)


def test_a_classifier_of_the_yolov5_repository_is_no_detector(pictures):
    net = Net((3, 8, 8), batch=1)
    model = net.model(net.op("Flatten", net.stem()))
    for key, value in ("stride", "32"), ("names", "{0: 'a'}"):
        model.metadata_props.add(key=key, value=value)
    with pytest.raises(ptqflow.InputError, match="does not say how to prepare"):
        ptqflow.CalibrationReader(model, pictures, "auto")


def test_vit_crops_as_it_always_has(pictures):
    feed = ptqflow.CalibrationReader(model_of(), pictures / "0.png", "vit").get_next()
    wanted = centre(Image.open(pictures / "0.png").resize((384, 256), BICUBIC), 224, int)
    np.testing.assert_allclose(greys(feed, 0.5, 0.5), wanted, atol=0.01)


def test_free_sizes_follow_the_picture(pictures, tmp_path):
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
        ({}, "does not say how to prepare its data"),
        (
            described("Unknown", size=224),
            "No recipe follows from preprocessor_config.json.*image_mean",
        ),
        ({"preprocessor_config": [1]}, "holds no JSON object"),
    ],
)
def test_auto_never_guesses(files, message, pictures, tmp_path):
    with pytest.raises(ptqflow.InputError, match=message):
        ptqflow.CalibrationReader(saved(model_of(), tmp_path, **files), pictures, "auto")
