"""Budgets, effort `best`, and the plain choice that the default must not lose to."""

import dataclasses
import math
from operator import attrgetter
from types import SimpleNamespace

import numpy as np
import pytest
from nets import Net, precisions, residual_net, session, sqnr
from PIL import Image

import ptqflow
from ptqflow.backends.target import Thrift
from ptqflow.backends.targets import TARGETS
from ptqflow.backends.times import CPU_TIMES
from ptqflow.core.options import QuantizeOptions
from ptqflow.quantizer import float_runs as runs
from ptqflow.quantizer import graphs
from ptqflow.quantizer.costs.solver import Cost, Problem, Solution
from ptqflow.quantizer.selection import goals
from ptqflow.quantizer.selection.best import Variant, find_best
from ptqflow.quantizer.selection.careful import more_careful_solution
from ptqflow.quantizer.selection.placer import Placer, _least_objective
from ptqflow.quantizer.selection.tuning import Tuner

# In float, `slow` costs ten times as much as each of the others.
NOISES = {"slow": 0.02, "a": 0.005, "b": 0.004, "c": 0.003, "d": 1e-5}


def placer_of(noises):
    """For a model whose costs are exact."""
    problem, placer = Problem(list(noises)), object.__new__(Placer)
    for name, noise in noises.items():
        time = 2e7 if name == "slow" else 2e6
        problem.options[name] = {"integer": Cost(1e6, noise), "float": Cost(1e6 + time)}
    placer._problem, placer.solve = problem, problem.solve
    placer.costs = SimpleNamespace(layer_names=list(noises), float_time=33e6)
    return placer


def tune(budget, noises=NOISES, **options):
    placer = placer_of(noises)
    tuner = Tuner(
        QuantizeOptions(budget_sqnr_db=budget, **options),
        placer,
        build=lambda method, solution: solution,
        score=lambda solution: (solution.cost.sqnr_db, None),
    )
    return tuner.run(placer.solve(1), "mse")[2]


@pytest.mark.parametrize(
    ("budget", "floats"), [(14, ""), (16, "a b"), (16.9, "a b c"), (30, "slow a b c")]
)
def test_a_budget_takes_the_fastest_model_and_not_the_fewest_float_layers(budget, floats):
    found = tune(budget)
    assert found["float_layers"] == tuple(floats.split()) and found["meets_budget"]


@pytest.mark.parametrize("noise", [1e-3, 1e-9])
def test_a_budget_takes_some_of_the_layers_that_are_alike(noise):
    """At any one weight on error, all eight are integer or none is."""
    found = tune(-10 * math.log10(3.5 * noise), dict.fromkeys("abcdefgh", noise))
    assert (len(found["float_layers"]), found["meets_budget"]) == (5, True)


@pytest.mark.parametrize("noise", [1e-3, 1e-9])
def test_a_speed_budget_takes_some_of_the_layers_that_are_alike(noise):
    placer = placer_of(dict.fromkeys("abcdefgh", noise))
    found = placer.most_faithful(lambda solution: solution.cost.time <= 18e6)
    assert len(placer.float_layers(found)) == 5


def test_a_method_that_wins_at_first_but_clips_does_not_cost_the_budget():
    def score(plan):
        method, solution = plan
        exact = solution.cost.sqnr_db
        return (min(exact + 0.1, 20) if method == "average" else exact), None

    placer = placer_of(NOISES)
    tuner = Tuner(QuantizeOptions(budget_sqnr_db=30), placer, lambda *plan: plan, score)
    found = tuner.run(placer.solve(1), "mse")[2]
    assert (found["method"], found["meets_budget"]) == ("mse", True)


def test_limits_end_the_search_with_the_best_so_far(warnings_of):
    found = tune(60, max_trials=6)
    assert (len(found["trials"]), found["meets_budget"]) == (6, False)
    assert found["sqnr_db"] == max(trial["sqnr_db"] for trial in found["trials"]) > 16
    assert "budget was not met" in warnings_of()
    assert len(tune(30, max_seconds=0)["trials"]) == 1
    assert "Raise quantize.max_trials or max_seconds" in warnings_of()


