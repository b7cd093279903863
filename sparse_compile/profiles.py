"""A profile: the options that `tune` found, what they were tuned on, and the file that holds them."""

import contextlib
import copy
import dataclasses
import functools
import json
import os
import pathlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.runtime import context, timing
from sparse_compile.kernels.runtime.calls import LITTLE_SKIPPED, Call, measured_headline
from sparse_compile.kernels.runtime.observers import Observer
from sparse_compile.kernels.spec.tables import format_table

FORMAT = 1  # a change of the keys or of their meaning needs a new number, and a migration
MOST_BYTES = 10**6
SIMILAR = 1.2  # sizes within this factor are the same: a longer prompt or a LoRA makes no other model

TARGETS = ("target_error", "keep")  # they exclude each other
OF_STEPS = ("dense_steps", "dense_last_steps", "refresh_steps")
OF_MODULES = ("include", "exclude", "dense_layers")


class ProfileWarning(UserWarning):
    """Tuning did not get what it was asked for, or a profile is used where it was not tuned."""


@dataclasses.dataclass(frozen=True)
class Profile:
    """Options that meet a goal of quality, with what was measured. `tune` makes it, and it prints as a table.

    Example:
        >>> sc.enable(pipe, profile=sc.Profile.load("wan.json"))  # or profile="wan.json"
    """

    options: dict[str, Any]
    model: str = ""  # its class
    parameters: int = 0
    tokens: list[int] = dataclasses.field(default_factory=list)  # the numbers of keys of its long attention
    steps: int | None = None
    device: str = ""
    measure: str = ""  # "PSNR", "latent PSNR" or "error": what the next three are
    goal: float | None = None
    reached: float | None = None  # on the worst sample. None is the same output as dense
    floor: float | None = None  # what two dense kernels agree to, likewise
    skipped: float | None = None  # the share of attention's work
    seconds: float | None = None  # of the whole call
    dense_seconds: float | None = None
    notes: list[str] = dataclasses.field(default_factory=list)  # what tuning could not do

    @property
    def speedup(self) -> float:
        return self.dense_seconds / self.seconds if self.dense_seconds and self.seconds else 1.0

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as JSON, which every later release reads."""
        text = json.dumps({"format": FORMAT, **vars(self)}, indent=2, default=_as_list) + "\n"
        _parsed(text.encode())  # so no file is written that would not load
        pathlib.Path(path).expanduser().write_text(text, encoding="utf-8")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Profile":
        """Reads a file that `save` wrote, or raises a ValueError that says what is wrong with it."""
        try:
            with open(os.path.expanduser(path), "rb") as file:
                return _parsed(file.read(MOST_BYTES + 1))
        except OSError as error:
            raise ValueError(f"cannot read the profile '{os.fspath(path)}': {error.strerror}") from error
        except ValueError as error:
            raise ValueError(f"cannot use the profile '{os.fspath(path)}': {error}") from None

    def __str__(self) -> str:
        size = " and ".join(f"{count:,}" for count in self.tokens)
        facts = {
            "model": self.model and _model_text(self.model, self.parameters),
            "size": size and f"{size} tokens{f', {self.steps} steps' if self.steps else ''}",
            "device": self.device,
        }
        if self.measure:
            qualities = {"goal": self.goal, "worst sample": self.reached, "two dense kernels": self.floor}
            facts |= {name: quality_text(self.measure, x) for name, x in qualities.items()}
        rows = [(key, repr(x)) for key, x in self.options.items()] + [row for row in facts.items() if row[1]]
        opening = [f"{note}." for note in self.notes]
        if self.seconds and self.dense_seconds and self.skipped:
            advice = "Ask for less quality to gain more." * (self.skipped < LITTLE_SKIPPED)
            opening = [measured_headline(self.skipped, self.seconds, self.dense_seconds), *(opening or [advice])]
        return "\n".join([*filter(None, opening), format_table(("profile", "value"), rows)])

    def warn_if_unfit(self, models: list[nn.Module]) -> None:
        for note in self.notes:
            warn(f"when this profile was tuned: {note}")
        others = [(type(x).__name__, count_parameters(x)) for x in models]
        if self.model and others and not any(map(self._is_of, others)):
            tuned = _model_text(self.model, self.parameters)
            warn(f"this profile was tuned on {tuned}, and not on {_model_text(*others[0])}. {_AGAIN}")

    def _is_of(self, model: tuple[str, int]) -> bool:
        return model[0] == self.model and _is_similar(model[1], self.parameters)


_AGAIN = "Its quality may not hold: run sparse_compile.tune again"


class SizeWatch(Observer):
    """Warns once for each length of sparse attention that a profile was not tuned on."""

    def __init__(self, profile: Profile) -> None:
        self.tuned, self.seen = profile.tokens, list(profile.tokens)

    def add(self, call: Call, figures: Tensor | None = None) -> None:
        if call.sparse and self.tuned and (stopwatch := timing.running()):
            if not any(_is_similar(stopwatch.work.keys, count) for count in self.seen):
                self.seen.append(keys := stopwatch.work.keys)
                tuned = " and ".join(f"{count:,}" for count in self.tuned)
                warn(f"this profile was tuned on {tuned} tokens, and attention here has {keys:,}. {_AGAIN}")

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Watches a compiled graph."""

        @functools.wraps(function)
        def run(*args: Any) -> Any:
            with context.observed_by(self):
                return function(*args)

        return run

    def inside(self, host: Callable[..., Any]) -> Callable[..., Any]:
        """Watches the runs of an enabled model, whose blocks `host` makes."""

        @contextlib.contextmanager
        def block(*run: Any) -> Iterator[None]:
            with context.observed_by(self), host(*run):
                yield

        return block


