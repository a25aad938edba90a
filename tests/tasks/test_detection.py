import contextlib
import io
import json

import numpy as np
import pytest
from nets import Net
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scoring import evaluated, saved

import ptqflow
from ptqflow.data.listing import list_entries
from ptqflow.data.loader import Loader
from ptqflow.data.recipe import load_recipe
from ptqflow.data.samples import Samples
from ptqflow.graph.signature import Port
from ptqflow.tasks.average_precision import average_precisions
from ptqflow.tasks.decoders import decode
from ptqflow.tasks.detection import CHANGED_COLOUR, KEPT_COLOUR, Detection, Detections
from ptqflow.tasks.metrics import resample_counts

BOX = [[2, 12, 8, 16, 8, 0.9]]


def grid_rows():
    rows = np.zeros((84, 8), np.float32)
    rows[:2] = [[20, 12, 16, 8, 1, 0, 0, 0.9], [21, 12, 16, 8, 1, 0, 0, 0.8]]
    return rows


@pytest.mark.parametrize("decoder", ["yolox", "yolov5", "yolov8"])
def test_decoders_find_one_box_among_its_duplicates(decoder):
    rows = grid_rows()
    if decoder == "yolox":
        rows[:2, :4] = [[2.5, 1.5, np.log(2), 0], [1.6, 1.5, np.log(2), 0]]
    raw = np.delete(rows, 4, 1).T if decoder == "yolov8" else rows
    np.testing.assert_allclose(decode(decoder, {"y": raw}, (64, 64)).boxes, BOX, rtol=1e-5)


@pytest.mark.parametrize(("decoder", "classes"), [("yolov8", [2, 2, 0]), ("yolov5", [2, 0])])
def test_every_class_of_a_box_counts_down_to_a_low_score(decoder, classes):
    rows = grid_rows()
    # The second box overlaps the first by 0.68.
    rows[0, 5], rows[0, 6], rows[1, 0] = 0.002, 0.0005, 23
    raw = np.delete(rows, 4, 1).T if decoder == "yolov8" else rows
    assert decode(decoder, {"y": raw}, (64, 64)).boxes[:, 0].tolist() == classes


def test_mask_weights_and_keypoints_are_no_classes():
    raw = np.vstack([np.delete(grid_rows(), 4, 1).T, np.full((6, 84), 5)])
    with_masks = decode("yolov8", {"y": raw, "prototypes": np.zeros((6, 16, 16))}, (64, 64))
    for boxes, classes in with_masks, decode("yolov8", {"y": raw}, (64, 64), classes=3):
        np.testing.assert_allclose(boxes, BOX, rtol=1e-5)
        assert classes == 3


SHARES = [20 / 128, 12 / 64, 16 / 128, 8 / 64]


@pytest.mark.parametrize(
    ("decoder", "outputs"),
    [
        ("end2end", {"y": [[12, 8, 28, 16, 0.9, 2], [0] * 6]}),
        ("end2end", {"labels": [2], "boxes": [[12.0, 8, 28, 16]], "scores": [0.9]}),
        # Three classes and "no object" make the scores as wide as a box.
        ("detr", {"logits": np.log([[0.02, 0.03, 0.9, 0.05]]), "pred_boxes": [SHARES]}),
        ("rtdetr", {"pred_boxes": [SHARES], "logits": [[-9, -9, np.log(9)]]}),
        ("rtdetr", {"y": [[*SHARES, 0.1, 0.2, 0.9]]}),
        ("rtdetr", {"y": [[*SHARES, 0.9, 2]]}),
    ],
)
def test_decoders_of_models_that_need_no_suppression(decoder, outputs):
    arrays = {name: np.array(values) for name, values in outputs.items()}
    np.testing.assert_allclose(decode(decoder, arrays, (64, 128)).boxes, BOX, rtol=1e-5)


def test_a_wrong_decoder_names_the_outputs():
    with pytest.raises(ptqflow.InputError, match=r"detr decoder cannot read .*84"):
        decode("detr", {"y": grid_rows()}, (64, 64))


def by_pycocotools(found, truth):
    objects = [
        {"image_id": n, "category_id": c, "bbox": box, "area": box[2] * box[3], "iscrowd": crowd}
        for n, rows in enumerate(truth)
        for c, *box, crowd in rows
    ]
    detections = [
        {"image_id": n, "category_id": int(c), "bbox": box, "score": score}
        for n, rows in enumerate(found)
        for c, *box, score in rows.tolist()
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": n} for n in range(len(truth))],
            "categories": [{"id": n} for n in range(4)],
            "annotations": [own | {"id": n} for n, own in enumerate(objects, 1)],
        }
        coco.createIndex()
        result = COCOeval(coco, coco.loadRes(detections), "bbox")
        result.evaluate()
        result.accumulate()
        result.summarize()
    return 100 * result.stats[:2]