def test_a_budget_out_of_reach_does_not_ask_for_more_trials(warnings_of):
    assert not tune(60)["meets_budget"]
    assert "widen the budget" in warnings_of() and "max_trials" not in warnings_of()


@pytest.mark.parametrize("needed", [1.2, 5, 15])
def test_a_model_under_the_floor_gives_up_little_more_than_it_must(needed):
    """In a model whose time is its weight on error."""

    def solve(weight):
        return Solution({"weight": weight}, Cost(weight * 1e9, 0.01), weight, True)

    placer = SimpleNamespace(solve=solve, within=lambda expense: solve(np.exp(expense) / 1e9))
    judge = SimpleNamespace(
        sqnr_db=lambda _, weight: 20 if weight >= needed else 5,
        follows_decision=lambda *_: False,
        reference=SimpleNamespace(samples=SimpleNamespace(names=range(16), longest_sequence=0)),
    )
    plan_of = attrgetter("error_weight")
    plan, _ = more_careful_solution(
        placer, solve(1), None, 1, plan_of, plan_of, QuantizeOptions(), judge
    )
    assert needed <= plan < 1.11 * needed


@pytest.mark.parametrize(
    ("fastest_db", "slowest_db", "chosen_db"), [(12, 29, 29), (12, 23, 19), (16, 29, 19)]
)
def test_a_fragile_model_may_use_all_its_spare_time_for_cheap_decibels(
    fastest_db, slowest_db, chosen_db
):
    def attempt(weight):
        time, decibels = (
            (1, fastest_db) if weight < 2 else (1.02, 19) if weight < 8 else (1.1, slowest_db)
        )
        return Solution({}, Cost(time * 1e9, 10 ** (-decibels / 10)), weight, True), []

    assert _least_objective(attempt, Thrift())[0].cost.sqnr_db == pytest.approx(chosen_db)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("fastest_db", [14.9, 15.1, 22, 31])
def test_a_tiny_model_leaves_integers_sooner_on_a_cpu_than_on_a_chip(target, fastest_db):
    def attempt(weight):
        time, decibels, penalty = (90e3, fastest_db, 0) if weight < 64 else (107e3, 39, 0.08)
        return Solution({}, Cost(time, 10 ** (-decibels / 10), penalty), weight, True), []

    enough_db = 15 if target in ("qnn", "rknn", "npu", "tensorrt") else 30
    chosen = _least_objective(attempt, TARGETS[target].default_goal)[0]
    assert chosen.cost.sqnr_db == pytest.approx(39 if fastest_db < enough_db else fastest_db)


def one_fragile_layer():
    """Per-tensor weights lose the small rows of `fragile`, and nothing can equalize them."""
    net, gains = Net((32,)), np.array([3000] + [1] * 31)
    y = net.op("Tanh", net.linear(net.x, 32, 32, name="first"))
    y = net.op("Tanh", net.linear(y, 32, 32, name="second"))
    y = net.op("MatMul", y, net.const(net.rng.normal(0, 0.2, (32, 32)) * gains), name="fragile")
    y = net.op("Tanh", net.op("Slice", y, net.ints(1), net.ints(32), net.ints(1)))
    return net.model(net.linear(y, 31, 10, name="last")), net.feeds(200)


def test_a_budget_finds_the_sensitive_layer():
    model, feeds = one_fragile_layer()
    module = ptqflow.quantize(model, feeds, per_channel=False, budget_sqnr_db=25)
    assert next(iter(module.summary["sensitivity"])) == "fragile"
    in_integers = ("integer", "dynamic")
    assert [name for name, own in precisions(module).items() if own not in in_integers] == [
        "fragile"
    ]
    assert sqnr(model, module.mod, feeds) > 25