def with_profile(options: Mapping[str, Any], has_steps: bool) -> tuple[dict[str, Any], Profile | None]:
    """Returns the profile's options under those that were given beside it, and the profile."""
    given = dict(options)
    if (profile := as_profile(given.pop("profile", None))) is None:
        return given, None
    own = dict(profile.options)
    is_other_method = given.get("preset") not in (None, parse({"preset": own.get("preset")}).preset)
    if is_other_method or any(given.get(key) is not None for key in TARGETS):
        own = {key: x for key, x in own.items() if key not in TARGETS}
    if not has_steps and (left := [key for key in OF_STEPS if own.pop(key, None) is not None]):
        advice = "Give the profile to enable or compile_pipeline with the pipeline"
        warn(f"this profile is of a pipeline, and here no step is known, so {left[0]!r} has no effect. {advice}")
    return own | given, profile


def as_profile(given: Any) -> Profile | None:
    """Returns a profile that later changes to the given one, or to its file, leave alone."""
    if given is None or isinstance(given, Profile):
        return copy.deepcopy(given)
    if not isinstance(given, (str, os.PathLike)):
        raise ValueError(f"option 'profile' must be a path or what sparse_compile.tune returned, not {given!r}")
    return Profile.load(given)


def count_parameters(model: nn.Module) -> int:
    return sum(x.numel() for x in model.parameters() if not nn.parameter.is_lazy(x))


def quality_text(measure: str, value: float | None) -> str:
    if value is None:
        return "the same as dense"
    return f"error {value:.3g}" if measure == "error" else f"{measure} {value:.1f} dB"


def warn(message: str) -> None:
    warnings.warn(f"sparse_attn: {message}.", ProfileWarning, stacklevel=3)


def _model_text(name: str, parameters: int) -> str:
    return f"{name} with {parameters:,} parameters"


def _is_similar(a: int, b: int) -> bool:
    return max(a, b) <= SIMILAR * min(a, b)


def _as_list(value: Any) -> list[Any]:
    if not isinstance(value, (set, frozenset, range)):
        raise ValueError(f"a profile's file cannot hold {value!r}: take it out of `options`, and give it beside")
    return sorted(value)


def _parsed(content: bytes) -> Profile:
    if len(content) > MOST_BYTES:
        raise ValueError("it is over 1 MB, and a profile is under 1 kB")
    try:
        stored = json.loads(content, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is damaged, or not JSON ({error})") from None
    if not isinstance(stored, dict) or type(found := stored.pop("format", None)) is not int or "options" not in stored:
        raise ValueError("it needs the keys 'format', a whole number, and 'options'")
    if found != FORMAT:
        advice = ": it is newer, so upgrade" if found > FORMAT else ""
        raise ValueError(f"it has format {found}, and this version of sparse-compile reads {FORMAT}{advice}")
    for key, value in stored.items():
        if key not in _RULES:
            raise ValueError(f"unknown key {key!r}; a profile has format, {', '.join(_RULES)}")
        if not _RULES[key][0](value):
            raise ValueError(f"{key!r} must be {_RULES[key][1]}, not {value!r}")
    # This also refuses Inductor's options, with which a file from a stranger could name a program to run.
    parse({key: x for key, x in stored["options"].items() if key not in (*OF_STEPS, *OF_MODULES)})
    return Profile(**stored)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has the key {key!r} twice")
        found[key] = value
    return found


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


_TEXT = (lambda x: isinstance(x, str), "text")
_NUMBER = (lambda x: x is None or (type(x) in (int, float) and abs(x) < 1e18), "a finite number or null")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "options": (lambda x: isinstance(x, dict), "an object"),
    **dict.fromkeys(("model", "device", "measure"), _TEXT),
    "parameters": (_is_count, "a count"),
    "tokens": (lambda x: isinstance(x, list) and all(map(_is_count, x)), "a list of counts"),
    "steps": (lambda x: x is None or _is_count(x), "a count or null"),
    **dict.fromkeys(("goal", "reached", "floor", "skipped", "seconds", "dense_seconds"), _NUMBER),
    "notes": (lambda x: isinstance(x, list) and all(isinstance(note, str) for note in x), "a list of texts"),
}
