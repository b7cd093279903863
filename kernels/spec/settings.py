"""What an attention call is asked to do: the options, their checks, and the text that graphs store them as."""

import dataclasses
import json
import math
import numbers
from collections.abc import Callable
from typing import Any

from .precision import NATIVE, SPELLINGS
from .reasons import Reason, restored

FORMAT = 2  # of the stored text. Exported graphs hold it, so a change of its keys or their meaning needs a migration
MAX_TOKENS = 2**21
MAX_HEAD_SIZE = 256

Span = tuple[int, int]
Grid = tuple[int, int, int]
TiledSpan = tuple[int, Grid, Grid]  # first token, grid, tile shape


@dataclasses.dataclass(frozen=True)
class Options:
    """What a user may give, checked and with the preset's values filled in. docs/api.md describes each."""

    preset: str
    target_error: float | None = None
    keep: float | None = None
    min_tokens: int | None = None
    block_size: tuple[int, int] = (128, 128)
    precision: str | None = None
    protect: tuple[Span, ...] = ()
    references: tuple[Span, ...] = ()
    ref_keep: float | None = None
    sticky_from: int | None = None
    grid: Grid | None = None
    grid_start: int | None = None
    spans: tuple[TiledSpan, ...] = ()
    replay: bool | None = None  # False runs the methods' Python on every call
    deterministic: bool | None = None  # True takes the slower backward kernels, which use no atomics

    def options(self) -> dict[str, Any]:
        """Returns the keywords that parse to these options."""
        return {key: value for key in _RULES if (value := getattr(self, key)) not in (None, ())}


@dataclasses.dataclass(frozen=True)
class Settings(Options):
    """What the op is told: the options, and the marks that only the library sets."""

    trained: bool | None = None  # the selection is part of the model, so it holds in dense steps and layers too
    with_lse: bool | None = None  # the log-sum-exp is needed, which SDPA would not give for a dense step
    why_dense: Reason | None = None  # the call is in the op only for its log-sum-exp
    auxiliary: bool | None = None  # the exact remainder of another call, which neither steps nor records hear of
    reads_lse: bool | None = None  # a caller reads the log-sum-exp, so its error counts against the target
    trains: bool | None = None  # a gradient is expected

    def encode(self) -> str:
        """Writes out every value, so that a stored graph keeps its meaning if a preset's values change."""
        marks = {key: mark for key, mark in vars(self).items() if key not in _RULES and mark}
        marks |= {"why_dense": self.why_dense.stored()} if self.why_dense else {}
        return json.dumps({"format": FORMAT, "options": self.options(), "marks": marks}, separators=(",", ":"))


def read_stored(text: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the options and the marks in a text of any release's `encode`."""
    stored = json.loads(text)
    while stored.get("format") in _MIGRATIONS:
        stored = _MIGRATIONS[stored["format"]](stored)
    if (found := stored.get("format")) != FORMAT:
        raise ValueError(f"these settings have format {found}, and this sparse-compile reads up to {FORMAT}: upgrade")
    marks = stored["marks"]
    return stored["options"], marks | ({"why_dense": restored(marks["why_dense"])} if "why_dense" in marks else {})


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had options and marks in one list, and a reason as bare words. Two keys only chose a code path."""
    options = {key: value for key, value in stored.items() if key not in ("format", "inference", "replay")}
    marks = {key: options.pop(key) for key in ("trained", "with_lse", "auxiliary", "why_dense") if key in options}
    if "target_error" in options:  # with no `precision`, it ran in 16 bits on every card
        options.setdefault("precision", NATIVE.name)
    if "why_dense" in marks:
        words = marks["why_dense"]
        marks["why_dense"] = f"{'Short' if words.startswith(('short:', 'decoding:')) else 'Reason'}:{words}"
    return {"format": 2, "options": options, "marks": marks}


_MIGRATIONS = {1: _from_format_1}


def checked(key: str, value: Any) -> Any:
    """Returns one option's value in tuples and Python's own numbers, or raises a ValueError that names the key."""
    if key not in _RULES:
        raise ValueError(f"unknown option {key!r}; attention takes {', '.join(_RULES)}")
    holds, wanted = _RULES[key]
    value = _frozen(value)
    if value is not None and not holds(value):
        raise ValueError(f"option {key!r} must be {wanted}, not {value!r}")
    return value


def share_of(count: Any, share: float, round_up: bool = False) -> Any:
    """Returns `share` of an integer or an integer tensor, in integers: int(0.29 * 100) would be 28."""
    unit = 10**9
    return (count * round(share * unit) + (unit - 1 if round_up else 0)) // unit


def _frozen(value: Any) -> Any:
    if type(value) in (int, float):
        return value
    if isinstance(value, (list, tuple)):
        return tuple(_frozen(item) for item in value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):  # NumPy's too
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


def _is_share(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and 0 < value <= 1


def _are_counts(value: Any, length: int) -> bool:
    return isinstance(value, tuple) and len(value) == length and all(_is_count(item) for item in value)


def _is_block_size(value: Any) -> bool:
    return _are_counts(value, 2) and (set(value) <= {64, 128} or value == (128, 32))


def _is_grid(value: Any) -> bool:
    return _are_counts(value, 3) and min(value) > 0


def _are_spans(value: Any) -> bool:
    return isinstance(value, tuple) and all(_are_counts(span, 2) and span[0] <= span[1] for span in value)


def _are_tiled_spans(value: Any) -> bool:
    if not isinstance(value, tuple) or not value:
        return False
    end = 0
    for span in value:
        if not (isinstance(span, tuple) and len(span) == 3 and _is_count(span[0]) and span[0] >= end):
            return False
        if not (_is_grid(span[1]) and _is_grid(span[2]) and math.prod(span[2]) == 128):
            return False
        end = span[0] + math.prod(span[1])
    return True


_FLAG = (lambda value: isinstance(value, bool), "True or False")
_SHARE = (_is_share, "a number in (0, 1]")
_COUNT = (_is_count, "an integer from 0 up")
_SPANS = (_are_spans, "a list of (start, end) token spans with 0 <= start <= end")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "preset": (lambda value: isinstance(value, str), "a preset's name"),
    "target_error": _SHARE,
    "keep": _SHARE,
    "min_tokens": _COUNT,
    "block_size": (_is_block_size, "(query, key), each 64 or 128, or (128, 32)"),
    "precision": (lambda value: value in SPELLINGS, " or ".join(map(repr, SPELLINGS))),
    "protect": _SPANS,
    "references": _SPANS,
    "ref_keep": _SHARE,
    "sticky_from": _COUNT,
    "grid": (_is_grid, "(frames, height, width) in tokens"),
    "grid_start": _COUNT,
    "spans": (_are_tiled_spans, "a list of (start, grid, tile shape) in order, apart, with 128 tokens to a tile"),
    "replay": _FLAG,
    "deterministic": _FLAG,
}
