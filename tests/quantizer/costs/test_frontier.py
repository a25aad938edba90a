"""The frontier, and the solution that it predicts for a goal."""

import itertools

import pytest
from toy_costs import NOISES, float_layers, ladder, layers_with

from ptqflow.backends.targets import TARGETS
from ptqflow.core.goal import Goal
from ptqflow.quantizer.costs.frontier import Frontier
from ptqflow.quantizer.costs.solver import Cost, Problem


def test_each_solution_is_slower_and_more_faithful_than_the_one_before():
    costs = list(dict.fromkeys(solution.cost for solution in layers_with(NOISES)))
    assert len(costs) > 2
    assert all(a.time < b.time and a.noise > b.noise for a, b in itertools.pairwise(costs))


@pytest.mark.parametrize("noise", [1e-3, 1e-9])
def test_a_speed_limit_takes_some_of_the_layers_that_are_alike(noise):
    frontier = layers_with(dict.fromkeys("abcdefgh", noise))
    assert len(float_layers(frontier.most_faithful(lambda s: s.cost.time <= 18e6))) == 5


def test_the_nodes_of_a_rescale_never_make_a_tiny_model_seem_faster():
    plain, rescaled = (
        Problem(["a"], {"a": {"integer": Cost(time, noise)}})
        for time, noise in ((20e3, 1e-3), (22e3, 9e-4))
    )
    frontier = Frontier(lambda weight: rescaled if weight > 4 else plain)
    assert 0 < frontier.extra_time(frontier.most_faithful()) < 0.01


def test_a_limit_out_of_reach_gives_the_fastest_solution():
    frontier = layers_with(NOISES)
    assert frontier.most_faithful(lambda _: False) is frontier.fastest


def test_something_is_quantized_even_if_float_costs_least():
    assert layers_with({"a": 5.0}).predicted_for(Goal()).choice == {"a": "integer"}


@pytest.mark.parametrize(
    ("rungs", "chosen_db"),
    [
        pytest.param([(1, 20, 0), (1.02, 23, 0), (1.1, 30, 0)], 23, id="3% of time at most"),
        pytest.param([(1, 20, 0), (1.02, 20.2, 0)], 20, id="no dB at too high a cost"),
        pytest.param([(1, 20, 0), (1, 25, 0.05)], 20, id="no much larger file"),
        pytest.param([(1, 41, 0), (1.01, 50, 0)], 41, id="nothing for more than 40 dB"),
        pytest.param([(1, 12, 0), (1.1, 19, 0)], 19, id="more time for a fragile model"),
        pytest.param([(1, 12, 0), (1.2, 30, 0)], 12, id="but not over 15%"),
        pytest.param([(1, 8, 0), (1.08, 12, 0)], 12, id="even if it stays fragile"),
        pytest.param([(1, 12, 0), (1.02, 19, 0), (1.04, 22, 0)], 22, id="then 3% on top"),
        pytest.param([(1, 12, 0), (1.02, 19, 0), (1.1, 29, 0)], 19, id="and no more"),
    ],
)
def test_what_the_default_spends_on_fidelity(rungs, chosen_db):
    assert ladder(*rungs).predicted_for(Goal()).cost.sqnr_db == pytest.approx(chosen_db)


@pytest.mark.parametrize(("minimum", "chosen_db"), [(17, 16.5), (20, 18)])
def test_a_targets_minimum_is_approached_at_any_rate_within_the_time_limit(minimum, chosen_db):
    frontier = ladder((1, 16, 0), (1.03, 16.5, 0), (1.14, 18, 0), (1.4, 19.5, 0))
    assert frontier.predicted_for(Goal()) is frontier.fastest
    chosen = frontier.predicted_for(Goal(min_predicted_db=minimum))
    assert chosen.cost.sqnr_db == pytest.approx(chosen_db)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("fastest_db", [14.9, 15.1, 22, 31])
def test_a_tiny_model_leaves_integers_sooner_on_a_cpu_than_on_a_chip(target, fastest_db):
    frontier = ladder((1, fastest_db, 0), (1.19, 39, 0.08), time=90e3)
    enough_db = {"qnn": 20, "rknn": 20, "npu": 15, "litert": 20, "tensorrt": 15}.get(target, 30)
    chosen = frontier.predicted_for(TARGETS[target].default_goal)
    assert chosen.cost.sqnr_db == pytest.approx(39 if fastest_db < enough_db else fastest_db)