@pytest.mark.parametrize("seed", range(4))
def test_map_is_that_of_pycocotools_on_the_images_and_on_each_resample(seed):
    random, truth, found = np.random.default_rng(seed), [], []
    for _ in range(12):
        boxes = random.uniform(10, 60, (random.integers(0, 5), 4))
        classes = random.integers(0, 4, len(boxes))
        rows = zip(classes.tolist(), boxes.tolist(), strict=True)
        truth.append([[c, *box, int(random.random() < 0.15)] for c, box in rows])
        near = np.tile(np.column_stack([classes, boxes]), (2, 1))
        near[:, 1:] += random.normal(0, 3, (len(near), 4))
        guesses = np.vstack([near, [random.integers(0, 5), 5, 5, 20, 20]])
        found.append(np.column_stack([guesses, random.random(len(guesses))]))
    counts = resample_counts(12, 3)
    for row, *ours in zip(counts, *average_precisions(found, truth, counts), strict=True):
        chosen = np.repeat(np.arange(12), row.astype(int))
        theirs = by_pycocotools([found[n] for n in chosen], [truth[n] for n in chosen])
        np.testing.assert_allclose(ours, theirs, atol=1e-9)


def test_a_label_of_negative_area_is_no_missed_object():
    found, truth = np.array([[0, 4, 4, 20, 20, 0.9]]), [[0, 4, 4, 20, 20, 0], [0, 50, 9, -5, 8, 0]]
    np.testing.assert_allclose(average_precisions([found], [truth], np.ones((1, 1))), 100)


def test_a_box_that_moved_or_went_is_drawn_in_red():
    kept, gone = [0, 4, 4, 20, 20, 0.9], [1, 60, 60, 20, 20, 0.9]
    seen = Detections(np.array([kept, gone]), np.array([kept, [1, 60, 10, 20, 20, 0.4]]))
    before, after = Detection().draw(seen, np.zeros((50, 50, 3), np.uint8), 0.5)
    assert Detection().difference(seen) == 1 and not after[30, 30].any()
    assert (tuple(before[2, 2]), tuple(before[30, 30])) == (KEPT_COLOUR, CHANGED_COLOUR)


def constant_detector(outputs):
    """It has a layer to quantize, which moves its outputs only a little."""
    net = Net((3, 32, 32), batch=1)
    wobble = net.op("Mul", net.op("ReduceMean", net.stem(), keepdims=0), net.const(1e-3))
    return net.model(*(net.op("Add", net.const([own]), wobble) for own in outputs))


@pytest.fixture
def dataset(tmp_path):
    """Each image has a stop sign: class 11 of COCO's 80, and id 13."""
    for split in "train", "val":
        for kind in "images", "labels":
            (tmp_path / kind / split).mkdir(parents=True)
        for n in range(3 + (split == "val")):
            Image.new("RGB", (64, 48), (40 * n, len(split), 0)).save(
                tmp_path / f"images/{split}/{n}.png"
            )
            (tmp_path / f"labels/{split}/{n}.txt").write_text("11 0.5 0.5 0.5 0.25\n")
    names = {n: "stop sign" if n == 11 else f"thing {n}" for n in range(80)}
    content = {"path": ".", "train": "images/train", "val": "images/val", "names": names}
    (tmp_path / "data.yaml").write_text(json.dumps(content))
    return tmp_path


@pytest.mark.parametrize("source", ["images/val", "data.yaml"])
@pytest.mark.parametrize("recipe", ["auto", "detr"])
def test_detr_is_scored_on_labels_of_80_classes(recipe, source, dataset):
    logits = np.zeros((2, 92))
    logits[0, 13] = logits[1, 91] = 9
    config = {"architectures": ["DetrForObjectDetection"], "model_type": "detr"}
    model = constant_detector([logits, [[0.5, 0.5, 0.5, 0.25]] * 2])
    path = saved(model, dataset / "detr", config=config, preprocessor_config={"size": [32, 32]})
    figures = evaluated(path, dataset / source, recipe=recipe)
    assert (figures["float_map"], figures["map"], figures["samples"]) == (100, 100, 4)
    assert figures["map_change_low"] == figures["map_change_high"] == 0


def test_boxes_are_clipped_to_the_image_and_not_to_the_letterbox(dataset):
    for file in (dataset / "labels/val").iterdir():
        file.write_text("11 0.5 0.5 1 1\n")
    model = constant_detector([[[-3, 0, 40, 32, 0.9, 11], [0] * 6]])
    recipe = {"resize": "letterbox", "decoder": "end2end"}
    assert evaluated(model, dataset / "images/val", recipe=recipe)["float_map"] == 100


def test_windows_are_stored_for_each_image_of_a_batch(dataset):
    loader = Loader([Port("x", "float32", (3, 3, 32, 32))], load_recipe("yolov8"))
    folder = dataset / "stored"
    loader.store_entries(list_entries(dataset / "images/val"), folder).save_index(folder)
    windows = [batch.windows for batch in Samples.open(folder)]
    assert windows == [[[0, 4, 32, 24]] * 3, [[0, 4, 32, 24]]]


def test_ultralytics_metadata_gives_the_letterbox_the_decoder_and_the_classes(dataset):
    # The 64x48 picture lies in rows 4 to 28, and the model has the stop sign second.
    model = constant_detector([[[8, 13, 24, 19, 0.9, 1], [0] * 6]])
    said = {
        "task": "detect",
        "imgsz": [32, 32],
        "end2end": True,
        "names": {0: "cat", 1: "stop sign"},
    }
    for key, value in said.items():
        model.metadata_props.add(key=key, value=str(value))
    assert evaluated(model, dataset / "data.yaml", recipe="auto")["float_map"] == 100
