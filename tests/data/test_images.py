import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFilter

from ptqflow import InputError
from ptqflow.data import list_images, read_image
from ptqflow.data.images.transform import Geometry, Transform, resize
from ptqflow.data.recipe import load_recipe
from ptqflow.graph.signature import Port

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (600, 900, 3), np.uint8))
PICTURE = NOISE.filter(ImageFilter.GaussianBlur(1))


def encoded(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "PNG"), ("P", "PNG"), ("RGBA", "PNG"), ("CMYK", "JPEG"), ("RGB", "BMP")],
)
def test_every_colour_mode_reads_as_rgb_whatever_the_name(tmp_path, mode, kind):
    path = tmp_path / "größe 写真 [1].JPG"
    path.write_bytes(encoded(PICTURE.convert(mode), kind))
    assert list_images(tmp_path) == [path]
    assert np.abs(read_image(path).astype(int) - Image.open(path).convert("RGB")).mean() < 1.5


def test_sixteen_bits_are_scaled_and_exif_is_obeyed(tmp_path):
    Image.fromarray(np.full((4, 4), 200 * 256 + 9, np.uint16)).save(tmp_path / "deep.png")
    assert (read_image(tmp_path / "deep.png") == 200).all()
    exif = Image.Exif()
    exif[274] = 6
    PICTURE.transpose(Image.Transpose.ROTATE_90).save(
        tmp_path / "turned.jpg", exif=exif, quality=98, subsampling=0
    )
    assert np.abs(read_image(tmp_path / "turned.jpg").astype(int) - PICTURE).mean() < 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_cut_files_are_refused_by_name(tmp_path, kind, share):
    content = encoded(PICTURE, kind)
    (tmp_path / "cut.jpg").write_bytes(content[: int(share * len(content))])
    with pytest.raises(InputError, match=r"cut\.jpg"):
        read_image(tmp_path / "cut.jpg")


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    content = bytearray(encoded(PICTURE, "PNG"))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(InputError, match="over 120,000,000 pixels"):
        read_image(tmp_path / "huge.png")


def test_clutter_and_circular_links_are_passed_over(tmp_path):
    for name in (
        "a/1.png",
        "a/._1.png",
        ".cache/2.png",
        "__MACOSX/3.png",
        "notes.txt",
        "Thumbs.db",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/again").symlink_to(tmp_path)
    assert list_images(tmp_path) == [tmp_path / "a/1.png"]


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(500, 750), (256, 384), (60, 90)])
def test_downscaling_matches_pillows(interpolation, size):
    wanted = np.asarray(PICTURE.resize(size[::-1], Image.Resampling[interpolation.upper()]), int)
    assert np.abs(resize(np.asarray(PICTURE), *size, interpolation, True) - wanted).mean() < 0.8


def transform(recipe, shape, dtype="float32", **fields):
    return Transform(load_recipe(recipe).override(fields), [Port("x", dtype, shape)])


@pytest.mark.parametrize("shape", [("N", 3, 224, 224), (1, 224, 224, 3), ("N", 3, "H", "W")])
def test_the_imagenet_recipe_with_size_and_layout_from_the_model(shape):
    applied = transform("imagenet", shape)
    got = applied.scaling.apply(applied.apply(np.asarray(PICTURE))[0])[0]
    wanted = np.asarray(PICTURE.resize((384, 256), Image.Resampling.BICUBIC))[16:240, 80:304] / 255
    wanted = (wanted - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert np.abs((got if shape[3] == 3 else got.transpose(1, 2, 0)) - wanted).mean() < 0.01


@pytest.mark.parametrize(("pad_at", "top"), [("top_left", 0), ("centre", 4)])
def test_letterbox_in_bgr(pad_at, top):
    red = np.full((20, 40, 3), (255, 0, 0), np.uint8)
    pixels, at = transform("yolox", (1, 3, 16, 16), pad_at=pad_at).apply(red)
    wanted = np.full((3, 16, 16), 114)
    wanted[:, top : top + 8] = np.reshape([0, 0, 255], (3, 1, 1))
    np.testing.assert_array_equal(pixels[0], wanted)
    assert at == Geometry(20, 40, top, 0, 8, 16, (16, 16))


def test_free_sizes_can_follow_the_image():
    applied = transform("imagenet", ("N", 3, "H", "W"), resize="none", multiple_of=32)
    assert applied.apply(np.asarray(PICTURE))[0].shape == (1, 3, 608, 896)


def test_a_size_that_contradicts_the_model_is_refused():
    with pytest.raises(InputError, match="size is 256x256, but the model takes"):
        transform("imagenet", (1, 3, 224, 224), size=256)
