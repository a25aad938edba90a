import json
from collections import Counter

import numpy as np
import pytest
from nets import FASHION
from PIL import Image

from ptqflow import InputError
from ptqflow.data.classes import Classes
from ptqflow.data.loader import Loader
from ptqflow.data.recipe import load_recipe
from ptqflow.data.splits import DataOptions, choose_entries, store_splits
from ptqflow.graph.signature import Port

CLASSES = "n01 tench\nn02 great white shark\nn03 hen\n"


def loader(recipe="imagenet"):
    return Loader([Port("x", "float32", (1, 3, 16, 16))], load_recipe(recipe))


@pytest.fixture
def labels_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(pictures=("a 1.png", "b.png"), files=(), recipe="imagenet", **options):
        for index, name in enumerate(pictures):
            (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (40, 20), (index, 0, 0)).save(tmp_path / "images" / name)
        for name, content in dict(files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        settings = DataOptions(**{"calibration": "images", "evaluation": "images"} | options)
        return store_splits(choose_entries(settings, loader(recipe))[0], loader(recipe))[
            "evaluation"
        ].labels

    return read


@pytest.mark.parametrize(
    "classes",
    [
        CLASSES,
        "\ufeff" + CLASSES.replace("\n", "\r\n\r\n").upper(),
        "My list\nid;name\n" + CLASSES.replace(" ", ";", 1),
        "2: n03\n0: n01\n1: n02",
    ],
)
def test_a_subset_of_class_folders_gets_the_models_indices(labels_of, classes):
    assert labels_of(["n02/a.png", "n03/b.png"], {"c.txt": classes}, classes="c.txt") == [1, 2]


def test_folders_count_in_sorted_order_or_by_their_number(labels_of):
    assert labels_of(["10/a.png", "2/b.png"]) == [10, 2]
    assert labels_of(["cat/a.png", "ant/b.png"], evaluation="images/[ac]*/*.png") == [0, 1]


@pytest.mark.parametrize(
    "table",
    [
        "file,label\na 1.png,n03\nb.png,n02\n",
        "\ufeffExport of Monday;\r\n;\r\nLabel;File\r\nHen;A 1.PNG\r\n\r\n"
        "Great White Shark;images\\b.png\r\n",
        "a 1.png\t2.0\nb.png\t1\nelsewhere.png\t0\n".encode("utf-16"),
        "a 1.png 2\nb.png great white shark\n",
        'id,width,class\n"a 1",40,2\nb,40,1\n',
    ],
)
def test_label_files_as_people_save_them(labels_of, table):
    files = {"c.txt": CLASSES, "l.csv": table}
    assert labels_of(files=files, classes="c.txt", evaluation_labels="l.csv") == [2, 1]
    assert labels_of(files=files, classes="c.txt", evaluation_labels="l.csv", label_offset=1) == [
        3,
        2,
    ]


def test_a_list_file_carries_labels_and_finds_the_folder_of_its_name(labels_of):
    assert labels_of(
        files={"images.csv": "file,label\nb.png,4\na 1.png,7\n"}, evaluation="images.csv"
    ) == [4, 7]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("a 1.png,hen\nb.png,duck\n", "line 2: 'duck' is not a class"),
        ("a 1.png,hen\n", "no label for 1 of 2 files: b.png"),
        ("a 1.png,hen\nb.png,hen\nb.png,tench\n", "line 3 labels b.png 'tench'"),
        ("a 1.png,1,2\nb.png,0,1\n", "2 columns that could be the label"),
        ("x.png,1\n", "names none of the data's files"),
    ],
)
def test_doubtful_label_files_are_refused(labels_of, table, message):
    with pytest.raises(InputError, match=message):
        labels_of(
            files={"c.txt": CLASSES, "l.csv": table}, classes="c.txt", evaluation_labels="l.csv"
        )


def test_yolo_and_coco_boxes_land_in_the_inputs_pixels(labels_of):
    coco = {
        "images": [{"id": 5, "file_name": "a 1.png"}, {"id": 6, "file_name": "b.png"}],
        "categories": [{"id": 90}, {"id": 3}],
        "annotations": [{"image_id": 5, "category_id": 90, "bbox": [10, 5, 20, 10]}],
    }
    files = {"labels/a 1.txt": "\ufeff1 0.5 0.5 0.5 0.5\r\n", "coco.json": json.dumps(coco)}
    for labels in (None, "labels", "coco.json"):
        boxes, none = labels_of(files=files, recipe="yolov8", evaluation_labels=labels)
        np.testing.assert_allclose(boxes, [[1, 4, 6, 8, 4, 0]])
        assert none == []


def test_overlap_and_few_samples_are_warned_of(labels_of, warnings_of):
    labels_of()
    assert "2 evaluation samples are also in the calibration data" in warnings_of()
    assert "Only 2 different calibration samples" in warnings_of()


def test_one_folder_splits_by_seed_and_limits_keep_the_classes_even():
    def choose(seed):
        options = DataOptions(
            str(FASHION / "evaluation"), max_calibration=30, max_evaluation=200, seed=seed
        )
        return choose_entries(options, loader())[0]

    first = choose(0)
    assert first == choose(0) != choose(1)
    assert not set(first["calibration"]) & set(first["evaluation"])
    for role, each in (("calibration", 3), ("evaluation", 20)):
        assert Counter(entry.label for entry in first[role]) == dict.fromkeys(range(10), each)


def test_row_numbers_are_not_taken_for_numbered_files(labels_of):
    files = {"l.csv": ",filename,label\n0,1.png,7\n1,0.png,5\n"}
    assert labels_of(["0.png", "1.png"], files, evaluation_labels="l.csv") == [5, 7]


@pytest.mark.parametrize(
    ("pictures", "expected"),
    [(["all/a.png", "all/b.png"], [None, None]), (["train/dog/a.png", "val/cat/b.png"], [1, 0])],
)
def test_wrapping_and_split_folders_are_no_classes(labels_of, pictures, expected):
    assert labels_of(pictures) == expected


def test_class_names_that_resemble_headings_or_each_other(tmp_path):
    (tmp_path / "c.txt").write_text("thumb\nindex\nhot dog\nCardigan\ncardigan\n")
    classes = Classes.read(tmp_path / "c.txt")
    assert [classes.index(name, "") for name in ("Index", "hot_dog", "cardigan")] == [1, 2, 4]
    with pytest.raises(InputError, match="'dog' is not a class"):
        classes.index("dog", "")
    assert Classes(["1 cat", "2 dog"], "").index("1", "") == 0


def test_the_offset_moves_boxes_too(labels_of):
    files = {"labels/b.txt": "1 0.5 0.5 0.5 0.5"}
    assert labels_of(files=files, recipe="yolov8", label_offset=-1)[1][0][0] == 0
