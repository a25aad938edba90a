"""Videos as a source of frames."""

import struct

import cv2
import numpy as np
import onnx_ir as ir
import pytest
from nets import Net

from ptqflow import CalibrationReader, InputError
from ptqflow.data.loader import Loader
from ptqflow.data.model_config.config import ModelConfig
from ptqflow.data.recipe import Recipe
from ptqflow.graph.feeding import fed_ports
from ptqflow.tasks.datasets.splits import DataOptions, choose_entries, store_splits

RECIPE = Recipe(size=(32, 32))


@pytest.fixture(scope="module")
def model():
    net = Net((3, 32, 32))
    return net.model(net.linear(net.op("Flatten", net.stem()), 8 * 32 * 32, 2))


def film(path, count=300, codec="mp4v", seed=0):
    """Write a texture that drifts, and return the frames as a player would decode them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    texture = np.random.default_rng(seed).integers(0, 255, (32, count + 48, 3), np.uint8)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 25, (48, 32))
    for start in range(count):
        writer.write(texture[:, start : start + 48].copy())
    writer.release()
    capture = cv2.VideoCapture(str(path))
    return [capture.read()[1] for _ in range(count)]


def read(source, model):
    return [feed["x"] for feed in CalibrationReader(model, source, RECIPE)]


def as_pictures(frames, folder):
    folder.mkdir()
    for number, frame in enumerate(frames):
        cv2.imwrite(str(folder / f"{number:03}.png"), frame)
    return folder


def split(model, source, **options):
    loaded = ir.from_proto(model)
    loader = Loader(fed_ports(loaded), RECIPE, model_config=ModelConfig(None, loaded))
    loader.skip_broken = options.get("skip_broken", False)
    return choose_entries(DataOptions(str(source), **options), loader)[0], loader


@pytest.mark.parametrize("name", ["clip.mp4", "clip.ts", "100%d ü.mkv"])
def test_evenly_spread_frames_equal_their_pictures(name, model, tmp_path, monkeypatch):
    monkeypatch.setattr(DataOptions, "max_calibration", 3)
    frames = film(video := tmp_path / name)
    pictures = as_pictures(frames[50::100], tmp_path / "pictures")
    np.testing.assert_array_equal(read(video, model), read(pictures, model))


def test_a_phones_rotation_is_applied(model, tmp_path):
    frames = film(video := tmp_path / "clip.mp4", 2)
    content = bytearray(video.read_bytes())
    matrix = content.index(b"tkhd") + 44
    content[matrix : matrix + 20] = struct.pack(">5i", 0, 1 << 16, 0, -(1 << 16), 0)
    video.write_bytes(content)
    upright = as_pictures([np.rot90(frame, -1) for frame in frames], tmp_path / "pictures")
    np.testing.assert_array_equal(read(video, model), read(upright, model))


@pytest.mark.parametrize("is_named_twice", [False, True])
def test_one_video_is_cut_in_time_with_a_gap(is_named_twice, model, tmp_path):
    film(video := tmp_path / "clip.mp4", 100)
    evaluation = str(video) if is_named_twice else None
    listed, loader = split(model, video, evaluation=evaluation, max_calibration=4)
    assert [entry.row for entry in listed["calibration"]] == [5, 15, 25, 35]
    assert [entry.row for entry in listed["evaluation"]] == list(range(60, 100))
    assert store_splits(listed, loader)["calibration"].names[0] == "clip.mp4[5]"


def test_many_videos_are_split_whole_with_their_classes(model, tmp_path):
    names = ["cat/a.mp4", "cat/b.mp4", "dog/a.mp4", "dog/b.mp4"]
    for seed, name in enumerate(names):
        film(tmp_path / "data" / name, 5, seed=seed)
    (table := tmp_path / "list.csv").write_text("".join(f"data/{n},{n[:3]}\n" for n in names))
    for source in tmp_path / "data", table:
        first, second = split(model, source)[0].values()
        assert not {entry.path for entry in first} & {entry.path for entry in second}
        assert [e.label for e in first] == [e.label for e in second] == [0] * 5 + [1] * 5
    options = {"evaluation": str(tmp_path / "data"), "evaluation_labels": "none"}
    listed, _ = split(model, tmp_path / "data/cat", **options)
    assert {entry.name for entry in listed["evaluation"]} == set(names[2:])
    with pytest.raises(InputError, match="fitted to all evaluation videos"):
        split(model, tmp_path / "data", evaluation=str(tmp_path / "data/cat"))


def test_broken_videos_are_refused_or_skipped(model, tmp_path):
    film(whole := tmp_path / "whole.avi", 40, "MJPG")
    (tmp_path / "cut.avi").write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    (tmp_path / "empty.mp4").touch()
    with pytest.raises(InputError, match=r"(?s)cut.avi ends after \d+ of 40.*empty.mp4 is empty"):
        split(model, tmp_path)
    listed, _ = split(model, tmp_path, skip_broken=True)
    assert {entry.path for entries in listed.values() for entry in entries} == {whole}


def test_pictures_beside_a_video_are_the_samples(model, tmp_path, caplog):
    as_pictures(film(tmp_path / "clip.mp4", 9)[:2], tmp_path / "pictures")
    assert len(read(tmp_path, model)) == 2
    assert "not the videos" in caplog.text
