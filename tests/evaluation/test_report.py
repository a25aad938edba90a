"""The HTML report, as the command and the library write it."""

import re

import numpy as np
import onnx
import pytest
from bs4 import BeautifulSoup
from nets import precisions, residual_net
from scoring import reviews, sentiment_model

import ptqflow
from ptqflow.cli import main
from ptqflow.evaluation.report.advice import bottleneck, faster_settings
from ptqflow.evaluation.report.times import ADDED, CONVERSIONS, Row, Times
from ptqflow.graph.metadata import SCOPES_KEY

NET, MODEL = residual_net()
FEEDS = NET.feeds(40)
LAYERS = ["stem", "expand", "depthwise", "project", "last", "fc"]
for node in MODEL.graph.node:
    block = "body" if node.name in LAYERS[1:4] else "ends"
    node.metadata_props.add(
        key=SCOPES_KEY, value=str(["", block, f"{block}.{node.name}_module", "op"])
    )


def page_of(path):
    return BeautifulSoup(path.read_text(), "html.parser")


def cells(page, table):
    return [
        [cell.get_text(" ", True) for cell in row("td")]
        for row in page.find(id=table)("tr")
        if row.td
    ]


@pytest.fixture(scope="module")
def module():
    return ptqflow.quantize(MODEL, FEEDS, mode="static")


def test_time_and_error_are_shown_by_module_path(module, tmp_path):
    module.evaluate(NET.feeds(8), latency_runs=2, report=tmp_path / "new/report.html")
    page = page_of(tmp_path / "new/report.html")
    paths = {entry["module"] for entry in module.summary["layers"].values()}
    timed = cells(page, "layer-times")
    assert (
        {row[0].split()[0] for row in timed} == paths == {row[0] for row in cells(page, "sources")}
    )
    assert "body.expand_module" in paths and all(float(ms) > 0 for row in timed for ms in row[1:3])
    operators = {name: (float(a), float(b)) for name, a, b, _ in cells(page, "operator-times")}
    assert operators[CONVERSIONS][0] == 0 < operators[CONVERSIONS][1]
    assert page.select("#front circle[r='6']") and "effort='best'" in page.find(id="next").text


@pytest.mark.parametrize(("entry", "left"), [("body", LAYERS[1:4]), ("ends.f*", ["fc"])])
def test_exclude_takes_module_paths(entry, left):
    chosen = precisions(
        ptqflow.quantize(MODEL, FEEDS, exclude=[entry], mode="static", effort="fast")
    )
    assert [name for name in chosen if chosen[name] == "float"] == left


def test_narrow_calibration_data_and_the_worst_sample_are_named(module, tmp_path, warnings_of):
    alike = module.evaluate(NET.feeds(32), latency_runs=2)
    assert not alike["calibration_is_narrow"] and "narrow" not in warnings_of()
    feeds = [*NET.feeds(8), *NET.feeds(7, reach=1.5), *NET.feeds(1, reach=6)]
    wide = module.evaluate(feeds, latency_runs=2, report=tmp_path / "report.html")
    assert wide["outside_range_share"] > 0.3 and "calibration data is narrow" in warnings_of()
    assert wide["worst_sample_sqnr_db"] < wide["median_sample_sqnr_db"] - 10
    worst = page_of(tmp_path / "report.html").select("#worst figcaption")[0].text
    assert re.fullmatch(r"[\d.]+ dB, \d+% outsideSample 15", worst)


def test_a_few_samples_far_outside_the_ranges_show_narrow_data_too(module, warnings_of):
    figures = module.evaluate([*NET.feeds(62), *NET.feeds(2, reach=3)], latency_runs=2)
    assert figures["outside_range_share"] < 2 * figures["expected_outside_range_share"] + 0.05
    assert figures["calibration_is_narrow"] and figures["worst_samples_overshoot"] > 2.5
    assert "times a tensor's calibrated range. So the calibration data is narrow" in warnings_of()


def test_the_command_writes_the_report_and_texts_stay_text(tmp_path, capsys):
    model, data = sentiment_model(tmp_path), tmp_path / "texts.txt"
    data.write_text("\n".join(f"<script>{text}</script>" for text, _ in reviews()))
    arguments = ["quantize", str(model), str(data), "-o", str(tmp_path / "out.onnx"), "--report"]
    with pytest.raises(SystemExit):
        main([*arguments, str(model)])
    assert "ends in .html" in capsys.readouterr().err and onnx.load(model)
    main([*arguments, str(tmp_path / "report.html"), "-Sevaluate.latency_runs=2"])
    page = page_of(tmp_path / "report.html")
    assert not page("script") and "<script>" in page.find(id="worst").text
    assert "-S quantize.effort=best" in page.find(id="next").text and "dvc exp" not in page.text


def test_a_model_that_was_quantized_without_data_has_a_report(tmp_path):
    module = ptqflow.quantize(MODEL, None, mode="weights")
    module.evaluate(FEEDS[:4], latency_runs=2, report=tmp_path / "report.html")
    assert len(page_of(tmp_path / "report.html").select("#curve circle")) == len(LAYERS)


def test_faster_settings_come_with_their_effect():
    operators = [Row("Softmax", 6, 6), Row("Matrix products", 4, 3), Row(ADDED, 0, 1)]
    times = Times(operators, [Row("slow", 1, 2), Row("fast", 3, 1)])
    front = [{"speedup": 1.25, "sqnr_db": 24}, {"speedup": 1, "sqnr_db": 30}]
    front.append({"speedup": 3, "sqnr_db": 2})
    summary = {
        "predicted": front[1],
        "outlook": {"front": front},
        "check": {"sqnr_db": 28},
        "rescales": [{}],
        "layers": {name: {"precision": "integer"} for name in ("slow", "fast")},
    }
    budget, added, excluded = faster_settings(times, {"quantize.exclude": []}, summary)
    assert budget == ({"quantize.budget_speedup": 1.24}, "Predicted: 20% less time, and -6.0 dB.")
    assert "calibrate.smooth" in added.changes and "Up to 10% less" in added.why
    assert excluded.changes == {"quantize.exclude": ["slow"]}
    assert f"would give only {np.divide(10, 6):.2f}x" in bottleneck(times)
