"""Segmentation, images and depth."""

import numpy as np
import pytest
from nets import Net
from PIL import Image
from scoring import evaluated, saved, scored
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import ptqflow
from ptqflow.data.labels.array_label import ArrayLabel
from ptqflow.tasks.image_to_image import Depth, ImageToImage
from ptqflow.tasks.segmentation import Segmentation

RANDOM = np.random.default_rng(0)
MASK = (
    np.uint8([[0, 0, 1, 1], [0, 0, 1, 1], [2, 2, 255, 255], [2, 2, 255, 255]])
    .repeat(2, 0)
    .repeat(2, 1)
)
BLOCKS = RANDOM.integers(0, 3, (6, 3, 4)).astype(np.uint8).repeat(16, 1).repeat(16, 2)


def one_hot(mask, classes=3):
    return np.moveaxis(np.eye(classes, dtype=np.float32)[mask % classes], 2, 0)[None]


@pytest.mark.parametrize(
    "form",
    [
        one_hot,
        lambda m: np.moveaxis(one_hot(m), 1, 3),
        lambda m: m[None].astype(np.int64) % 3,
        lambda m: m[None, None].astype(np.float32) % 3,
    ],
)
def test_miou_leaves_out_void_pixels(form):
    worse = MASK.copy()
    worse[:2, 4:] = 0
    figures = scored(Segmentation(), [form(MASK)] * 2, [form(worse)] * 2, [ArrayLabel.of(MASK)] * 2)
    assert figures["float_miou"] == 100 and figures["pixel_agreement"] == 87.5
    assert figures["miou"] == pytest.approx(100 * (16 / 24 + 8 / 16 + 1) / 3)


@pytest.mark.parametrize("white", [1, 255])
@pytest.mark.parametrize("values", [(0.1, 0.9), (-3, 0.2), (0.1, 1.0000001)])
def test_one_channel_is_a_probability_or_a_logit(white, values):
    output = np.float32(values)[(MASK == 1).astype(int)][None, None]
    label = ArrayLabel.of(np.uint8(white) * (MASK == 1))
    assert scored(Segmentation(), [output], [output], [label])["miou"] == 100


def test_a_mask_with_a_class_that_the_model_lacks_is_refused():
    with pytest.raises(ptqflow.InputError, match="hold class 17, but the model's run from 0 to 2"):
        scored(
            Segmentation(), [one_hot(MASK)], [one_hot(MASK)], [ArrayLabel.of(MASK + np.uint8(15))]
        )


def identity(size=("H", "W")):
    net = Net((3, *size), batch=1)
    return net.model(net.op("Conv", net.x, net.const(np.eye(3)[..., None, None])))


@pytest.fixture
def pictures(tmp_path):
    """Each pixel's class is its brightest channel."""
    (folder := tmp_path / "images/val").mkdir(parents=True)
    for n, mask in enumerate(BLOCKS):
        Image.fromarray(np.uint8(np.eye(3) * 200 + 20)[mask]).save(folder / f"{n}.png")
    return folder


def beside(pictures, name, make):
    (folder := pictures.parent.with_name(name) / "val").mkdir(parents=True)
    for n in range(len(BLOCKS)):
        make(n).save(folder / f"{n}.png")
    return folder


def with_palette(n):
    mask = Image.fromarray(BLOCKS[n])
    mask.putpalette([9, 9, 9, 200, 0, 0, 0, 200, 0])
    return mask


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop"])
@pytest.mark.parametrize(
    "make", [with_palette, lambda n: Image.fromarray(BLOCKS[n]).convert("RGB")]
)
def test_masks_beside_the_images_follow_the_recipe(resize, make, pictures):
    beside(pictures, "masks", make)
    figures = evaluated(identity((48, 48)), pictures, recipe={"resize": resize})
    assert figures["float_miou"] > 98 and not figures["near_chance"] and "agreement" not in figures