def test_a_drop_budget_uses_the_labels_of_the_tuning_data():
    model, feeds = one_fragile_layer()
    labelled = [(feed, int(session(model).run(None, feed)[0].argmax())) for feed in feeds[:60]]
    found = ptqflow.quantize(
        model, feeds[60:], tuning=labelled, per_channel=False, budget_drop=10
    ).summary["tuning"]
    assert found["drop"] <= 10 and found["float_layers"] == ("fragile",)
    with pytest.raises(ptqflow.InputError, match="needs labels"):
        ptqflow.quantize(model, feeds, budget_drop=1)


def test_a_drop_budget_takes_a_users_metric():
    def closeness(predictions, labels):
        return -1000 * float(np.abs(np.array(predictions) - np.array(wanted)[labels]).mean())

    net, model = residual_net()
    tuning = net.feeds(8)
    wanted = [session(model).run(None, feed)[0].sum() for feed in tuning]
    scoring = {"metric": closeness, "postprocess": lambda outputs: outputs["fc_0"].sum()}
    pairs = [(feed, index) for index, feed in enumerate(tuning)]
    module = ptqflow.quantize(
        model, net.feeds(16), tuning=pairs, budget_drop=10, effort="fast", **scoring
    )
    found, got = module.summary["tuning"], [session(module.mod).run(None, f)[0] for f in tuning]
    assert found["trials"][0]["drop"] > 10 >= found["drop"]
    assert closeness([a.sum() for a in got], range(8)) == pytest.approx(-found["drop"], abs=0.01)
    with pytest.raises(ptqflow.InputError, match="Only budget_drop uses metric"):
        ptqflow.quantize(model, tuning, metric=closeness)
    with pytest.raises(ptqflow.InputError, match=r"\(input, label\) pairs"):
        ptqflow.quantize(model, tuning, labels=wanted, budget_drop=10, **scoring)


def test_a_large_value_for_a_setting_gets_a_short_error():
    with pytest.raises(ptqflow.InputError, match=r"budget_drop cannot be \[0, 1, 2") as raised:
        ptqflow.quantize(residual_net()[1], None, budget_drop=list(range(10_000)))
    assert len(str(raised.value)) < 400


def test_a_drop_budget_takes_a_detectors_map(tmp_path):
    """One grid for the boxes and the scores loses every detection, so the head must be float."""
    net = Net((3, 32, 32), batch=1)
    y = net.conv(net.stem(), 8, 6, 8, gains=0.01, strides=[8, 8], pads=[0] * 4, name="head")
    usual = np.array([16, 16, 12, 12, 0.9, -1]).reshape(6, 1)
    model = net.model(net.op("Add", net.op("Reshape", y, net.ints(1, 6, 16)), net.const(usual)))
    for kind in ("images", "labels"):
        (tmp_path / kind).mkdir()
    for index in range(16):
        pixels = net.rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"images/{index}.png")
        (tmp_path / f"labels/{index}.txt").write_text("0 0.5 0.5 0.375 0.375")
    module = ptqflow.quantize(model, tmp_path / "images", recipe="yolov8", budget_drop=1)
    assert module.summary["tuning"]["drop"] == 0
    assert module.evaluate(tmp_path / "images", latency_runs=1)["map"] == 100


def wide_net():
    """Large enough to time."""
    net = Net((32, 32, 32))
    y = net.x
    for _ in range(6):
        y = net.op("Relu", net.conv(y, 32, 32))
    return net.model(y), net.feeds(8)


def test_a_speed_budget_spends_the_time_that_is_left_on_fidelity(warnings_of):
    model, feeds = wide_net()
    module, found = ptqflow.ONNXModule(model), []
    module.calibrate(feeds)
    for least in (1.2, 2, 50):
        module.quantize("uint8", "int8", True, "mse", effort="fast", budget_speedup=least)
        found.append((module.summary["predicted"]["speedup"], sqnr(model, module.mod, feeds)))
    speedups, fidelities = zip(*found, strict=True)
    assert 1.2 <= speedups[0] < 2 <= speedups[1] < speedups[2] < 50
    assert fidelities[0] > fidelities[1] > fidelities[2]
    assert warnings_of().count("this model reaches") == 1


