import json
import sys
from collections import Counter

import numpy as np
import pytest
from nets import FASHION
from PIL import Image

from ptqflow import InputError
from ptqflow.data.labels.classes import Classes
from ptqflow.data.labels.nearby import FileIndex
from ptqflow.data.loader import Loader
from ptqflow.data.recipe import load_recipe
from ptqflow.graph.signature import Port
from ptqflow.tasks.datasets.splits import DataOptions, choose_entries, store_splits

CLASSES = "n01 tench\nn02 great white shark\nn03 hen\n"


def loader(recipe="imagenet"):
    return Loader([Port("x", "float32", (1, 3, 16, 16))], load_recipe(recipe))


@pytest.fixture
def labels_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    Image.new("RGB", (40, 20), "blue").save(tmp_path / "other/z.png")

    def read(images=("a 1.png", "b.png"), files=(), recipe="imagenet", **options):
        for index, name in enumerate(images):
            (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (40, 20), (index, 0, 0)).save(tmp_path / "images" / name)
        for name, content in dict(files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        settings = DataOptions(**{"calibration": "other", "evaluation": "images"} | options)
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
def test_ambiguous_label_files_are_refused(labels_of, table, message):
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


def test_one_source_for_both_is_split_and_few_samples_are_warned_of(labels_of, warnings_of):
    assert len(labels_of([f"{n}.png" for n in range(4)], calibration="images")) == 2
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
    ("images", "expected"),
    [(["all/a.png", "all/b.png"], [None, None]), (["train/dog/a.png", "val/cat/b.png"], [1, 0])],
)
def test_wrapping_and_split_folders_are_no_classes(labels_of, images, expected):
    assert labels_of(images) == expected


def test_class_names_that_resemble_headers_or_each_other(tmp_path):
    (tmp_path / "c.txt").write_text("thumb\nindex\nhot dog\nCardigan\ncardigan\n")
    classes = Classes.read(tmp_path / "c.txt")
    assert [classes.index(name, "") for name in ("Index", "hot_dog", "cardigan")] == [1, 2, 4]
    with pytest.raises(InputError, match="'dog' is not a class"):
        classes.index("dog", "")
    assert Classes(["1 cat", "2 dog"], "").index("1", "") == 0


def test_the_offset_moves_boxes_too(labels_of):
    files = {"labels/b.txt": "1 0.5 0.5 0.5 0.5"}
    assert labels_of(files=files, recipe="yolov8", label_offset=-1)[1][0][0] == 0


PETS = ("a.png", "b.png", "c.png")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.csv", "name,index\nbird,2\ncat,0\ndog,1\n"),
        ("c.csv", "bird;2.0\r\ncat;0.0\r\ndog;1.0\r\n"),
        ("c.csv", "name,index,images\nbird,2,70\ncat,0,90\ndog,1,80\n"),
        ("c.csv", ",name,id\n0,bird,2\n1,cat,0\n2,dog,1\n"),
        ("c.csv", "wnid,index,name\nn3,2,bird\nn1,0,cat\nn2,1,dog\n"),
        ("c.csv", "cat,90\ndog,80\nbird,70\n"),
        ("c.txt", "bird 2\ncat 0\ndog 1\n"),
        ("c.txt", "bird: 2\ncat: 0\ndog: 1\n"),
        ("c.txt", "1 cat\n2 dog\n5 bird\n"),
        ("c.json", '{"bird": 2, "cat": 0, "dog": 1}'),
        ("c.json", '[["bird", 2], ["cat", 0], ["dog", 1]]'),
        ("c.json", '{"2": ["n3", "bird"], "0": ["n1", "cat"], "1": ["n2", "dog"]}'),
        ("c.yaml", "nc: 3\nnames:\n  2: bird\n  0: cat\n  1: dog\n"),
    ],
)
def test_class_lists_that_state_their_order(labels_of, name, content):
    assert labels_of(["bird/a.png", "cat/a.png", "dog/a.png"], {name: content}, classes=name) == [
        2,
        0,
        1,
    ]


@pytest.mark.parametrize(
    "content",
    [
        "bird,3\ncat,1\ndog,2\n",
        "name,index\nbird,7\ncat,0\ndog,1\n",
        "0,bird,2\n1,cat,0\n2,dog,1\n",
    ],
)
def test_class_lists_of_ambiguous_order_are_refused(tmp_path, content):
    (tmp_path / "c.csv").write_text(content)
    with pytest.raises(InputError, match="numbers its classes"):
        Classes.read(tmp_path / "c.csv")


def test_a_number_that_ends_a_name_is_no_index(tmp_path):
    (tmp_path / "c.txt").write_text("grade 2\ngrade 0\ngrade 1\n")
    assert Classes.read(tmp_path / "c.txt").names == ["grade 2", "grade 0", "grade 1"]


