"""`tune`: runs a model or a pipeline with the settings that the search asks for, and makes a profile of the best."""

import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any

import torch

from sparse_compile.idle import NothingRewrittenWarning
from sparse_compile.kernels import private
from sparse_compile.kernels.methods import method_of, parse
from sparse_compile.kernels.runtime import context, dispatch
from sparse_compile.kernels.runtime.calls import reasons
from sparse_compile.kernels.runtime.observers import Detail, Log
from sparse_compile.kernels.spec.reasons import Baseline
from sparse_compile.options import parse_options, plain
from sparse_compile.profiles import TARGETS, Profile, count_parameters, quality_text, warn, with_profile
from sparse_compile.reports.results import Run
from sparse_compile.reports.search import MOST_RUNS, Result, Setting, search
from sparse_compile.reports.subjects import Model, Pipeline, decibels
from sparse_compile.reports.sweeps import Progress
from sparse_compile.reports.ways import enabled
from sparse_compile.switch import is_pipeline, models_of

LIMIT = 150.0  # dB, for an output that is the same as dense. One with a NaN gets the negative
KEEP_TIMES_TARGET = 0.02  # a preset's `keep` is searched as this over the target
ALL_DENSE = {"exclude": ["*"]}


def tune(
    model: Callable[..., Any], *, psnr: float | None = None, error: float | None = None, **options: Any
) -> Callable[..., Profile]:
    """Returns a function that takes the model's inputs, and finds the fastest options that keep a given quality.

    It runs twice densely, and then at most six times. It chooses the target, the dense steps and the precision, and
    leaves a margin for other inputs. The model is left as it was.

    Args:
        model: A diffusers pipeline, a module or a function.
        psnr: For a pipeline, the least PSNR in dB against its dense frames, on the worst sample of the batch.
        error: For a model, the greatest relative L2 error of its outputs, likewise.
        **options: Those of `enable`, such as `min_tokens`. A given `dense_steps` or `precision` is kept.

    Example:
        >>> profile = sc.tune(pipe, psnr=35)(prompt, num_inference_steps=20)
        >>> profile.save("wan.json")
        >>> sc.enable(pipe, profile="wan.json")
    """
    private.require("reports")
    if not callable(model):
        raise TypeError(f"tune needs a diffusers pipeline, a module or a function, not a {type(model).__name__}")
    goal, fixed = _checked_goal(model, *plain((psnr, error))), _fixed_options(model, plain(options))

    def run(*args: Any, **kwargs: Any) -> Profile:
        subject = (Pipeline if is_pipeline(model) else Model)(private.unwrapped(model), args, kwargs)
        progress = Progress("tune", 2 + MOST_RUNS)
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", NothingRewrittenWarning)  # the profile gives the reason
            profile = _Tuning(subject, goal, fixed, progress).profile()
        progress.finish()
        for note in profile.notes:
            warn(note)
        return profile

    return run


