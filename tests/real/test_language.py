"""Trained models of text and speech from Hugging Face, on generated sentences."""

import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import ptqflow
from benchmarks.suite.cases import PIPER
from benchmarks.suite.making import Sources, cached
from benchmarks.suite.measuring import run_all
from benchmarks.suite.scores import spectral_distance_db, worst_sqnr_db
from benchmarks.suite.sentences import sentences
from benchmarks.suite.speech import for_piper

pytestmark = pytest.mark.full

MINILM = "Xenova/all-MiniLM-L6-v2"


def test_sentence_embeddings_keep_their_direction_and_their_neighbours(tmp_path):
    tokenizer = Path(hf_hub_download(MINILM, "tokenizer.json")).read_text(encoding="utf-8")
    vocabulary, feeds = json.loads(tokenizer)["model"]["vocab"], []
    for text in sentences(96):  # Each of their words is one token.
        ids = np.int64([[vocabulary[word] for word in ("[CLS]", *text.split(), "[SEP]")]])
        feeds.append({"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
    out, model = tmp_path / "minilm.onnx", Path(hf_hub_download(MINILM, "onnx/model.onnx"))
    ptqflow.quantize(f"hf://{MINILM}/onnx/model.onnx", feeds[:32]).export(out)

    runs = [run_all(path, feeds[32:]) for path in (out, model)]
    means = np.array([[tokens[0].mean(0) for (tokens,) in run] for run in runs])
    got, want = means / np.linalg.norm(means, axis=-1, keepdims=True)
    assert worst_sqnr_db(*runs) > 26 and (got * want).sum(1).min() > 0.998
    assert abs(got @ got.T - want @ want.T).max() < 0.03
    assert out.stat().st_size < 0.27 * model.stat().st_size


def test_a_voice_that_predicts_its_own_lengths_keeps_them_and_its_spectrum(tmp_path):
    folder = cached("piper", PIPER, sources := Sources(tmp_path))
    model, out = folder / "model.onnx", folder / "quantized.onnx"
    samples = for_piper(folder, sources, 8)
    ptqflow.quantize(model, samples.calibration).export(out)

    runs = [run_all(path, samples.evaluation) for path in (out, model)]
    got, want = ([sound.size for (sound,) in run] for run in runs)
    assert got == want and worst_sqnr_db(*runs) > 14
    assert spectral_distance_db(*runs) < 2.5  # Two of the float voice's sentences are 7 dB apart.
    assert out.stat().st_size < 0.5 * model.stat().st_size
