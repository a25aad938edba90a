import json

import numpy as np
import pytest
from PIL import Image

from ptqflow import InputError
from ptqflow.data.loader import Loader
from ptqflow.data.recipe import load_recipe
from ptqflow.graph.signature import Port
from ptqflow.tasks.datasets.splits import DataOptions, choose_split


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The rows and facts of one image of 100 x 100 pixels."""
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (100, 100)).save("a.png")

    def boxes(labels, classes=None):
        name = "a.txt" if isinstance(labels, str) else "coco.json"
        (tmp_path / name).write_text(labels if name == "a.txt" else json.dumps(labels))
        (tmp_path / "classes").write_text(classes or "")
        loader = Loader([Port("x", "float32", (1, 3, 100, 100))], load_recipe("yolov8"))
        options = DataOptions(
            ".",
            ".",
            classes=classes and "classes",
            calibration_labels="none",
            evaluation_labels=None if name == "a.txt" else name,
        )
        listed, facts = choose_split(options, loader, "evaluation")
        return np.array(loader.store_entries(listed).labels[0]), facts

    return boxes


def coco(ids, box=(10, 20, 30, 40), size=(100, 100)):
    return {
        "images": [{"id": 1, "file_name": "a.png", "width": size[0], "height": size[1]}],
        "categories": [{"id": key, "name": f"c{key}"} for key in ids],
        "annotations": [{"image_id": "1", "category_id": key, "bbox": box} for key in ids],
    }


@pytest.mark.parametrize(
    "row",
    [
        "0.5 0.5 0.4 0.2",
        "0.5 0.5 0.4 0.2 0.4 0.5 2",
        "0.5 0.5 0.4 0.2 0.4 0.5 2 0 0 0",
        "0.5 0.5 0.4 0.2 0.4 0.5 1 0.6 0.5 1",
        "0.5 0.5 0.4 0.2" + " 0.4 0.5 2.000000" * 17,
        "0.3 0.4 0.7 0.4 0.5 0.6",
        "0.5 0.4 0.3 0.5 0.5 0.6 0.7 0.5",
        "0.5 0.4 0.3 0.5 0.5 0.6 0.7 0.55 0.5 0.4",
    ],
)
def test_yolo_boxes_poses_and_polygons(read, row, warnings_of):
    np.testing.assert_allclose(read(f"1 {row}")[0], [[1, 30, 40, 40, 20, 0]])
    assert not warnings_of()


def test_rows_of_unequal_length_are_polygons(read):
    rows, _ = read("0 0.4 0.4 0.6 0.4 0.5 0.6\n0 0.4 0.4 0.6 0.4 0.6 0.5 0.5 0.6")
    np.testing.assert_allclose(rows, [[0, 40, 40, 20, 20, 0]] * 2)


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        ("0 0.5 0.5 0.4 0.2 0.4 0.5 0.65 0.55", None, "polygons, or boxes with keypoints"),
        ("0 0.5 0.5 0.4 0.2 0.93", None, "is no YOLO box"),
        ("2 0.5 0.5 0.4 0.2", "cat\ndog", "lists only 2"),
        (coco(["cat", "dog"]), None, "have no order"),
        (coco([1, 1]), None, "one id to several categories"),
        (coco([1], size=(100, 160)), None, "its boxes are for 100x160"),
        (coco([1], box=(0.1, 0.2, 0.3, 0.4)), None, "fractions of the image"),
        (coco([1], box=(60, 20, 90, 40)), None, "two corners"),
    ],
)
def test_ambiguous_boxes_are_refused(read, labels, classes, message):
    with pytest.raises(InputError, match=message):
        read(labels, classes)


def test_coco_ids_in_text_count_as_numbers(read):
    ids = [str(number) for number in range(11, 0, -1)]
    assert read(coco(ids))[0][:, 0].tolist() == list(range(10, -1, -1))


def test_coco_boxes_follow_a_image_that_was_scaled(read, warnings_of):
    rows, _ = read(coco([1], (100, 200, 300, 400), (1000, 1000)))
    np.testing.assert_allclose(rows, [[0, 10, 20, 30, 40, 0]])
    assert "their boxes are scaled" in warnings_of()


def test_some_of_a_models_categories_need_its_class_list(read, warnings_of):
    assert read(coco([1, 3]), "c1\nc2\nc3")[0][:, 0].tolist() == [0, 2]
    assert not warnings_of()
    _, facts = read(coco([1, 3]))
    assert "have gaps (1, 3)" in warnings_of()
    # The task then refuses a model that scores more.
    assert facts.classes == ["c1", "c3"]
    assert facts.task == "detection" and len(facts.classes) == 2
