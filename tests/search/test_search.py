from types import SimpleNamespace

import numpy as np
import pytest
from nets import Net, precisions, residual_net, session, sqnr

import ptqflow
from ptqflow.graph.files import load_model
from ptqflow.planning.options import QuantizeOptions
from ptqflow.search.best import Variant, find_best
from ptqflow.search.tuning import Tuner

LAYERS = list("abcdefghijkl")


def tune(needed, **options):
    """A model that meets 30 dB just when the `needed` layers are float."""
    tuner = Tuner(
        QuantizeOptions(budget_sqnr_db=30, **options),
        build=lambda method, names: names,
        score=lambda names: (30 - len(set(needed) - set(names)), None),
        rank_layers=lambda method: LAYERS,
    )
    return tuner.run()


@pytest.mark.parametrize("needed", ["", "a", "abc", "bg"])
def test_the_fewest_layers_go_back_to_float(needed):
    plan, found = tune(needed)
    assert plan == tuple(needed) and found["meets_budget"]


def test_limits_end_the_search_with_the_best_so_far(warnings_of):
    plan, found = tune("ak", max_trials=7)
    assert (plan, len(found["trials"]), found["meets_budget"]) == (("a",), 7, False)
    assert "budget was not met" in warnings_of()
    assert len(tune("a", max_seconds=0)[1]["trials"]) == 1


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
    assert [name for name, precision in precisions(module).items() if precision == "float"] == [
        "fragile"
    ]
    assert sqnr(model, module.mod, feeds) > 25


def test_a_drop_budget_uses_the_labels_of_the_tuning_data():
    model, feeds = one_fragile_layer()
    labelled = [(feed, int(session(model).run(None, feed)[0].argmax())) for feed in feeds[:60]]
    found = ptqflow.quantize(
        model, feeds[60:], tuning=labelled, per_channel=False, budget_drop=10
    ).summary["tuning"]
    assert found["trials"][0]["drop"] > 50 and found["drop"] <= 10
    assert found["float_layers"] == ("fragile",)
    with pytest.raises(ptqflow.InputError, match="needs labels"):
        ptqflow.quantize(model, feeds, budget_drop=1)


def test_best_keeps_only_the_steps_that_win():
    """Scores are set by hand: mse wins, minmax wins by too little, and the others lose."""
    gains = {"average": 0, "mse": 3, "minmax": 3.05, "percentile": -1}
    builder = SimpleNamespace(model=load_model(residual_net()[1]), statistics={})
    best, steps = find_best(
        Variant(QuantizeOptions(method="average")),
        lambda thorough: SimpleNamespace(
            **vars(builder), build=lambda options, _: 30 + gains[options.method] - thorough
        ),
        sqnr_db=lambda score: score,
        rank_layers=lambda options: [],
    )
    assert best == Variant(QuantizeOptions(method="mse"))
    assert [(step["sqnr_db"], step["kept"]) for step in steps] == [
        (30, True),
        (33, True),
        (33.05, False),
        (29, False),
        (32, False),
    ]


def test_best_hands_out_the_variant_that_won():
    net, model = residual_net()
    feeds, unseen = net.feeds(), net.feeds(16)
    clipping = {"method": "percentile", "percentile": 90}
    standard, best = (
        sqnr(model, ptqflow.quantize(model, feeds, effort=effort, **clipping).mod, unseen)
        for effort in ("standard", "best")
    )
    assert best > standard + 5
