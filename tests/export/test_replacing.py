"""Files that belong together stay whole, wherever their writer is stopped."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from nets import Net
from released.frozen import FROZEN

import ptqflow
from ptqflow.data.samples import Batch, Samples
from ptqflow.graph import files
from ptqflow.graph.fingerprint import fingerprint
from ptqflow.utils.files import replacing_folder
from ptqflow.workflow.results.user_files import files_in


@pytest.fixture(scope="module")
def models():
    """Two with the same graph and other weights."""
    net = Net((8, 6, 6))
    first, second = net.model(net.conv(net.stem(), 8, 8)), onnx.ModelProto()
    second.CopyFrom(first)
    for tensor in second.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    return first, second


@pytest.fixture(scope="module")
def modules(models):
    return [ptqflow.quantize(model, None, mode="weights") for model in models]


@pytest.fixture
def states(tmp_path, monkeypatch):
    """Runs a writer, and gives a copy of its folder as a kill before each rename would leave it."""

    def run(folder, write):
        copies, replace = [], Path.replace

        def copying(source, target):
            copy = tmp_path / f"killed-{len(copies)}"
            copies.append(shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(".*")))
            return replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", copying)
            write()
        assert len(copies) >= 2
        return [*copies, folder]

    return run


def opened(attempts):
    """The one of them that is not refused."""
    results = []
    for function, *arguments in attempts:
        with contextlib.suppress(ptqflow.InputError):
            results.append(function(*arguments))
    (result,) = results
    return result


def test_a_plan_is_the_old_or_the_new_one(models, modules, states, tmp_path):
    modules[0].save_plan(folder := tmp_path / "plan")
    (folder / "notes.txt").touch()
    for state in states(folder, lambda: modules[1].save_plan(folder)):
        recovered = opened((ptqflow.recover, model, state) for model in models)
        assert recovered.mod in [module.mod for module in modules]
    assert recovered.mod == modules[1].mod
    assert files_in(folder) == ["notes.txt", "plan.json", "plan.npz"]


@pytest.mark.parametrize("released_file", [None, "plan.json", "plan.npz"])
def test_halves_of_two_plans_are_refused(released_file, models, modules, tmp_path):
    for module, name in zip(modules, "ab", strict=True):
        module.save_plan(tmp_path / name)
    shutil.copy(tmp_path / "b/plan.npz", folder := tmp_path / "a")
    if released_file:
        shutil.copy(FROZEN / "plans/static" / released_file, folder)
    with pytest.raises(ptqflow.InputError, match="two different plans"):
        ptqflow.recover(models[0], folder)


def test_halves_without_a_hash_are_refused_by_their_weights(models, modules, tmp_path):
    modules[0].save_plan(tmp_path)
    modules[1].save_plan(tmp_path / "other")
    content = json.loads((tmp_path / "plan.json").read_text())
    format_2 = {"format": content["format"], "format_version": 2} | content["graphs"]["main"]
    (tmp_path / "plan.json").write_text(json.dumps(format_2))
    with np.load(tmp_path / "other/plan.npz") as stored:
        arrays = {key: array for key, array in stored.items() if key != "format_version"}
    np.savez(tmp_path / "plan.npz", **arrays)
    with pytest.raises(ptqflow.InputError, match="not this model's"):
        ptqflow.recover(models[0], tmp_path)


def test_another_programs_plan_is_not_overwritten(modules, tmp_path):
    (tmp_path / "plan.json").write_text("{}")
    with pytest.raises(FileExistsError):
        modules[0].save_plan(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_an_encrypted_model_always_has_its_key(modules, states, tmp_path, monkeypatch):
    monkeypatch.setattr("ptqflow.export.encryption.SCRYPT", {"n": 16, "r": 1, "p": 1})
    modules[0].export(path := tmp_path / "out/net.onnx", encrypt_password="old")
    for state in states(path.parent, lambda: modules[1].export(path, True, encrypt_password="new")):
        model = opened((ptqflow.load_encrypted, state / path.name, word) for word in ("old", "new"))
        assert model.graph in [module.mod.graph for module in modules]
    assert model.graph == modules[1].mod.graph
    # One key, as older releases read it.
    assert path.with_name("net.onnx.key").stat().st_size == 88


def test_a_model_never_lies_beside_anothers_data(models, states, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_EMBEDDED_BYTES", 0)
    old, new = map(files.load_model, models)
    files.save_model(old, path := tmp_path / "out/net.onnx")
    found = [
        fingerprint(files.load_model(state / path.name))
        for state in states(path.parent, lambda: files.save_model(new, path))
    ]
    assert set(found) == {fingerprint(old), fingerprint(new)}
    assert files_in(path.parent) == ["net.onnx", "net.onnx.data"]

    # A renamed model still reads its data by the old name.
    renamed = path.rename(path.with_name("kept.onnx"))
    files.save_model(old, path)
    assert fingerprint(files.load_model(renamed)) == fingerprint(new)
    assert fingerprint(files.load_model(path)) == fingerprint(old)


def test_an_interrupt_between_the_renames_keeps_the_old_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "export").mkdir()
    (folder / "model").write_text("old")
    rename = Path.rename

    def interrupted(source, target):
        if source.name == "new":
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), replacing_folder(folder):
        pass
    assert (folder / "model").read_text() == "old"


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux's list of open files")
def test_no_folder_is_renamed_with_a_file_open_as_windows_demands(tmp_path, monkeypatch):
    rename = Path.rename

    def as_on_windows(source, target):
        opened = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
        if str(source) in " ".join([*opened, Path("/proc/self/maps").read_text()]):
            raise PermissionError(source)
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", as_on_windows)
    with replacing_folder(tmp_path / "result") as out:
        held = Samples.write([Batch({"x": np.ones(3)}, ["a"], [None])], folder=out / "samples")
        held.save_index(out / "samples")
        cycle = [np.memmap(out / "samples/samples.bin", mode="r")]
        cycle.append(cycle)
        del cycle
    assert Samples.open(tmp_path / "result/samples")[0].feed["x"].sum() == 3
