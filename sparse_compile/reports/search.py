"""Chooses the few settings that `tune` tries. It runs nothing itself.

Quality is in dB and falls about linearly with the logarithm of the target, so a secant finds the target in two or
three runs. Another precision, or some dense steps, each get one run to beat that.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

MOST_RUNS = 6
FIRST_TARGET, TARGETS = 0.08, (0.002, 0.5)  # beyond the last, the summaries cost more than the blocks that are kept
DB_PER_DECADE, SLOPES = 25.0, (10.0, 80.0)  # of the target: the testbed's, and the range that a measured one is held to
LONGEST_STRIDE = 0.7  # decades
WINDOW = 1.0  # dB above the aim, within which a looser target is not worth a run
LAST_CHANCE = 2.0  # dB that the last run adds, when none has met the aim
WORK_POWER = 1.3  # the work that is left falls as this power of the target
WORTH_A_CHANGE = 0.97  # of the time. A smaller gain may be noise


class Setting(NamedTuple):
    target: float
    dense_steps: int = 0
    precision: str | None = None


class Result(NamedTuple):
    setting: Setting
    quality: float  # in dB, of the worst sample
    seconds: float  # of attention
    work: float  # the share of attention's that was done


def search(run: Callable[[Setting], Result], aim: float, steps: int = 0, precision: str | None = None) -> Result:
    """Returns the fastest result that meets `aim`, or else the closest. With no `steps`, none is made dense.

    `precision` is the one to try against the default.
    """
    results: list[Result] = []

    def refine(like: Setting, until: int) -> None:
        while len(results) < (until if _fastest(results, aim) else MOST_RUNS):
            own = [x for x in results if x.setting[1:] == like[1:]]
            is_last_chance = len(results) == MOST_RUNS - 1 and not _fastest(results, aim)
            if (target := _next_target(own, aim + LAST_CHANCE * is_last_chance)) is None:
                return
            results.append(run(like._replace(target=target)))

    challengers = [lambda best: _in_precision(best, precision)] * bool(precision)
    challengers += [lambda best: _with_dense_steps(best, steps)] * (steps > 1)
    refine(Setting(FIRST_TARGET), until=MOST_RUNS - len(challengers) - 1)
    for challenger in challengers:
        if (best := _fastest(results, aim)) and len(results) < MOST_RUNS and (setting := challenger(best)):
            results.append(run(setting))
    if best := _fastest(results, aim):
        refine(best.setting, until=MOST_RUNS)
    return _fastest(results, aim) or max(results, key=lambda x: x.quality)


def _fastest(results: list[Result], aim: float) -> Result | None:
    """Among runs that differ only in the target, the loosest is the fastest whatever the clock says."""
    met = sorted((x for x in results if x.quality >= aim), key=lambda x: x.setting.target)
    loosest, best = {x.setting[1:]: x for x in met}, None
    for kind in dict.fromkeys(x.setting[1:] for x in results):
        if kind in loosest and (best is None or loosest[kind].seconds < WORTH_A_CHANGE * best.seconds):
            best = loosest[kind]
    return best


def _next_target(results: list[Result], aim: float) -> float | None:
    """Returns None where no other target is worth a run."""
    if not results:
        return FIRST_TARGET
    met = max((x for x in results if x.quality >= aim), key=_place, default=None)
    missed = min((x for x in results if not met or _place(x) > _place(met)), key=_place, default=None)
    if met and met.quality <= aim + WINDOW:
        return None
    wanted = aim + WINDOW / 2
    nearest = min(filter(None, (met, missed)), key=lambda x: abs(x.quality - wanted))
    slope = DB_PER_DECADE
    if others := sorted((x for x in results if x is not nearest), key=lambda x: abs(x.quality - wanted)):
        slope = _clamped((others[0].quality - nearest.quality) / (_place(nearest) - _place(others[0])), *SLOPES)
    place = _place(nearest) + _clamped((nearest.quality - wanted) / slope, -LONGEST_STRIDE, LONGEST_STRIDE)
    if met and missed and not _place(met) < place < _place(missed):
        place = (_place(met) + _place(missed)) / 2
    target = _rounded(10**place)
    return None if any(x.setting.target == target for x in results) else target


def _in_precision(best: Result, precision: str | None) -> Setting | None:
    """8 bits get a target that is a little lower, to leave room for the rounding."""
    target = best.setting.target * (0.95 if precision == "int8" else 1)
    return best.setting._replace(target=_rounded(target), precision=precision)


def _with_dense_steps(best: Result, steps: int) -> Setting | None:
    """Spends a third of the work on dense steps, and loosens the others until the whole is a tenth less."""
    count = max(1, round(steps * best.work / 3))
    left = (0.9 * best.work * steps - count) / (steps - count)  # the density that the other steps may have
    if left < best.work / 4 or best.setting.target >= TARGETS[1]:
        return None
    return best.setting._replace(
        target=_rounded(best.setting.target * (best.work / left) ** (1 / WORK_POWER)), dense_steps=count
    )


def _place(result: Result) -> float:
    return math.log10(result.setting.target)


def _rounded(target: float) -> float:
    return float(f"{_clamped(target, *TARGETS):.3g}")


def _clamped(value: float, low: float, high: float) -> float:
    return max(low, min(high, value))
