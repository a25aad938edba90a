"""The selection on problems with exact costs, where a trial only reads off a figure."""

import dataclasses
import math

import numpy as np
import pytest
from toy_costs import NOISES, decibels, float_layers, frontier_of, ladder, layers_with

from ptqflow.core.goal import Goal
from ptqflow.core.options import QuantizeOptions
from ptqflow.quantizer.costs.solver import Cost
from ptqflow.quantizer.selection.compare import Measurement, Verdict, compare, is_clearly_better
from ptqflow.quantizer.selection.select import meets, select
from ptqflow.quantizer.selection.trials import Trial

FLOOR = Goal(min_sqnr_db=15, margin_db=1)


def as_predicted(candidate):
    return candidate.solution.cost.sqnr_db


def selected(frontier, goal, sqnr_db=as_predicted, start=None, **options):
    def run(candidate):
        if candidate.plain_dynamic:
            return None
        return Trial(candidate, None, Measurement(sqnr_db(candidate), (sqnr_db(candidate),)))

    return select(frontier, start or frontier.fastest, goal, QuantizeOptions(**options), run)


def tuned(budget, noises=NOISES, frontier=None, **options):
    goal, frontier = Goal(min_sqnr_db=budget, is_budget=True), frontier or layers_with(noises)
    return selected(frontier, goal, budget_sqnr_db=budget, **options)


def outcome(selection):
    best = selection.best
    return float_layers(best.candidate.solution), meets(best.measured, selection.goal)


@pytest.mark.parametrize(
    ("budget", "floats"), [(14, ""), (16, "a b"), (16.9, "a b c"), (30, "slow a b c")]
)
def test_a_budget_takes_the_fastest_model_and_not_the_fewest_float_layers(budget, floats):
    assert outcome(tuned(budget)) == (floats.split(), True)


def test_a_budget_that_leaves_room_takes_a_faster_model_than_the_default():
    frontier = layers_with(NOISES)
    assert outcome(tuned(16, frontier=frontier, start=frontier.most_faithful())) == (
        ["a", "b"],
        True,
    )


@pytest.mark.parametrize("noise", [1e-3, 1e-9])
def test_a_budget_takes_some_of_the_layers_that_are_alike(noise):
    """At any one weight on noise, all eight are integer or none is."""
    floats, is_met = outcome(tuned(decibels(3.5 * noise), dict.fromkeys("abcdefgh", noise)))
    assert (len(floats), is_met) == (5, True)


def test_a_method_that_meets_the_budget_saves_the_time():
    selection = tuned(16, sqnr_db=lambda c: as_predicted(c) + 2 * (c.method == "entropy"))
    assert outcome(selection) == ([], True) and selection.best.candidate.method == "entropy"


def test_a_method_that_wins_at_first_but_clips_does_not_cost_the_budget():
    def sqnr_db(candidate):
        exact = as_predicted(candidate)
        return min(exact + 0.5, 20) if candidate.method == "average" else exact

    selection = tuned(30, sqnr_db=sqnr_db)
    assert any(step.is_kept and step.candidate.method == "average" for step in selection.steps)
    assert (selection.best.candidate.method, outcome(selection)[1]) == ("mse", True)


def test_limits_end_the_search_with_the_best_so_far():
    selection = tuned(60, max_trials=6)
    assert (len(selection.steps), outcome(selection)[1]) == (6, False)
    assert selection.best.measured.sqnr_db == max(s.measured.sqnr_db for s in selection.steps) > 16
    late = tuned(30, max_seconds=0)
    assert len(late.steps) == 1 and late.is_out_of_trials and not tuned(60).is_out_of_trials


def test_a_tiny_model_meets_a_budget_with_as_many_integer_layers_as_it_can():
    """Floats are a little quicker here, which counts for little in so small a model."""
    noises = {"a": 1e-2, "b": 1e-3, "c": 1e-5}
    frontier = frontier_of(
        {
            n: {"integer": Cost(2e3, noise), "float": Cost(1e3, 0, 0.08)}
            for n, noise in noises.items()
        }
    )
    assert outcome(tuned(25, frontier=frontier, start=frontier.most_faithful())) == (["a"], True)


def many_steps():
    """Each of 300 steps takes 1% more time, and gains 0.2 dB."""
    return ladder(*((1.01**step, 25 + step / 5, 0) for step in range(300)))


def test_a_default_run_that_clears_the_floor_has_one_trial():
    assert len(selected(many_steps(), FLOOR).steps) == 1


@pytest.mark.parametrize("needed", [1.2, 5, 15])
def test_a_model_under_the_floor_gives_up_little_more_than_it_must(needed):
    selection = selected(
        many_steps(), FLOOR, lambda c: 20 if c.solution.cost.time >= needed * 1e9 else 5
    )
    assert needed <= selection.best.candidate.solution.cost.time / 1e9 < 1.11 * needed
    assert len(selection.steps) <= (5 if needed < 2 else 11)


@pytest.mark.parametrize(
    ("fastest_db", "others_db", "is_slower"),
    [(5, 10, False), (5, 15.5, True), (15.2, 15.5, False), (15.2, 17, True)],
)
def test_speed_is_given_up_only_to_clear_the_floor_or_its_margin(fastest_db, others_db, is_slower):
    frontier = many_steps()
    selection = selected(
        frontier, FLOOR, lambda c: fastest_db if c.solution is frontier.fastest else others_db
    )
    assert (selection.best.candidate.solution is not frontier.fastest) == is_slower


