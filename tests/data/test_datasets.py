"""Data sets in the layouts that other tools write."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from ptqflow import InputError
from ptqflow.data.loader import Loader
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.recipe import load_recipe
from ptqflow.graph.feeding import fed_ports
from ptqflow.tasks.datasets.splits import DataOptions, choose_entries, choose_split
from ptqflow.workflow.config import build_config

IMAGE = "float[1,3,100,100] x"
PETS = ["dog", "cat", "bird"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def write(files):
    """None stands for an image of 100 x 100 pixels, or for any other sample."""
    for name, content in files.items():
        (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
        if content is None and path.suffix in (".jpg", ".png"):
            Image.new("L", (100, 100)).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))


def model_of(output, names=None, inputs=IMAGE):
    header = '<ir_version: 9, opset_import: ["": 17]>'
    model = onnx.parser.parse_model(
        f"{header} g ({inputs}) => (float{output} y) {{y = Identity(x)}}"
    )
    if names:
        model.metadata_props.add(key="names", value=str(names))
    return ir.from_proto(model)


def loader_for(output, names=None, recipe="imagenet", inputs=IMAGE):
    model = model_of(output, names, inputs)
    return Loader(
        fed_ports(model),
        recipe and load_recipe(recipe),
        model_config=ModelConfig(None, model),
        is_auto=True,
        looks_for_labels=True,
    )


def entries(loader, source, **options):
    options = DataOptions(**{"calibration": source, "evaluation": source} | options)
    if options.evaluation is None:
        return choose_entries(options, loader)[0]["evaluation"]
    return choose_split(options, loader, "evaluation")[0]


def labels(loader, source="data", **options):
    return [entry.label for entry in entries(loader, source, **options)]


def classifier(names=PETS, count=3):
    return loader_for([1, count], names)


def detector(names=PETS, count=3):
    return loader_for([1, 4 + count, 300], names, "yolov8")


def boxes(loader, source="data"):
    return loader.store_entries(entries(loader, source)).labels


def xml(*objects):
    items = "".join(
        f"<object><name>{name}</name><difficult>{difficult}</difficult>"
        "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
        "<bndbox><xmin>10</xmin><ymin>20</ymin><xmax>40.0</xmax><ymax>60</ymax></bndbox></object>"
        for name, difficult in objects
    )
    return f"<annotation><size><width>0</width><height>0</height></size>{items}</annotation>"


def coco(*names):
    categories = [{"id": n, "name": name, "supercategory": "cat"} for n, name in enumerate(names)]
    return {
        "categories": categories,
        "images": [{"id": 0, "file_name": "a.jpg"}, {"id": 1, "file_name": "b.jpg"}],
        "annotations": [{"image_id": 0, "category_id": len(names) - 1, "bbox": [10, 20, 30, 40]}],
    }


TWO = {"data/a.jpg": None, "data/b.jpg": None}
YOLO_ROW, CAT = "0 0.25 0.4 0.3 0.4", [1, 10, 20, 30, 40, 0]
CREATE_ML = {"label": "cat", "coordinates": {"x": 25, "y": 40, "width": 30, "height": 40}}


@pytest.mark.parametrize(
    "files",
    [
        {"data/a.xml": xml(("Cat", 0)), "data/b.xml": xml()},
        {"Annotations/a.xml": xml(("cat", 0)), "Annotations/b.xml": xml()},
        {"data/_annotations.coco.json": coco("cat", "bird", "cat")},
        {"data/annotations/instances_val.json": coco("cat", "cat")},
        {
            "data/_annotations.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\n\n"
            "a.jpg,100,100,cat,10,20,40,60\n"
        },
        {"data/_annotations.csv": "b.jpg,,,,,\na.jpg,10,20,40,60,cat\n"},
        {"data/_annotations.txt": "a.jpg 10,20,40,60,0\nb.jpg", "data/_classes.txt": "cat\ndog"},
        {"data/_annotations.createml.json": [{"image": "a.jpg", "annotations": [CREATE_ML]}]},
        {"data/a.txt": YOLO_ROW, "data/_darknet.labels": "cat\ndog"},
        {
            "data/metadata.jsonl": {
                "file_name": "a.jpg",
                "objects": {"bbox": [[10, 20, 30, 40]], "categories": [1]},
            }
        },
    ],
)
def test_boxes_in_the_data_folder_get_the_models_classes(files, warnings_of):
    write(TWO | files)
    first, second = boxes(detector())
    np.testing.assert_allclose(first, [CAT])
    assert second == [] and not warnings_of()


@pytest.mark.parametrize("source", ["data.yaml", "valid", "valid/images"])
def test_roboflows_yolo_export_is_read_with_its_names(source):
    write({"valid/images/a.jpg": None, "valid/labels/a.txt": YOLO_ROW, "train/images/c.jpg": None})
    write({"data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [cat, dog]"})
    np.testing.assert_allclose(boxes(detector(), source), [[CAT]])


def test_each_split_of_an_export_has_its_own_file():
    for split, name in ("train", "dog"), ("valid", "cat"):
        write({f"data/{split}/{image}.jpg": None for image in "ab"})
        write({f"data/{split}/_annotations.csv": f"a.jpg,10,20,40,60,{name}"})
    assert [[row[0] for row in rows] for rows in boxes(detector())] == [[0], [], [1], []]


@pytest.mark.parametrize(("count", "index"), [(2, 1), (3, 2)])
def test_roboflows_first_category_counts_only_if_the_model_scores_it(count, index):
    write(TWO | {"data/_annotations.coco.json": coco("cat", "ant", "bee")})
    assert boxes(detector(None, count))[0][0][0] == index


@pytest.mark.parametrize("source", ["voc", "voc/JPEGImages", "voc/ImageSets/Main/val.txt"])
def test_voc_has_sorted_classes_and_ignores_difficult_boxes(source):
    write(dict.fromkeys(["voc/JPEGImages/01.jpg", "voc/SegmentationObject/01.png"]))
    write({"voc/Annotations/01.xml": xml(("dog", 1), ("cat", 0))})
    write({"voc/ImageSets/Main/val.txt": "01\n"})
    assert boxes(detector(None, 2), source) == [[[1, 10, 20, 30, 40, 1], [0, 10, 20, 30, 40, 0]]]
    with pytest.raises(InputError, match="nothing shows where those are among the model's"):
        boxes(detector(None, 80), source)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data/a.xml": xml()}, "no VOC XML file for 1 of 2 files: b.jpg"),
        ({"data/a.xml": xml(), "data/b.xml": "<annotation>"}, "b.xml is not valid XML"),
        ({"data/a.xml": xml(), "data/b.xml": xml(("fox", 0))}, "'fox' is not a class"),
        ({"data/a.json": {"shapes": []}}, "a.json is in a format that is not read"),
        ({"data/_annotations.csv": "a.jpg,40,20,10,60,cat"}, "is no box"),
        ({"data/_annotations.csv": "x.jpg,10,20,40,60,cat"}, "no entry for 2 of 2 files: a.jpg"),
        ({"data/_annotations.csv": "a.jpg,1,2,4,6,cat\nb .jpg,1,2,4,6,cat"}, "the data lacks"),
        ({"data/_annotations.csv": "file,xmin,ymin\na.jpg,1,2"}, "holds no boxes"),
        ({"data/annotations.xml": "<annotations/>"}, "in a format that is not read"),
        ({"data/coco.json": coco("cat", "fox")}, "'fox' of the categories .* are not classes"),
        ({"data/1.json": coco("cat"), "data/2.json": coco("cat")}, "Both .* have boxes for a.jpg"),
    ],
)
def test_unusable_boxes_stop_evaluation_but_not_calibration(files, message):
    write(TWO | files)
    with pytest.raises(InputError, match=f"(?s){message}.*evaluation_labels to none"):
        labels(detector())
    assert labels(detector(), evaluation=None, evaluation_labels="none") == [None]


@pytest.mark.parametrize(
    "files",
    [
        {"data/labels.csv": "My pets\nfile;species\na.jpg;bird\nb.jpg;dog\n"},
        {"data/metadata.csv": "file_name,camera,label\na.jpg,7,2\nb.jpg,8,0\n"},
        {"data/metadata.jsonl": '{"file_name":"a.jpg","label":2}\n{"file_name":"b.jpg","label":0}'},
        {"data/_classes.csv": "filename, bird, cat, dog\na.jpg, 1, 0, 0\nb.jpg, 0, 0, 1\n"},
        {"data/labels.json": {"a.jpg": "bird", "b.jpg": "dog"}},
        {"data/val.txt": "a.jpg 2.00e+00\nb.jpg 0\n", "data/notes.csv": "date,text\n1,x"},
        {"data/train.csv": "id,label\nx,1\ny,1\na,2\n", "data/test.csv": "id,label\nb,0\n"},
    ],
)
def test_class_labels_in_the_data_folder(files, warnings_of):
    write(TWO | files)
    assert labels(classifier()) == [2, 0] and not warnings_of()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data/labels.csv": "a.jpg,1\n"}, "no label for 1 of 2 files"),
        ({"data/labels.csv": "file,label\na.jpg,\nb.jpg,"}, "no label for 2 of 2 files"),
        ({"data/labels.xlsx": "PK"}, "in a format that is not read"),
        ({"data/labels.csv": "a.png,1\nb.png,2"}, "names none of the data's files"),
        ({"data/labels.csv": "a.jpg,1\nb.jpg,3"}, "The labels run from 1 to 3"),
        ({"data/labels.csv": "a.jpg,cat\nb.jpg,fox"}, "has no class 'fox'"),
        ({"data/labels.csv": "0,a.jpg\n1,b.jpg"}, "labels, or row numbers"),
        ({"data/_classes.csv": "filename,cat,dog\na.jpg,1,1\nb.jpg,0,1"}, "marks 2 classes"),
    ],
)
def test_unusable_class_labels_stop_evaluation_but_not_calibration(files, message):
    write(TWO | files)
    for evaluation in "data", None:
        with pytest.raises(InputError, match=f"(?s){message}.*evaluation_labels to none"):
            labels(classifier(), evaluation=evaluation)
        assert not any(labels(classifier(), evaluation=evaluation, evaluation_labels="none"))


@pytest.mark.parametrize(
    ("files", "loader", "said"),
    [
        (
            {"data/metadata.csv": "file_name,text\na.jpg,x\nb.jpg,y"},
            classifier,
            "no column `label`",
        ),
        ({"data/a.txt": YOLO_ROW}, lambda: loader_for([1, 7, 300]), "needs a decoder"),
        ({"labels.csv": "a.jpg,1\nb.jpg,2"}, classifier, "lies outside the data folder"),
        ({"data/_annotations.coco.json": coco("cat")}, classifier, "goes unused"),
        ({"data/labels.csv": "a.jpg,1\nb.jpg,2"}, detector, "holds no boxes"),
    ],
)
def test_files_that_give_this_model_no_labels_are_named(files, loader, said, warnings_of):
    write(TWO | files)
    assert labels(loader()) == [None] * 2 and said in warnings_of()


def test_a_class_list_in_the_folder_places_some_of_the_classes():
    write(dict.fromkeys(["data/c7/a.jpg", "data/c299/b.jpg"]))
    write({"data/labels.json": {n: f"c{n}" for n in range(300)}})
    assert labels(classifier(None, 300)) == [299, 7]


@pytest.mark.parametrize(
    "stray",
    [
        {"data/labels.txt": "0 dog\n1 cat"},
        {"data/label_map.json": {"0": "dog", "1": "cat"}},
        {"data/noisy.csv": "path,label_1,label_5\ncat/0.jpg,cat,dog\ncat/1.jpg,cat,cat\n"},
    ],
)
def test_class_folders_hold_beside_tables_that_label_no_file(stray):
    write(dict.fromkeys(["data/cat/0.jpg", "data/cat/1.jpg", "data/dog/0.jpg"]) | stray)
    assert labels(classifier()) == [1, 1, 0]


def test_labels_without_names_of_files_are_no_class_list():
    write(TWO | {"data/ground_truth.txt": "1\n1\n"})
    with pytest.raises(InputError, match="names none of the data's files"):
        labels(classifier())


@pytest.mark.parametrize("folder", ["train", "train_images"])
@pytest.mark.parametrize("ids", ["ab", "12"])
def test_kaggles_table_as_the_data_and_as_the_labels_of_halved_data(folder, ids):
    write({f"{folder}/{name}.png": None for name in ids})
    write({"train.csv": f"id,label\n{ids[0]},2\n{ids[1]},2\n"})
    found = entries(classifier(), "train.csv")
    assert [(e.path, e.label) for e in found] == [(Path(folder, f"{n}.png"), 2) for n in ids]
    assert labels(classifier(), folder, evaluation=None, evaluation_labels="train.csv") == [2]


def test_a_custom_metric_keeps_getting_names(warnings_of):
    write(TWO | {"data/labels.csv": "a.jpg,1\nb.jpg,2"})
    (loader := classifier()).has_custom_scoring = True
    assert labels(loader) == [None] * 2 and "labels.csv goes unused" in warnings_of()
    write({"data/a.xml": xml(), "data/b.xml": xml()})
    (loader := detector()).has_custom_scoring = True
    assert labels(loader) == [None] * 2


def test_the_pipeline_reads_as_the_command_does():
    write(TWO | {"data/labels.csv": "a.jpg,1\nb.jpg,2"})
    for task, expected in ({}, [1, 2]), ({"metric": "mine.py:score"}, [None] * 2):
        config = build_config({"model": {"path": "m.onnx"}, "recipe": "imagenet", "task": task})
        model = model_of([1, 3])
        assert labels(config.preprocess.loader(model, config.data)) == expected


@pytest.mark.parametrize("names", [PETS, None])
def test_folders_that_are_no_classes_stop_only_named_evaluation_data(names, warnings_of):
    write(dict.fromkeys(["data/front/a.jpg", "data/rear/b.jpg"]))
    assert labels(classifier(names), evaluation=None) == [None]
    assert "not taken as classes" in warnings_of()
    with pytest.raises(InputError, match="evaluation_labels to none"):
        labels(classifier(names))
    write({"data/labels.csv": "front/a.jpg,2\nrear/b.jpg,1"})
    assert labels(classifier(names)) == [2, 1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data/c.jpg": None}, "lies outside the class folders"),
        ({"data/labels.csv": "a.jpg,dog\nb.jpg,cat"}, "unlike its folder"),
        ({"data/classes.txt": "dog\ncat"}, "another order than the sorted one"),
    ],
)
def test_class_folders_that_are_ambiguous_are_refused(files, message):
    write({"data/cat/a.jpg": None, "data/dog/b.jpg": None} | files)
    with pytest.raises(InputError, match=message):
        labels(classifier(None, 2))


@pytest.mark.parametrize(
    ("folders", "names", "expected"),
    [(("10", "2"), ["1", "10", "2"], [1, 2]), (("neg", "pos"), ["NEGATIVE", "POSITIVE"], [0, 1])],
)
def test_folders_follow_the_models_names(folders, names, expected):
    write({f"data/{folder}/a.jpg": None for folder in folders})
    assert labels(classifier(names, len(names))) == expected


@pytest.mark.parametrize("mask", ["data/images/{}_mask.png", "data/masks/{}.png"])
def test_masks_in_the_data_folder_are_labels_and_no_samples(mask):
    write({name.format(n): None for n in "ab" for name in ("data/images/{}.jpg", mask)})
    found = labels(loader_for([1, 2, 100, 100]))
    assert [label.path for label in found] == [Path(mask.format(n)).absolute() for n in "ab"]


def listener():
    recipe = {"task": "speech", "sample_rate": 16000}
    return loader_for("[1,T,5]", recipe=recipe, inputs="float[1,N] x")


TRANSCRIPTS = ['"Well, no', 'said he"']
COMMON_VOICE = (
    f"client_id\tpath\tsentence\tage\n7\ta.mp3\t{TRANSCRIPTS[0]}\t\n8\tb.mp3\t{TRANSCRIPTS[1]}\t\n"
)
NEMO = "\n".join(
    json.dumps({"audio_filepath": f"clips/{name}.mp3", "offset": 0, "duration": 1, "text": text})
    for name, text in zip("ab", TRANSCRIPTS, strict=True)
)


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("data/test.tsv", {"data/test.tsv": COMMON_VOICE}),
        ("data", {"data/test.tsv": COMMON_VOICE, "data/validated.tsv": COMMON_VOICE}),
        ("data/manifest.json", {"data/manifest.json": NEMO}),
        ("data", {"data/manifest.json": NEMO}),
        ("data", {"data/clips/a.txt": TRANSCRIPTS[0], "data/clips/b.txt": TRANSCRIPTS[1]}),
        ("data", {"data/clips/1.trans.txt": f"a {TRANSCRIPTS[0]}\nb {TRANSCRIPTS[1]}\n"}),
    ],
)
def test_transcripts(source, files):
    write({"data/clips/a.mp3": None, "data/clips/b.mp3": None} | files)
    assert labels(listener(), source) == TRANSCRIPTS


def test_a_manifest_of_parts_of_recordings_is_refused():
    write({"clips/a.mp3": None, "m.json": NEMO.replace('"offset": 0', '"offset": 2.5')})
    with pytest.raises(InputError, match="line 1 has an `offset`"):
        labels(listener(), "m.json")


def test_a_list_loses_no_missing_file_at_its_top():
    write(TWO | {"list.txt": "data/x.jpeg\ndata/a.jpg\n"})
    with pytest.raises(InputError, match="1 listed files do not exist"):
        labels(classifier(), "list.txt")


def reader(names=None):
    return loader_for([1, 2], names, None, "string[1] x")


def test_parquet_shards_give_texts_and_the_models_classes():
    stated = {"info": {"features": {"label": {"names": ["neg", "pos"]}}}}
    write({"data/README.md": "A data set"})
    for number, label in enumerate((0, 1, -1)):
        table = pyarrow.table({"text": [f"film {number}"], "label": [label]})
        table = table.replace_schema_metadata({"huggingface": json.dumps(stated)})
        pyarrow.parquet.write_table(table, f"data/{number}.parquet" if label >= 0 else "t.parquet")
    assert labels(reader()) == [0, 1] and labels(reader(["POS", "NEG"])) == [1, 0]
    assert labels(reader(), "t.parquet") == [None]


@pytest.mark.parametrize("source", ["data", "data/0.parquet"])
def test_parquet_with_images_in_it_is_refused(source):
    Path("data").mkdir()
    table = pyarrow.table({"image": [{"bytes": b"x", "path": "a.jpg"}], "label": [0]})
    pyarrow.parquet.write_table(table, "data/0.parquet")
    with pytest.raises(InputError, match="embedded in column 'image'"):
        labels(classifier(), source)


def test_half_of_a_pair_is_not_scored():
    write({"a.csv": "question,evidence,label\nwho is he,he is the one,1"})
    with pytest.raises(InputError, match="may hold pairs"):
        labels(reader(), "a.csv")


def test_a_table_that_labels_text_files_is_no_text():
    write({"data/a.txt": "good", "data/b.txt": "bad", "data/labels.csv": "a.txt,1\nb.txt,0"})
    assert labels(reader()) == [1, 0]


def rows_of(content, inputs="float[N,3] x", name="rows.csv"):
    if isinstance(content, dict):
        pyarrow.parquet.write_table(pyarrow.table(content), name := "rows.parquet")
    else:
        write({name: content})
    loader = loader_for("[N,2]", recipe=None, inputs=inputs)
    stored = loader.store_entries(entries(loader, name))
    rows = [np.hstack([a.ravel() for a in batch.feed.values()]).tolist() for batch in stored]
    return rows, stored.labels


@pytest.mark.parametrize(
    ("content", "is_labelled"),
    [
        ("1.5,2,-3\n4,5e1,6\n", False),
        ("1.5 2 -3\n4 50 6\n", False),
        ("x,y,z,,\n1.5,2,-3,,\n,,,,\n4,50,6,,\n", False),
        ("Run 7, March\n\na;b;c\n1,5;2;-3\n4;50;6\n", False),
        ("Readings,,\n1.5,2,-3\n4,50,6\n", False),
        (",0,1,2\n0,1.5,2,-3\n1,4,50,6\n", False),
        ("400,402,404\n1.5,2,-3\n4.0,50,6\n", False),
        ("id,x,y,z,target\n7,1.5,2,-3,1\n9,4,50,6,0\n", True),
        ("Label,a,b,c\nyes,1.5,2,-3\nno,4,50,6\n", True),
        ({"a": [1.5, 4], "b": [2, 50], "c": [-3, 6], "label": [1, 0]}, True),
        ({"features": [[1.5, 2, -3], [4, 50, 6]]}, False),
    ],
)
def test_a_table_of_numbers_is_the_models_rows(content, is_labelled):
    expected = [[1.5, 2, -3], [4, 50, 6]], [1, 0] if is_labelled else [None] * 2
    assert rows_of(content) == expected


def test_columns_go_to_the_inputs_of_their_names():
    assert rows_of("b,a\n1,2.5\n3,4", "float[N,1] a, int64[N] b")[0] == [[2.5, 1], [4, 3]]
    assert rows_of("1,2,3,4\n5,6,7,8", "float[1,1,2,2] x")[0] == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert rows_of("4,5,6\n7,8,9", "int64[N,3] x")[0] == [[4, 5, 6], [7, 8, 9]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,2,3,0\n4,5,6,1", "has 4 columns of numbers, but input .* takes 3"),
        ("a,b,label\n1,2,0", "has 2 columns"),
        ("1,,3\n4,5,6", "line 1, column 2: '' is no plain number"),
        ("1,?,?\n4,5,6", "line 1, column 2"),
        ("1;2;1,234\n4;5;6", "'1,234' is no plain number"),
        ("1,2,3\n4,5\n6,7,8", "line 2 has 2 cells"),
    ],
)
def test_ambiguous_numbers_are_refused(content, message):
    with pytest.raises(InputError, match=message):
        rows_of(content)