def test_the_range_method_changes_no_precision():
    model, feeds = wide_net()
    usual, clipped = (
        ptqflow.quantize(model, feeds, method=method, percentile=55, min_sqnr_db=None).summary
        for method in ("mse", "percentile")
    )
    assert clipped["layers"] == usual["layers"] and clipped["check"]["sqnr_db"] < 15
    assert clipped["predicted"] == {"speedup": usual["predicted"]["speedup"]}


def test_the_time_table_decides(tmp_path):
    model, feeds = wide_net()
    dataclasses.replace(CPU_TIMES, conv_integer=1).save(table := tmp_path / "t.json", "a device")
    usual, slow = (ptqflow.quantize(model, feeds, effort="fast", profile=p) for p in (None, table))
    assert set(precisions(usual).values()) == {"integer"}
    assert "integer" not in precisions(slow).values()


def test_the_prediction_counts_on_refinement_only_as_far_as_it_showed(monkeypatch):
    (model, feeds), honest, seen = wide_net(), graphs.Judge.gain_db, []
    module = ptqflow.ONNXModule(model)
    module.calibrate(feeds)

    def predicted(gain_db, **options):
        monkeypatch.setattr(graphs.Judge, "gain_db", lambda *a: seen.append(honest(*a)) or gain_db)
        module.quantize("uint8", "int8", True, "mse", **options)
        return module.summary["predicted"]["sqnr_db"]

    unrefined = predicted(0, effort="fast")
    assert predicted(0) == unrefined
    assert predicted(0.25) == pytest.approx(unrefined + 0.25, abs=0.02)
    assert unrefined + 0.25 < predicted(20) == predicted(math.inf) <= unrefined + 3.02
    assert 0 < seen[0] < 10


@pytest.mark.parametrize("target", ["x86", "tensorrt", "npu"])
def test_the_predicted_sqnr_is_near_the_measured_one(target):
    model, feeds = wide_net()
    summary = ptqflow.quantize(model, feeds * 2, target=target).summary
    assert summary["predicted"]["sqnr_db"] == pytest.approx(summary["check"]["sqnr_db"], abs=3)


def test_plain_dynamic_quantization_is_taken_where_it_wins(monkeypatch, tmp_path):
    def refine(*arguments, honest=graphs.refine):
        plan = honest(*arguments)
        plan.layers["wide"] = dataclasses.replace(plan.layers["wide"], bias=np.ones(1024, "f"))
        return plan

    net = Net((256, 32))
    model, feeds = net.model(net.linear(net.x, 32, 1024, name="wide")), net.feeds(8)
    assert "plain_dynamic" not in ptqflow.quantize(model, feeds).summary
    monkeypatch.setattr(graphs, "refine", refine)
    monkeypatch.setattr(graphs.Judge, "is_harmful", lambda *_: False)
    module = ptqflow.quantize(model, feeds)
    assert module.summary["plain_dynamic"] and sqnr(model, module.mod, feeds) > 35
    module.save_plan(tmp_path)
    assert ptqflow.recover(model, tmp_path).mod == module.mod


def test_a_module_runs_the_float_model_once_for_all_its_quantizations(monkeypatch):
    net, model = residual_net()
    module, made = ptqflow.ONNXModule(model), []
    module.calibrate(net.feeds(), equalize="none", smooth="none")
    for name in ("Reference", "References"):
        honest = getattr(runs, name)
        monkeypatch.setattr(runs, name, lambda *a, make=honest: made.append(make) or make(*a))
    for method in ("minmax", "mse"):
        module.quantize(calib_method=method)
    assert len(made) == len(set(made)) == 2