def run_with(measure):
    return lambda candidate: Trial(candidate, None, measure(candidate))


@pytest.mark.parametrize("is_budget", [False, True])
def test_an_output_behind_a_decision_is_bisected_only_for_a_budget(is_budget):
    frontier, goal = many_steps(), dataclasses.replace(FLOOR, is_budget=is_budget)
    run = run_with(lambda _: Measurement(5, (5,), follows_decision=True))
    steps = select(frontier, frontier.fastest, goal, QuantizeOptions(), run).steps
    assert any(step.name == "bisection" for step in steps) == is_budget


def test_an_output_behind_a_decision_is_no_excuse_for_a_worse_alternative():
    frontier, worse = many_steps(), Measurement(2, (2,), follows_decision=True)
    run = run_with(lambda c: worse if c.plain_dynamic else Measurement(15.5, (15.5,)))
    best = select(frontier, frontier.fastest, FLOOR, QuantizeOptions(), run).best
    assert best.measured.sqnr_db == 15.5


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("other", [Measurement(-200, is_broken=True), Measurement(20, drop=0)])
def test_a_missed_budget_keeps_the_working_model_that_comes_closest(other, is_first):
    frontier, closest = many_steps(), Measurement(39, drop=0.1)
    run = run_with(lambda c: closest if (c.solution is frontier.fastest) == is_first else other)
    goal = Goal(min_sqnr_db=40, max_drop=1, is_budget=True)
    assert select(frontier, frontier.fastest, goal, QuantizeOptions(), run).best.measured == closest


def test_best_keeps_only_the_steps_that_win():
    """mse wins, more time wins by too little, and more positions lose."""
    frontier = many_steps()

    def sqnr_db(c):
        is_slower = c.solution is not frontier.fastest
        return math.fsum([30, 3 * (c.method == "mse"), 0.05 * is_slower, -c.thorough])

    selection = selected(frontier, FLOOR, sqnr_db, effort="best", method="average")
    assert selection.best.candidate == (frontier.fastest, "mse", False, False)
    steps = [(step.measured.sqnr_db, step.is_kept) for step in selection.steps]
    assert steps == [(30, True), (33, True), (33.05, False), (32, False)]
    assert 1.05 < selection.steps[2].candidate.solution.cost.time / 1e9 < 1.1


def test_a_model_that_is_raised_over_the_floor_keeps_the_refinement_of_effort_best():
    def sqnr_db(c):
        return c.thorough + (20 if c.solution.cost.time > 2e9 else 5)

    best = selected(many_steps(), FLOOR, sqnr_db, effort="best").best
    assert best.candidate.thorough and best.measured.sqnr_db == 21


def test_doubt_widens_the_floors_margin_and_not_a_budget():
    measured = Measurement(18, doubt_db=4)
    assert not meets(measured, Goal(min_sqnr_db=15, margin_db=1))
    assert meets(measured, Goal(min_sqnr_db=15, is_budget=True))


def with_errors(errors, **traits):
    return Measurement(decibels(sum(errors)), tuple(map(decibels, errors)), **traits)


@pytest.mark.parametrize(
    ("errors", "is_erratic", "verdict"),
    [
        pytest.param([9, 0.5], True, "UNSURE", id="few scores, of which one is better"),
        pytest.param([9, 2], True, "WORSE", id="few scores, all worse"),
        pytest.param([9, 0.5], False, "WORSE", id="one sample is far worse"),
        pytest.param([0.5, 0.5, 0.5, 100], False, "WORSE", id="one of many is broken"),
        pytest.param([1.1, 1.3, 2.3, 0.7], False, "UNSURE", id="a loss within the scatter"),
        pytest.param([1.1, 1.3, 2.3, 1.01], False, "WORSE", id="as scattered, but all worse"),
        pytest.param([1.2] * 7 + [0.99], False, "WORSE", id="a small but steady loss"),
        pytest.param([1.01, 1.01], False, "UNSURE", id="too small to matter"),
        pytest.param([0.9], False, "BETTER", id="a single sample"),
    ],
)
def test_a_difference_counts_only_beyond_chance(errors, is_erratic, verdict):
    a, b = with_errors(errors, has_few_values=is_erratic), with_errors(np.ones(len(errors)))
    mirrored = {"WORSE": "BETTER", "BETTER": "WORSE"}.get(verdict, verdict)
    assert (compare(a, b), compare(b, a)) == (Verdict[verdict], Verdict[mirrored])


@pytest.mark.parametrize(
    ("errors", "is_clear"), [([0.8] * 2, False), ([0.4] * 2, True), ([0.8] * 5, True)]
)
def test_a_small_win_on_a_few_samples_is_not_clear(errors, is_clear):
    assert is_clearly_better(with_errors(errors), with_errors(np.ones(len(errors)))) == is_clear


def test_a_broken_model_never_wins():
    broken, poor = Measurement(50, is_broken=True), with_errors([1])
    assert compare(broken, poor) is compare(broken, broken) is Verdict.WORSE
    assert compare(poor, broken) is Verdict.BETTER
