"""Folders that decode, judged end to end. A changed float graph stands in for a quantized one."""

import dataclasses

import folder_nets
import numpy as np
import onnx
import pytest
from bs4 import BeautifulSoup
from onnx import helper, numpy_helper

import ptqflow
from ptqflow.cli import main
from ptqflow.evaluation.accuracy import Reference
from ptqflow.evaluation.choose import TaskOptions, choose_task
from ptqflow.evaluation.evaluate import (
    EvaluateOptions,
    compare_models,
    judged_samples,
    measure_speed,
)
from ptqflow.evaluation.pipeline import CACHED_TOKENS, judged_pair
from ptqflow.evaluation.report.page import without_samples
from ptqflow.evaluation.table import format_table
from ptqflow.export.gate import check_gate, judge
from ptqflow.export.options import ExportOptions
from ptqflow.folders.folder import DecodingOptions
from ptqflow.folders.open import open_folder
from ptqflow.graph.files import load_model
from ptqflow.tasks.datasets.reader import ReadOptions, read_source
from ptqflow.tasks.generation import chrf
from ptqflow.tasks.language import ACCURACY, PERPLEXITY
from ptqflow.tasks.metrics import Score, as_figures
from ptqflow.tasks.speech import WER


class Case:
    """A tiny folder with some requests."""

    def __init__(self, make, data, root):
        self.root, opened = root, open_folder(make(root / "float"))
        self.folder = dataclasses.replace(opened, decoding=DecodingOptions(max_new_tokens=8))
        loader = ReadOptions("auto").loader(load_model(self.folder.entry), self.folder.entry)
        loader.folder_kind = self.folder.kind
        self.samples, facts = read_source(data, loader, "evaluation")
        self.task = choose_task(TaskOptions(), facts)

    def changed(self, outputs, operator, value):
        """Both models, where the second applies `operator` to some outputs of the last graph."""
        *_, (name, path) = self.folder.graphs.items()
        model = onnx.load(path)
        model.graph.initializer.append(numpy_helper.from_array(np.float32(value), "operand"))
        for output in (port.name for port in model.graph.output if outputs in port.name):
            for names in (names for n in model.graph.node for names in (n.input, n.output)):
                names[:] = [f"own {output}" if old == output else old for old in names]
            model.graph.node.append(
                helper.make_node(operator, [f"own {output}", "operand"], [output])
            )
        onnx.save(model, self.root / "changed.onnx")
        return judged_pair(self.folder, self.folder.graphs | {name: self.root / "changed.onnx"})

    def compare(self, models):
        return compare_models(Reference(models[0], self.samples, self.task), *models, "x86")


@pytest.fixture(scope="module", params=["whisper", "t5", "decoder"])
def case(request, tmp_path_factory):
    root, texts = tmp_path_factory.mktemp(request.param), folder_nets.texts(24)
    data = {
        "whisper": lambda: folder_nets.write_recordings(root / "data", 6),
        "t5": lambda: list(zip(texts[:6], texts[6:12], strict=True)),
        "decoder": lambda: [" ".join(texts[start::6]) for start in range(6)],
    }
    return Case(getattr(folder_nets, request.param), data[request.param](), root)


def test_a_shift_of_all_logits_is_no_error(case):
    figures = case.compare(case.changed("logits", "Add", 100)).figures
    assert figures["sqnr_db"] > 80 and figures["divergence"] < 1e-6
    assert list(figures["outputs"]) == ["logits"]
    expected = {
        "transcription": {"wer_change": 0, "wer_to_float": 0, "transcript_agreement": 100},
        "text_to_text": {"chrf_change": 0, "chrf_to_float": 100, "text_agreement": 100},
        "continuation": {"token_accuracy_change": 0, "token_agreement": 100},
    }
    assert expected[case.task.facts.task].items() <= figures.items()
    check_gate(figures, ExportOptions())


def test_a_broken_model_is_refused_whatever_its_labels_say(case):
    figures = case.compare(case.changed("logits", "Mul", -1)).figures
    assert figures["token_agreement"] == 0
    for labelled in figures, figures | {"near_chance": False}, figures | {"scores": []}:
        with pytest.raises(ptqflow.InputError, match="For the next token's distribution the SQNR"):
            check_gate(labelled, ExportOptions(max_drop=1000))


def test_a_broken_cache_shows_in_the_tokens_that_read_it(case):
    figures = case.compare(case.changed("present", "Mul", -3)).figures
    assert figures["divergence"] > 0.01 and list(figures["outputs"]) == ["logits"]


def test_the_divergence_is_along_the_float_models_tokens(case):
    models = case.changed("logits", "Mul", np.linspace(0.5, 1.5, folder_nets.WORDS))
    runs = list(models[0].predict(case.samples, "native", ""))
    logits = np.concatenate([run["logits"][0] for run in runs]).astype(np.float64)
    p, q = (np.exp(x) for x in (logits, logits * np.linspace(0.5, 1.5, folder_nets.WORDS)))
    p, q = p / p.sum(1, keepdims=True), q / q.sum(1, keepdims=True)
    figures = case.compare(models).figures
    assert figures["token_agreement"] < 100
    assert figures["divergence"] == pytest.approx((p * np.log(p / q)).sum(1).mean(), 1e-3)
    moved = figures["outputs"]["logits"]["moved_probability"]
    assert moved == pytest.approx(50 * np.abs(p - q).sum(1).mean(), 1e-3)