@pytest.mark.parametrize(
    ("folders", "classes", "expected", "said"),
    [
        ("0 1 2", "1 star|2 stars|3 stars", [0, 1, 2], ""),
        ("01 02 03", "1 star|2 stars|3 stars", [0, 1, 2], ""),
        ("1 2", "1|2|3", [0, 1], ""),
        ("0 1 2", "2|7|1", [0, 1, 2], ""),
        ("0 1 10 2", "0|1|10|2", [0, 1, 2, 3], ""),
        ("0 1 10 2", None, [0, 1, 10, 2], "sort them as text (0, 1, 10, 2)"),
        ("00 01 02 10", None, [0, 1, 2, 10], ""),
    ],
)
def test_numbers_mean_the_same_in_all_labels(
    labels_of, warnings_of, folders, classes, expected, said
):
    files = {"c.txt": classes.replace("|", "\n")} if classes else {}
    images = [f"{folder}/a.png" for folder in folders.split()]
    assert (
        labels_of(images, files, classes=classes and "c.txt", calibration_labels="none") == expected
    )
    assert said in warnings_of() and ("Taking" in warnings_of()) == bool(said)


def test_numbers_that_fit_both_ways_are_refused():
    with pytest.raises(InputError, match="1 could be an index, or stand for '1 star'"):
        Classes(["1 star", "2 stars", "3 stars"], "c.txt").indices({"1": "", "2": ""})


def test_numbers_that_fit_neither_way_are_refused():
    with pytest.raises(InputError, match="neither indices"):
        Classes(["1 star", "2 stars"], "c.txt").indices({"0": "", "1": "", "2": ""})


def table(header, *columns):
    rows = zip(*(column.split() for column in columns), strict=True)
    return "\n".join([header, *map(",".join, rows)])


FILES, TRUE, WRONG = " ".join(PETS), "1 0 1", "0 0 2"


@pytest.mark.parametrize(
    "content",
    [
        table("file,predicted_label,true_label", FILES, WRONG, TRUE),
        table("file,predLabel,trueLabel", FILES, WRONG, TRUE),
        table("file,label,ground_truth", FILES, WRONG, TRUE),
        table("file,y_pred,y_true", FILES, WRONG, TRUE),
        table("file,label_confidence,class", FILES, WRONG, TRUE),
        table("file,target_width,class_id", FILES, WRONG, TRUE),
        table("file,category,label", FILES, WRONG, TRUE),
        table("file,class_id,class_name", FILES, TRUE, "ant cat ant"),
        table(",file,species", "0 1 2", FILES, TRUE),
        table("image_id,file,y", "7 3 5", FILES, TRUE),
    ],
)
def test_the_column_of_true_classes_is_found(labels_of, content):
    assert labels_of(PETS, {"l.csv": content}, evaluation_labels="l.csv") == [1, 0, 1]


@pytest.mark.parametrize("key", ["evaluation_labels", "evaluation"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table("file,class_cat,class_dog", FILES, TRUE, "0 1 0"), "2 columns that could be"),
        (table("file,coarse_label,fine_label", FILES, WRONG, TRUE), "2 columns that could be"),
        (table("file,class,category", FILES, WRONG, TRUE), "2 columns that could be"),
        (table("file,label,label", FILES, WRONG, TRUE), "2 columns that could be"),
        (table("file,predicted_label", FILES, WRONG), "no column of true classes"),
        (table("file,split", FILES, "train val val"), "no column of true classes"),
        ("a.png 1 0\nb.png 0 1\nc.png 1 0\n", "list of numbers"),
        ("a.png,1\nb.png,0\nc.png,1\nb.png,2\n", "Keep one of the two"),
    ],
)
def test_unclear_labels_stop_evaluation_but_not_calibration(labels_of, content, message, key):
    files = {"images.csv": content}
    with pytest.raises(InputError, match=message):
        labels_of(PETS, files, **{key: "images.csv"})
    assert labels_of(PETS, files, calibration="images.csv", evaluation="other") == [None]


@pytest.mark.parametrize("header", [",file", "Unnamed: 0,file", "id,file"])
def test_row_numbers_are_no_labels(labels_of, header):
    files = {"images.csv": table(header, "0 1 2", FILES)}
    assert labels_of(PETS, files, evaluation="images.csv") == [None] * 3
    with pytest.raises(InputError, match="no label for 3 of 3"):
        labels_of(PETS, files, evaluation_labels="images.csv")


def test_files_are_found_by_the_end_of_their_path():
    names = ["a/1.png", "b/1.png", "x/a/1.png", "y/c/2.png", "3.png", "d/e.png", "d/E.png"]
    index = FileIndex([(name, name) for name in names])
    asked = ["A\\1.png", "w/x/a/1", "z/b/1.png", "2.PNG", "q/3.png", "d/E.png", "q/2.png"]
    found = ["a/1.png", "x/a/1.png", "b/1.png", "y/c/2.png", "3.png", "d/E.png", None]
    assert [index.find(name, "") for name in asked] == found
    with pytest.raises(InputError, match="fits 3 files"):
        index.find("1.png", "")


def test_a_lookup_does_not_visit_other_files_of_that_name():
    def steps(folders):
        index, events = FileIndex([(f"{n}/1.png", n) for n in range(folders)]), []
        former = sys.getprofile()
        sys.setprofile(lambda *_: events.append(1))
        try:
            assert index.find("data/7/1.png", "") == 7
        finally:
            sys.setprofile(former)
        return len(events)

    assert steps(1000) < 2 * steps(10)
