"""The search of `sc.tune`, on made-up models whose best setting is known."""

import math
import random

import pytest

from sparse_compile.reports.search import MOST_RUNS, TARGETS, Result, search

STEPS = 20


class Curve:
    """Quality falls with the target. A dense step adds `step_db` once, and INT8 changes the time and the quality."""

    def __init__(self, at_a_tenth=38.0, slope=25.0, bend=0.0, step_db=0.0, int8_time=1.0, int8_db=0.0):
        vars(self).update(locals(), runs=[])

    def __call__(self, setting):
        decades, is_int8 = math.log10(setting.target / 0.1), setting.precision == "int8"
        quality = self.at_a_tenth - self.slope * decades - self.bend * decades**2
        quality += self.step_db * bool(setting.dense_steps) - self.int8_db * is_int8
        density, dense = min(1, 0.2 * (setting.target / 0.1) ** -1.3), setting.dense_steps / STEPS
        seconds = dense + (1 - dense) * density * (self.int8_time if is_int8 else 1)
        self.runs.append(Result(setting, quality, seconds, dense + (1 - dense) * density))
        return self.runs[-1]


@pytest.mark.parametrize("seed", range(50))
def test_it_ends_just_above_the_aim_within_six_runs(seed):
    draw = random.Random(seed)
    curve = Curve(
        draw.uniform(22, 45), draw.uniform(15, 40), draw.uniform(-3, 3), draw.uniform(0, 8), 0.6, draw.random()
    )
    aim = curve.at_a_tenth - curve.slope * draw.uniform(-0.9, 0.5)
    best = search(curve, aim, STEPS * draw.randint(0, 1), "int8" if draw.random() < 0.5 else None)
    assert len(curve.runs) <= MOST_RUNS and len({run.setting for run in curve.runs}) == len(curve.runs)
    assert aim <= best.quality and best.seconds <= min(run.seconds for run in curve.runs if run.quality >= aim) / 0.97
    assert best.quality <= aim + 2.5 or best.setting.dense_steps or best.setting.target == TARGETS[1]


@pytest.mark.parametrize(
    ("curve", "kind"),
    [
        (Curve(), (0, None)),
        (Curve(step_db=9), (1, None)),
        (Curve(int8_time=0.5), (0, "int8")),
        (Curve(int8_time=0.5, int8_db=6), (0, None)),
    ],
)
def test_dense_steps_and_int8_are_chosen_only_where_they_win(curve, kind):
    assert search(curve, 38, STEPS, "int8").setting[1:] == kind


def test_an_aim_out_of_reach_gives_the_closest_and_an_easy_one_the_loosest():
    assert search(Curve(), 140).setting.target == TARGETS[0]
    assert search(curve := Curve(), 1).setting.target == TARGETS[1] and len(curve.runs) <= 3


def test_where_8_bits_are_the_default_16_get_a_run():
    assert search(curve := Curve(), 38, precision="native").setting.precision is None  # they are no faster here
    assert [run.setting.precision for run in curve.runs].count("native") == 1