def test_a_missing_mask_is_named(pictures):
    (beside(pictures, "masks", with_palette) / "3.png").unlink()
    with pytest.raises(ptqflow.InputError, match=r"no file for 1 of 6 files: 3\.png"):
        evaluated(identity(), pictures, recipe={"resize": "none", "task": "segmentation"})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda n: Image.fromarray(BLOCKS[n] + np.uint8(7)), "holds class"),
        (lambda n: Image.fromarray(BLOCKS[n, :20]), "is 64x20"),
        (lambda n: with_palette(n).convert("RGB"), "is in colour"),
    ],
)
def test_masks_that_do_not_fit_stop_only_a_run_that_is_scored_by_them(make, cause, pictures):
    beside(pictures, "masks", make)
    module = ptqflow.quantize(identity(), pictures, recipe={"resize": "none"}, effort="fast")
    with pytest.raises(ptqflow.InputError, match=f"(?s){cause}.*evaluation_labels to none"):
        module.evaluate(pictures)
    assert "miou" not in module.evaluate(pictures, labels="none", latency_runs=2)


def test_auto_takes_masks_that_count_from_one(pictures, tmp_path):
    beside(pictures, "masks", lambda n: Image.fromarray(BLOCKS[n] + np.uint8(1)))
    processor = {"do_reduce_labels": True, "do_resize": False, "do_normalize": False}
    config = {"architectures": ["SegformerForSemanticSegmentation"], "model_type": "segformer"}
    model = saved(identity(), tmp_path / "model", config=config, preprocessor_config=processor)
    assert evaluated(model, pictures, recipe="auto")["float_miou"] == 100


def test_a_custom_metric_gets_masks_only_if_they_are_asked_for(pictures):
    masks, given = beside(pictures, "masks", with_palette), []
    module = ptqflow.quantize(identity(), pictures, recipe={"resize": "none"}, effort="fast")
    for options in {}, {"labels": masks}:
        module.evaluate(
            pictures, metrics=lambda _, labels: given.append(labels) or 0, resamples=0, **options
        )
    assert given[0][0] == "0.png" and np.array_equal(given[-1], BLOCKS)


@pytest.mark.parametrize(("gain", "shift"), [(1, 0), (255, 0), (127.5, 127.5)])
def test_psnr_and_ssim_are_those_of_the_library_on_any_usual_scale(gain, shift):
    target = RANDOM.integers(30, 220, (16, 20, 3)).astype(np.uint8)
    results = [target + RANDOM.normal(0, spread, target.shape) for spread in (2, 4)]
    before, after = (np.moveaxis((own - shift) / gain, 2, 0)[None] for own in results)
    figures = scored(ImageToImage(), [before], [after], [ArrayLabel.of(target)])
    psnr = peak_signal_noise_ratio(target.astype(float), results[1], data_range=255)
    ssim = structural_similarity(target.astype(float), results[1], data_range=255, channel_axis=2)
    assert (figures["psnr"], figures["ssim"]) == pytest.approx((psnr, ssim), rel=1e-4)
    assert figures["psnr_change"] == pytest.approx(-6, abs=1)


def test_images_are_scored_against_their_targets_or_the_float_model(pictures):
    recipe = {"resize": "none", "task": "picture"}
    alone = evaluated(identity(), pictures, recipe=recipe)
    assert alone["psnr"] > 35 and "float_psnr" not in alone
    beside(pictures, "targets", lambda n: Image.open(pictures / f"{n}.png").point(lambda v: v + 5))
    paired = evaluated(identity(), pictures, recipe=recipe)
    assert paired["float_psnr"] == pytest.approx(20 * np.log10(255 / 5), abs=0.01)


@pytest.mark.parametrize("output_of", [lambda metres: 3 * metres - 1, lambda metres: 40 / metres])
def test_depth_may_be_scaled_or_inverted_but_not_shifted_by_quantization(output_of):
    metres = RANDOM.uniform(1, 9, (12, 12))
    label = np.where(RANDOM.random(metres.shape) < 0.2, 0, metres)
    output = output_of(metres)[None]
    figures = scored(Depth(), [output], [output + 1], [ArrayLabel.of(label)])
    assert figures["float_psnr"] > 90 and figures["psnr"] < 40
