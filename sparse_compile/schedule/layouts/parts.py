"""A sequence as a list of parts, and the layout that follows for an attention call."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.kernels.spec.settings import Span

MOST_UNSEEN_TEXT = 2048  # tokens beyond those that the inputs show. More would be a misread grid, and all run dense


class Part(NamedTuple):
    kind: str  # "text" for all that stays exact, "reference" or "video"
    sizes: tuple[int, ...]  # a count of tokens, or the grid
    is_open: bool = False  # the count is an estimate, and the length of a call has the last word

    @property
    def tokens(self) -> int:
        return math.prod(self.sizes)


def text(tokens: int, is_open: bool = False) -> Part:
    return Part("text", (tokens,), is_open)


def reference(tokens: int, is_open: bool = False) -> Part:
    return Part("reference", (tokens,), is_open)


def video(*sizes: int) -> Part:
    """A grid, or a count of tokens that are on none."""
    return Part("video", tuple(map(int, sizes)))


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """The sequence of one run of a model. At most one part is open, and at most one has a grid."""

    parts: Sequence[Part]
    is_given: bool = False  # by a user, for calls of exactly this length

    def expected(self) -> Layout:
        """For the model's main attention, as far as the inputs tell its length."""
        return _layout(self.parts)

    def layout(self, tokens: int) -> Layout | None:
        """For a call with this many keys. None if they cannot be this sequence."""
        extra = tokens - sum(part.tokens for part in self.parts)
        if not extra or self.is_given:
            return None if extra else self.expected()
        for kinds in (("video",), ("video", "reference")):  # a refiner, or a second attention without the text
            pictures = [part for part in self.parts if part.kind in kinds]
            if tokens == sum(part.tokens for part in pictures):
                return _layout(pictures)
        for index, part in enumerate(self.parts):
            if part.is_open and part.tokens + extra >= 0 and (part.kind != "text" or extra <= MOST_UNSEEN_TEXT):
                return _layout([*self.parts[:index], Part(part.kind, (part.tokens + extra,)), *self.parts[index + 1 :]])
        if 0 < extra <= min(MOST_UNSEEN_TEXT, tokens // 4) and all(part.kind != "text" for part in self.parts):
            return _layout([text(extra), video(tokens - 2 * extra), text(extra)])  # they could be at either end
        return None


def given(parts: Any) -> Arrangement:
    """From what a user's `layout` returned."""
    try:
        found = [(kind, tuple(map(operator.index, x if isinstance(x, Sequence) else [x]))) for kind, x in parts]
    except (TypeError, ValueError):
        found = []
    counts = [kind in ("text", "audio", "reference", "video") and len(x) == 1 and x[0] >= 0 for kind, x in found]
    grids = [kind == "video" and len(x) in (2, 3) and min(x) > 0 for kind, x in found]
    if not found or sum(grids) > 1 or sum(counts) + sum(grids) < len(found):
        raise ValueError(
            "'layout' must return a list of (kind, tokens), each kind being 'text', 'audio', 'reference' or 'video', "
            f"where one video may have (frames, height, width) for its tokens, not {parts!r}"
        )
    return Arrangement([Part("text" if kind == "audio" else kind, sizes) for kind, sizes in found], is_given=True)


def _layout(parts: Sequence[Part]) -> Layout:
    spans: dict[str, list[Span]] = {"text": [], "reference": [], "video": []}
    end, grid_start, grid = 0, 0, None
    for part in parts:
        start, end, own = end, end + part.tokens, spans[part.kind]
        if len(part.sizes) > 1 and part.tokens:
            *_, frames, height, width = 1, *part.sizes
            grid_start, grid = start, (frames, height, width)
        if own and own[-1][1] == start:
            start = own.pop()[0]
        if end > start:
            own.append((start, end))
    return Layout(end, grid_start, grid, tuple(spans["text"]), tuple(spans["reference"]))