def test_one_call_reads_its_references_as_it_calibrates_and_gives_the_same_model(monkeypatch):
    net, model = residual_net()
    feeds, apart = net.feeds(), ptqflow.ONNXModule(model)
    apart.calibrate(feeds)
    apart.quantize("auto", "int8", True, "mse", mode="auto")
    monkeypatch.delattr(runs.References, "read")
    assert ptqflow.quantize(model, feeds).mod == apart.mod


def test_best_keeps_only_the_steps_that_win():
    """Scores are set by hand: mse wins, more time wins by too little, and more positions lose."""
    fast, slow = (SimpleNamespace(cost=Cost(noise=noise)) for noise in (1, 0.5))
    best, steps = find_best(
        Variant(fast, "average"),
        slow,
        lambda v: math.fsum(
            [30, 3 * (v.method == "mse"), 0.05 * (v.solution is slow), -v.thorough]
        ),
    )
    assert best == Variant(fast, "mse")
    assert [(step["sqnr_db"], step["kept"]) for step in steps] == [
        (30, True),
        (33, True),
        (33.05, False),
        (32, False),
    ]


def test_best_hands_out_the_variant_that_won():
    net, model = residual_net()
    feeds, unseen = net.feeds(), net.feeds(16)
    clipping = {"method": "percentile", "percentile": 90}
    standard, best = (
        sqnr(
            model,
            ptqflow.quantize(model, feeds, effort=effort, min_sqnr_db=None, **clipping).mod,
            unseen,
        )
        for effort in ("standard", "best")
    )
    assert best > standard + 5


def test_a_tiny_model_meets_a_budget_with_as_many_integer_layers_as_it_can():
    """Floats are a little quicker here, which counts for nothing in so small a model."""
    placer = placer_of(dict.fromkeys("abc", 0))
    for name, noise in zip("abc", (1e-2, 1e-3, 1e-5), strict=True):
        placer._problem.options[name] = {"integer": Cost(2e3, noise), "float": Cost(1e3, 0, 0.08)}
    options = QuantizeOptions(budget_sqnr_db=25)
    tuner = Tuner(options, placer, lambda _, found: found, lambda s: (s.cost.sqnr_db, None))
    assert tuner.run(placer.solve(1000), "mse")[2]["float_layers"] == ("a",)


def test_a_model_that_is_raised_over_the_floor_keeps_the_refinement_of_effort_best(monkeypatch):
    def careful(placer, solution, model, plan, unrefined, refined, *_):
        asked.clear()
        return refined(solution), solution

    (net, model), asked, honest = residual_net(), [], runs.FloatRuns.references
    monkeypatch.setattr(goals, "find_best", lambda start, *_: (start._replace(thorough=True), []))
    monkeypatch.setattr(graphs, "more_careful_solution", careful)
    monkeypatch.setattr(runs.FloatRuns, "references", lambda *a: asked.append(a[-1]) or honest(*a))
    ptqflow.quantize(model, net.feeds(16), effort="best")
    assert asked == [True]


@pytest.mark.parametrize(("gains", "is_taken"), [([3, -2, 2, -2], False), ([3, 2, 2, 3], True)])
def test_plain_dynamic_quantization_must_win_beyond_chance(gains, is_taken, monkeypatch):
    def compare(_, model, plan):
        each = np.add(
            30, gains if plan.assignment["wide"].reason == "quantize.mode is dynamic" else 0
        )
        each = np.broadcast_to(each, 4)
        return SimpleNamespace(figures={"sqnr_db": each.mean()}, sqnrs_db=each, non_finite=[])

    net = Net((256, 32))
    model = net.model(net.linear(net.x, 32, 1024, name="wide"))
    monkeypatch.setattr(graphs.Judge, "compare", compare)
    module = ptqflow.quantize(model, net.feeds(8), effort="fast")
    assert module.summary.get("plain_dynamic", False) == is_taken


def test_dynamic_convs_are_not_taken_for_as_fast_as_static_ones():
    net, model = residual_net()
    module = ptqflow.quantize(model, net.feeds(), format="qoperator", effort="fast")
    assert precisions(module)["stem"] == "integer" and "plain_dynamic" not in module.summary
