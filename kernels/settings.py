"""What an attention call is asked to do: the options, their checks, and the text that graphs store them as."""

import dataclasses
import functools
import json
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

FORMAT = 1  # of the stored text; exported graphs hold it, so old formats must keep loading
MAX_TOKENS = 2**21
MAX_HEAD_SIZE = 256
BREAK_EVEN_TOKENS = {"cpu": 4096, "cuda": 16384}  # docs/benchmarks.md has the measurement
DEFAULT_TARGET_ERROR = 0.05

PRESETS: dict[str, dict[str, Any]] = {
    "auto": {"block_size": (128, 128)},
    "sla": {"block_size": (128, 64), "keep": 0.1},
    "h3": {"block_size": (64, 64), "keep": 0.1},
    "vsa": {"block_size": (64, 64), "keep": 0.125},
    "veda": {"block_size": (128, 128), "keep": 0.125},
}
TILED_PRESETS = ("vsa", "veda")

Span = tuple[int, int]
Grid = tuple[int, int, int]
TiledSpan = tuple[int, Grid, Grid]  # first token, grid, tile shape


@dataclasses.dataclass(frozen=True)
class Settings:
    """Checked options, with the preset's values filled in. docs/api.md describes each."""

    preset: str = "auto"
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

    def shortest(self, device_type: str) -> int:
        """Attention with fewer queries or keys than this stays dense."""
        return BREAK_EVEN_TOKENS.get(device_type, 0) if self.min_tokens is None else self.min_tokens

    def encode(self) -> str:
        """Every value is written out, so a stored graph keeps its meaning if a preset's values change."""
        given = {key: value for key, value in vars(self).items() if value not in (None, ())}
        return json.dumps({"format": FORMAT, **given}, separators=(",", ":"))


@functools.lru_cache(maxsize=256)
def decode(text: str) -> Settings:
    options = json.loads(text)
    if (found := options.pop("format", None)) != FORMAT:
        raise ValueError(f"these settings have format {found}, and this sparse-compile reads format {FORMAT}: upgrade")
    return parse(options)


def parse(options: Mapping[str, Any]) -> Settings:
    """Check a user's options. None stands for the default."""
    for key in options:
        if key not in _RULES:
            raise ValueError(f"unknown option {key!r}; attention takes {', '.join(_RULES)}")
    given = {key: checked(key, value) for key, value in options.items() if value is not None}
    preset = given.get("preset", "auto")
    for key, presets in _ONLY_FOR.items():
        if key in given and preset not in presets:
            raise ValueError(f"option {key!r} needs preset {' or '.join(map(repr, presets))}, not {preset!r}")
    for first, second in (("keep", "target_error"), ("grid", "spans"), ("grid_start", "spans")):
        if first in given and second in given:
            raise ValueError(f"give option {first!r} or {second!r}, not both")
    values = PRESETS[preset] | given
    if preset in TILED_PRESETS and values["block_size"] != PRESETS[preset]["block_size"]:
        raise ValueError(f"option 'block_size' must be {PRESETS[preset]['block_size']}, the tile of preset {preset!r}")
    if "keep" not in values:
        values.setdefault("target_error", DEFAULT_TARGET_ERROR)
    return Settings(**values)


def checked(key: str, value: Any) -> Any:
    """One option's value, in tuples and Python's own numbers, or a ValueError that names the key."""
    holds, wanted = _RULES[key]
    value = _frozen(value)
    if not holds(value):
        raise ValueError(f"option {key!r} must be {wanted}, not {value!r}")
    return value


def share_of(count: Any, share: float, round_up: bool = False) -> Any:
    """`share` of an integer or an integer tensor, in integers: int(0.29 * 100) would be 28."""
    unit = 10**9
    return (count * round(share * unit) + (unit - 1 if round_up else 0)) // unit


def _frozen(value: Any) -> Any:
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


_SHARE = (_is_share, "a number in (0, 1]")
_COUNT = (_is_count, "an integer from 0 up")
_SPANS = (_are_spans, "a list of (start, end) token spans with 0 <= start <= end")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "preset": (lambda value: value in tuple(PRESETS), f"one of {', '.join(map(repr, PRESETS))}"),
    "target_error": _SHARE,
    "keep": _SHARE,
    "min_tokens": _COUNT,
    "block_size": (lambda value: _are_counts(value, 2) and set(value) <= {64, 128}, "(query, key), each 64 or 128"),
    "precision": (lambda value: value in (None, "int8"), "'int8' or None"),
    "protect": _SPANS,
    "references": _SPANS,
    "ref_keep": _SHARE,
    "sticky_from": _COUNT,
    "grid": (_is_grid, "(frames, height, width) in tokens"),
    "grid_start": _COUNT,
    "spans": (_are_tiled_spans, "a list of (start, grid, tile shape) in order, apart, with 128 tokens to a tile"),
}
_ONLY_FOR = {
    "target_error": ("auto",),
    "references": ("h3",),
    "ref_keep": ("h3", "veda"),
    "sticky_from": ("h3",),
    "grid": TILED_PRESETS,
    "grid_start": TILED_PRESETS,
    "spans": ("veda",),
}