def test_a_passage_through_the_cache_scores_as_in_one_run(tmp_path):
    texts = [" ".join(folder_nets.texts(4, seed)) for seed in range(3)]
    case = Case(folder_nets.decoder, texts, tmp_path)
    models = case.changed("logits", "Mul", 0.8)
    assert len(models[0].script(case.samples[0].feed)[1]) == CACHED_TOKENS + 1
    whole = case.compare((case.folder.entry, tmp_path / "changed.onnx")).figures
    stepped = case.compare(models).figures
    for key in "float_perplexity", "perplexity", "token_accuracy", "divergence":
        assert stepped[key] == pytest.approx(whole[key], 1e-4)
    # The file by itself has no SQNR for its caches either.
    assert list(whole["outputs"]) == ["logits"]


def test_speed_is_by_the_token_and_size_by_the_files_that_are_opened(case):
    models, options = case.changed("logits", "Add", 0), EvaluateOptions(latency_runs=2)
    summary = {"target": "x86", "variant": "INT8", "layers": {}}
    figures = case.compare(models).figures | measure_speed(*models, case.samples, summary, options)
    opened = sum(path.stat().st_size for path in case.folder.graphs.values())
    assert figures["float_size_mb"] == pytest.approx(opened / 1e6, 1e-5)
    table = format_table(figures)
    if case.folder.kind == "decoder":
        assert figures["speedup"] == figures["tokens_per_s_speedup"]
        assert "Prompt tokens a second" in table
    else:
        assert "Encoder and first token" in table
    assert "New tokens a second" in table
    few = dataclasses.replace(options, decoded_samples=2)
    assert len(judged_samples(models[0], case.samples, few)) == 2
    assert judged_samples(case.folder.entry, case.samples, few) is case.samples


@pytest.mark.parametrize(
    ("interval", "limit", "explicit", "tone"),
    [
        ((-1, 7), 2, (), "mixed"),
        ((2.5, 3.5), 2, (), "bad"),
        ((-1, 7), 2, ("export.max_drop",), "bad"),
        ((-1, 7), 2.5, (), "bad"),
        ((-1, 7), 3, (), "good"),
    ],
)
def test_the_default_limit_refuses_only_a_clear_loss(interval, limit, explicit, tone):
    figures = as_figures([Score(WER, 10, 7, interval)]) | {"decodes": True, "samples": 16}
    figures |= {"sqnr_db": 28, "outputs": {"logits": {"moved_probability": 4}}}
    figures |= {"float_size_mb": 4, "size_mb": 1, "speedup": 2, "latency_is_host_only": False}
    assert judge(figures, ExportOptions(max_drop=limit), explicit=explicit).tone == tone


@pytest.mark.parametrize(
    ("perplexities", "accuracy", "sqnr_db", "limit", "explicit", "tone"),
    [
        ((37.5, 35), (39, (-1.5, -0.5)), 12, 2, (), "good"),
        ((37.5, 35), (39, (-1.5, -0.5)), 20, 2, ("export.max_drop",), "bad"),
        ((37.5, 35), (39, (-1.5, -0.5)), 20, 1.5, (), "bad"),
        ((4.5, 3), (33, (-8, -6)), 20, 2, (), "bad"),
        ((37.5, 35), (37, (-5, -1)), 20, 2, (), "mixed"),
        ((37.5, 35), (37, (-5, -1)), 12, 2, (), "bad"),
    ],
)
def test_only_a_users_own_limit_is_in_perplexity(
    perplexities, accuracy, sqnr_db, limit, explicit, tone
):
    scores = Score(PERPLEXITY, *perplexities), Score(ACCURACY, accuracy[0], 40, accuracy[1])
    figures = as_figures(scores) | {"sqnr_db": sqnr_db, "outputs": {"logits": {"sqnr_db": sqnr_db}}}
    figures |= {"float_size_mb": 4, "size_mb": 1, "speedup": 2, "latency_is_host_only": False}
    assert judge(figures, ExportOptions(max_drop=limit), explicit=explicit).tone == tone


@pytest.mark.parametrize(
    ("truths", "texts", "score"),
    [
        (
            ["Das Haus ist wunderschön.", "Il pleut", "ja", ""],
            ["Das Haus ist sehr schön.", "Il pleut.", "nein", "x y"],
            66.43786206320762,
        ),
        (["ab"], ["abc"], 87.5),
        (["abc"], [""], 0),
    ],
)
def test_chrf_is_what_sacrebleu_gives(truths, texts, score):
    assert chrf(truths, texts, 0)[0] == pytest.approx(score)


def test_the_report_has_each_graphs_layers_and_keeps_texts_among_the_samples(tmp_path):
    folder, texts = folder_nets.t5(tmp_path / "t5"), folder_nets.texts(12)
    rows = (f"{text},<i>wanted {number}</i>" for number, text in enumerate(texts))
    (tmp_path / "pairs.csv").write_text("\n".join(["text,target", *rows]))
    # With 4 bits, some texts are sure to change.
    settings = ["quantize.mode=weights", "quantize.weight_dtype=int4", "quantize.effort=fast"]
    settings += ["model.max_new_tokens=8", "evaluate.latency_runs=1", "export.min_sqnr_db=null"]
    command = ["quantize", folder, tmp_path / "pairs.csv", "-o", tmp_path / "out"]
    command += ["--report", tmp_path / "report.html", *(f"-S{entry}" for entry in settings)]
    assert not main(list(map(str, command)))
    content = (tmp_path / "report.html").read_bytes()
    page = BeautifulSoup(content, "html.parser")
    for graph in "encoder", "decoder":
        assert len(page.find(id=f"curve-{graph}")("circle")) >= 6 * folder_nets.LAYERS
        assert page.find(id=f"operator-times-{graph}")
    assert "<i>wanted" in page.find(id="changes").get_text() and not page.find(id="changes").i
    shared = without_samples(content).decode()
    assert "wanted" not in shared and not any(text in shared for text in texts)
