"""Two trained detectors from their makers' wheels, on generated pictures."""

import random

import numpy as np
import pytest
from nets import ROOT
from PIL import Image, ImageDraw, ImageFont
from projects import Project

from benchmarks.suite import pictures
from benchmarks.suite.cases import DBNET
from benchmarks.suite.detection import YOLOX_MAP
from benchmarks.suite.making import Sources, cached, from_wheel
from benchmarks.suite.measuring import judge
from benchmarks.suite.samples import Samples
from benchmarks.suite.scores import MASK_IOU

pytestmark = pytest.mark.full

CHARACTER_YOLOX = from_wheel("ddddocr==1.6.1", "ddddocr/common_det.onnx")


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return Project(tmp_path / "project", library=ROOT / "src")


def blotches(rng, size):
    colours = rng.integers(90, 230, (5, 6, 3), np.uint8)
    return Image.fromarray(colours).resize(size, Image.BICUBIC)


def draw_letters(root, part, count, rng):
    """Wide pictures, so that the boxes have to follow the letterbox."""
    for kind in "images", "labels":
        (root / kind / part).mkdir(parents=True)
    for index in range(count):
        picture, rows = blotches(rng, size := (600, 400)), []
        draw = ImageDraw.Draw(picture)
        for cell in rng.permutation(6)[:4]:
            at = tuple(np.array(divmod(cell, 2)) * 190 + rng.integers(15, 60, 2))
            font = ImageFont.load_default(int(rng.integers(70, 110)))
            letter = {"text": rng.choice(list("ABDEGHKNRSXZ")), "font": font, "stroke_width": 2}
            draw.text(at, fill=tuple(rng.integers(0, 60, 3)), **letter)
            low, high = np.reshape(draw.textbbox(at, **letter), (2, 2)) / size
            rows.append([0, *(low + high) / 2, *(high - low)])
        picture.save(root / "images" / part / f"{index:02}.png")
        np.savetxt(root / "labels" / part / f"{index:02}.txt", rows, "%g")


def test_a_yolox_goes_through_the_pipeline_and_keeps_its_map(project, tmp_path):
    sources, rng = Sources(tmp_path, coco=tmp_path / "letters"), np.random.default_rng(0)
    folder = cached("yolox", CHARACTER_YOLOX, sources)
    draw_letters(sources.coco, "calibration", 12, rng)
    draw_letters(sources.coco, "evaluation", 32, rng)
    data = [f"--{part}={sources.coco / 'images' / part}" for part in ("calibration", "evaluation")]
    project.run("ptqflow", "init", ".", "--model", folder / "model.onnx", *data, "--recipe=yolox")
    project.edit("params.yaml", "latency_runs: 100", "latency_runs: 5")
    assert project.repro()[-1] == "export"

    exported = project.root / "models/export/model.onnx"
    samples = pictures.for_yolox(folder, sources, 32)
    judged = judge(folder / "model.onnx", exported, samples, (YOLOX_MAP,))
    reported = project.json("models/report/metrics.json")
    assert judged["float_map"] > 55 and judged["map"] > judged["float_map"] - 2
    assert judged["sqnr_db"] > 27 and judged["size_mb"] < 0.35 * judged["float_size_mb"]
    for key in "float_map", "map":
        assert reported[key] == pytest.approx(judged[key], abs=1)


def test_the_command_keeps_a_text_detectors_masks(project, tmp_path):
    folder, rng = cached("dbnet", DBNET, Sources(tmp_path)), np.random.default_rng(0)
    drawn = [pictures.lettered(blotches(rng, (320, 320)), random.Random(n)) for n in range(32)]
    feeds = [pictures.dbnet_feed(picture) for picture, _ in drawn]
    samples = Samples(feeds[:16], feeds[16:], [mask for _, mask in drawn[16:]], "")
    samples.save(folder)
    model, out = folder / "model.onnx", folder / "quantized.onnx"
    data = folder / "calibration", "--evaluation", folder / "evaluation"
    project.run("ptqflow", "quantize", model, *data, "-o", out, "-S", "evaluate.latency_runs=5")

    judged = judge(model, out, samples, (MASK_IOU,))
    assert judged["float_mask_iou"] > 50 and judged["mask_iou"] > judged["float_mask_iou"] - 2
    assert judged["sqnr_db"] > 17 and judged["size_mb"] < 0.4 * judged["float_size_mb"]
