"""Folders of the target `web` in transformers.js's pipeline(): in Node, and in Chromium."""

import folder_nets
import numpy as np
import pytest
import soundfile
from nets import decibels
from transformers_js import in_chromium, in_node

import ptqflow

pytestmark = pytest.mark.full

Q4 = {"mode": "weights", "weight_dtype": "int4", "rounding": "nearest", "bias_correction": False}
DTYPES = {"q8": {}, "q4": Q4, "q4f16": Q4 | {"float_dtype": "float16"}}
TASKS = {
    "embedder": "feature-extraction",
    "decoder": "text-generation",
    "t5": "text2text-generation",
    "whisper": "automatic-speech-recognition",
}
CASES = [(name, dtype) for name in TASKS for dtype in DTYPES]
TEXTS = folder_nets.texts(4, seed=1)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each NAME has its dtypes side by side, and NAME-float is its float model."""
    root = tmp_path_factory.mktemp("web")
    texts = folder_nets.write_texts(root / "texts", 16)
    sounds = folder_nets.write_recordings(root / "sounds", 16)
    for name in TASKS:
        folder_nets.as_web(getattr(folder_nets, name)(root / f"{name}-float"))
    for name, dtype in CASES:
        options = {"target": "web", "effort": "fast", "min_sqnr_db": 0} | DTYPES[dtype]
        data = sounds if name == "whisper" else texts
        ptqflow.quantize(root / f"{name}-float", data, **options).export(root / name)
    ptqflow.quantize(root / "embedder-float", texts).export(root / "embedder-x86")
    return root


def job(root, folder, **loading):
    name, inputs = folder.partition("-")[0], TEXTS
    options = {"pooling": "mean"} if name == "embedder" else {"max_new_tokens": 4}
    if name == "decoder":
        options |= {"return_full_text": False}
    if name == "whisper":
        inputs = [soundfile.read(path)[0].tolist() for path in sorted(root.glob("sounds/0[0-3]*"))]
        options |= {"language": "en"}
    kind = {"task": TASKS[name], "model": folder, "loading": loading}
    return kind | {"inputs": inputs, "options": options}


def agree(wanted, got, min_db):
    assert isinstance(wanted, list) and isinstance(got, list), (wanted, got)
    if not isinstance(wanted[0], str):
        return decibels(wanted, np.array(got)) > min_db
    # Random weights leave near ties, which rounding may decide the other way.
    return len(set(wanted)) > 1 and np.sum(np.array(wanted) == got) >= len(wanted) / 2


@pytest.fixture(scope="module")
def by_node(models):
    jobs = {(name, "fp32"): job(models, f"{name}-float", dtype="fp32") for name in TASKS}
    jobs |= {(name, dtype): job(models, name, dtype=dtype) for name, dtype in CASES}
    return dict(zip(jobs, in_node(models, list(jobs.values())), strict=True))


@pytest.mark.parametrize("name", TASKS)
def test_node_runs_every_dtype(by_node, name):
    """Random weights lose too much in 4 bits to be compared with float."""
    assert agree(by_node[name, "fp32"], by_node[name, "q8"], 30)
    assert agree(by_node[name, "q4"], by_node[name, "q4f16"], 30)
    assert name != "embedder" or agree(by_node[name, "fp32"], by_node[name, "q4"], 10)


def test_chromium_agrees_with_node(models, by_node):
    jobs = [(case, job(models, case[0], dtype=case[1])) for case in CASES if case[1] != "q4"]
    for name in ("embedder", "decoder"):
        jobs.append(((name, "q4"), job(models, name, dtype="q4", device="webgpu")))
    # The default target's folder loads too, and needs no option to find its file.
    jobs.append((("embedder", "fp32"), job(models, "embedder-x86")))
    results = in_chromium(models, [entry for _, entry in jobs])
    for (case, _), got in zip(jobs, results, strict=True):
        assert agree(by_node[case], got, 30), (case, by_node[case], got)
