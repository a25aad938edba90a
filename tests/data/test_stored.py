"""Large array files, and the files that samples are kept in."""

import dataclasses
import json
import tracemalloc

import numpy as np
import pytest

from ptqflow import InputError
from ptqflow.data.facts import DataFacts
from ptqflow.data.images.scaling import Scaling
from ptqflow.data.loader import Loader
from ptqflow.data.recipe import Recipe, load_recipe
from ptqflow.data.samples import Batch, Samples
from ptqflow.graph.signature import Port
from ptqflow.tasks.datasets.reader import read_source
from ptqflow.utils.files import hash_json

DATA = np.random.default_rng(0).integers(0, 4, (64, 3, 64, 48)).astype(np.float32)
PORTS = [Port("x", "float32", ("N", 3, 64, 48))]
SAVERS = {
    "plain.npy": np.save,
    "fortran.npy": lambda path, x: np.save(path, np.asfortranarray(x)),
    "swapped.npy": lambda path, x: np.save(path, x.astype(">f8")[:, None]),
    "plain.npz": lambda path, x: np.savez(path, x=x, labels=np.arange(len(x))),
    "packed.npz": lambda path, x: np.savez_compressed(path, x, np.arange(len(x))),
    "fortran.npz": lambda path, x: np.savez_compressed(path, np.asfortranarray(x), range(len(x))),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("ptqflow.data.arrays.files.PIECE_BYTES", 100_000)


@pytest.mark.parametrize("name", SAVERS)
def test_a_stack_is_read_row_by_row(tmp_path, name):
    data = np.concatenate([DATA] * 4) if name.endswith("npz") else DATA
    SAVERS[name](tmp_path / name, data)
    tracemalloc.start()
    samples = read_source(tmp_path / name, Loader(PORTS))[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 2
    np.testing.assert_array_equal(np.concatenate([batch.feed["x"] for batch in samples]), data)
    assert samples.labels == (list(range(256)) if name.endswith("npz") else [None] * 64)


def test_rows_are_not_read_through_a_map(tmp_path, monkeypatch):
    """Mapped pages count as memory, and tracemalloc does not see them."""
    np.save(tmp_path / "x.npy", DATA)
    monkeypatch.setattr(np.memmap, "__getitem__", lambda *_: pytest.fail("mapped"))
    for loader in Loader(PORTS), Loader(PORTS, Recipe(divisor=1), normalized=False):
        samples = read_source(tmp_path / "x.npy", loader)[0]
        np.testing.assert_array_equal(samples[63].feed["x"], DATA[63:])


@pytest.mark.parametrize("name", ["plain.npy", "plain.npz"])
def test_damage_past_the_rows_in_use_is_noticed(tmp_path, name):
    SAVERS[name](tmp_path / name, DATA)
    content = bytearray((tmp_path / name).read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / name).write_bytes(content if name.endswith("npz") else content[:-8])
    with pytest.raises(InputError, match="cannot be read"):
        read_source(tmp_path / name, Loader(PORTS, limit=1))


@pytest.mark.parametrize("depth", [{}, {"bit_depth": 12}])
def test_samples_are_stored_as_version_1(tmp_path, depth):
    scaling = {"divisor": 255.0, "mean": [0.5], "std": [2.0], "channel_axis": 1, "dtype": "float32"}
    scaling |= depth
    batch = Batch({"x": np.zeros((2, 1, 1, 1), np.uint8)}, ["a.png"], [7], padding=1)
    Samples.write([batch], Scaling(**scaling), tmp_path / "s").save_index(tmp_path / "s")
    digest = "6e340b9cffb37a98"  # SHA-256 of one zero byte
    record = {"slots": {"x": [0, [2, 1, 1, 1], "|u1"]}, "names": ["a.png"], "labels": [7]}
    assert json.loads((tmp_path / "s/samples.json").read_text()) == {
        "format": "ptqflow-samples",
        "format_version": 1,
        "scaling": scaling,
        "batches": [record | {"padding": 1, "digests": [digest]}],
    }
    opened = Samples.open(tmp_path / "s")
    assert opened.fingerprint() == hash_json([[digest], [7], scaling])
    assert opened[0].trim(opened[0].feed["x"]).tolist() == [[[[-0.25]]]]


def test_every_field_of_a_recipe_is_stored(tmp_path):
    later = {"task": "picture", "tokenizer": "t", "max_tokens": 9, "sample_rate": 8000}
    later |= {"resize_to": [8, 9], "pad_multiple": 8, "background": "white"}
    recipe = load_recipe("imagenet").override({"bit_depth": 12, "standardize": False} | later)
    assert recipe.to_json() == dataclasses.asdict(recipe)
    assert load_recipe({"resize": "stretch", "bit_depth": None}) == Recipe()
    for facts in (DataFacts(), DataFacts(["a"], recipe), DataFacts(None, Recipe())):
        facts.save(tmp_path)
        assert DataFacts.load(tmp_path) == facts