class _Tuning:
    """One search. It starts with two dense runs: ours over every block, which also warms up, and the model's."""

    def __init__(self, subject: Pipeline | Model, goal: float, fixed: dict[str, Any], progress: Progress) -> None:
        self.subject, self.goal, self.fixed, self.progress = subject, goal, fixed, progress
        self.runs: dict[Setting, Run] = {}
        self.has_target = "target_error" in method_of(parse({"preset": fixed.get("preset")})).own_options
        with context.updated(override=subject.second_kernel()):
            ours = self._run("every block", fixed | self._no_dense_steps())
        progress.advance()
        with context.updated(override=context.all_dense):
            self.dense = self._run("dense", None)
        if any(isinstance(call.reason, Baseline) for call in self.dense.calls):
            raise ValueError(
                "this model has sparse attention of its own, which no profile reaches: sweep it with compare"
            )
        self.calls, self.measure = ours.log.all_calls, subject.measure(self.dense.output)
        self.steps = max((call.step + 1 for call in ours.calls if call.step is not None), default=0)
        qualities = subject.qualities(ours.output, self.dense.output)
        self.floor, self.margin = _worst(qualities), subject.margin(len(qualities), self.dense.output)
        if self.floor == -LIMIT:
            raise ValueError("the dense output has a NaN, or is constant, so no quality can be measured against it")
        progress.advance(f"two dense kernels: {self._text(self.floor)}")

    def profile(self) -> Profile:
        wanted = decibels(self.goal) if self.measure == "error" else self.goal
        if not any(call.sparse for call in self.calls):
            found = reasons([call for call in self.calls if not call.is_short] or self.calls)
            why = found[0][0].with_remedy() if found else "no attention was found"
            return self._dense_profile(f"Sparsity gains nothing, since all attention stays dense: {why}")
        if wanted >= self.floor:
            floor = self._text(self.floor) if self.floor < LIMIT else "which is at best float32's rounding"
            why = f"The goal is above what two dense kernels agree to, {floor}"
            return self._dense_profile(f"{why}, so this profile leaves attention dense. Ask for less")
        aim = min(wanted + self.margin, (wanted + self.floor) / 2)
        steps = 0 if "dense_steps" in self.fixed else self.steps
        other = None if "precision" in self.fixed else _other_precision(self.subject.trial.gpu, self.has_target)
        best = search(self._try, aim, steps, other)
        if best.quality < wanted:
            why = f"No setting met the goal: the closest had {self._text(best.quality)}"
            return self._dense_profile(f"{why}, so this profile leaves attention dense. Ask for less")
        run, notes = self.runs[best.setting], []
        if best.quality < wanted + self.margin:
            notes.append("The goal was met with less than the usual margin, so other inputs may miss it")
        if run.seconds >= self.dense.seconds:
            where = self.subject.trial.device_name()
            notes.append(
                f"Sparsity gains nothing at this goal and size on {where}. Leave the model dense, or ask for less"
            )
        return self._profile(self._options(best.setting), best.quality, 1 - best.work, run.seconds, notes)

    def _try(self, setting: Setting) -> Result:
        options = self._options(setting)
        run = self.runs[setting] = self._run("", options)
        quality, gain = _worst(self.subject.qualities(run.output, self.dense.output)), run.log.gain()
        run.output, attention = None, gain.dense_seconds - gain.seconds_saved
        if isinstance(self.subject, Pipeline):
            run.seconds -= gain.compile_seconds
        chosen = ", ".join(f"{key} {x}" for key, x in options.items() if key not in self.fixed and x)
        self.progress.advance(f"{chosen}: {self._text(quality)}, {gain.skipped:.0%} skipped")
        return Result(setting, quality, run.seconds if math.isnan(attention) else attention, 1 - gain.skipped)

    def _run(self, label: str, options: dict[str, Any] | None) -> Run:
        seconds, output = self.subject.run(options, log := Log(Detail.DENSITY, self.subject.measures_every))
        return Run(label, seconds, log, output=output)

    def _options(self, setting: Setting) -> dict[str, Any]:
        keep = min(1.0, float(f"{KEEP_TIMES_TARGET / setting.target:.3g}"))
        chosen: dict[str, Any] = {"target_error": setting.target} if self.has_target else {"keep": keep}
        chosen |= dict.fromkeys(self._no_dense_steps(), setting.dense_steps)
        return chosen | ({"precision": setting.precision} if setting.precision else {}) | self.fixed

    def _no_dense_steps(self) -> dict[str, int]:
        return {"dense_steps": 0} if isinstance(self.subject, Pipeline) and "dense_steps" not in self.fixed else {}

    def _dense_profile(self, note: str) -> Profile:
        return self._profile(self.fixed | plain(ALL_DENSE), LIMIT, 0.0, self.dense.seconds, [note])

    def _profile(
        self, options: dict[str, Any], quality: float, skipped: float, seconds: float, notes: list[str]
    ) -> Profile:
        model = next(iter(models_of(self.subject.model)), None)
        return Profile(
            options,
            model="" if model is None else type(model).__name__,
            parameters=0 if model is None else count_parameters(model),
            tokens=sorted({call.work.keys for call in self.calls if call.sparse and call.work}),
            steps=self.steps or None,
            device=self.subject.trial.device_name(),
            measure=self.measure,
            goal=self.goal,
            reached=self._value(quality),
            floor=self._value(self.floor),
            skipped=round(skipped, 4),
            seconds=float(f"{seconds:.4g}"),
            dense_seconds=float(f"{self.dense.seconds:.4g}"),
            notes=notes,
        )

    def _value(self, quality: float) -> float | None:
        return (
            None if quality == LIMIT else float(f"{10 ** (-quality / 20) if self.measure == 'error' else quality:.5g}")
        )

    def _text(self, quality: float) -> str:
        return quality_text(self.measure, self._value(quality))


def _checked_goal(model: Any, psnr: Any, error: Any) -> float:
    key, goal, other = ("psnr", psnr, error) if is_pipeline(model) else ("error", error, psnr)
    if goal is None or other is not None:
        raise ValueError("tune needs one goal: 'psnr' for a diffusers pipeline, or 'error' for a module or a function")
    if isinstance(goal, bool) or not isinstance(goal, numbers.Real) or not 0 < float(goal) < math.inf:
        raise ValueError(f"{key!r} must be a number above 0, not {goal!r}")
    return float(goal)


def _fixed_options(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Returns what every run shares, once it is checked. Of a profile, that is all that tuning does not choose."""
    if taken := [key for key in TARGETS if given.get(key) is not None]:
        raise ValueError(f"tune chooses {taken[0]!r} itself. To try a value of your own, use compare")
    merged, _ = with_profile(given, is_pipeline(model))
    chosen = [*TARGETS, *({"dense_steps", "precision"} - set(given))]
    chosen += ["exclude"] * ("exclude" not in given and merged.get("exclude") == ALL_DENSE["exclude"])
    fixed = {key: x for key, x in merged.items() if key not in chosen}
    if models_of(model):
        with enabled(model, fixed):
            return fixed
    parse_options(fixed)
    return fixed


def _other_precision(gpu: torch.device | None, has_target: bool) -> str | None:
    """Names the one that is not the default. On Hopper the softmax is the limit, and the CPU only imitates 8 bits."""
    if gpu is None or torch.cuda.get_device_capability(gpu)[0] == 9:
        return None
    with torch.cuda.device(gpu):
        is_8_bits = has_target and dispatch.card_for(torch.empty(0, device=gpu)).speed_up > 1
    return "native" if is_8_bits else "int8"


def _worst(qualities: list[float]) -> float:
    return min(-LIMIT if math.isnan(x) else max(-LIMIT, min(LIMIT, x)) for x in qualities)
