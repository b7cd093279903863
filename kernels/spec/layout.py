"""Where the video, the text and the audio are in a sequence."""

from typing import NamedTuple

from .settings import Grid, Span


class UnusedLayoutWarning(UserWarning):
    """A `layout` or a `grid` that the user gave does not fit the attention."""


class Layout(NamedTuple):
    tokens: int
    grid_start: int
    grid: Grid | None  # None where only the spans are known
    protect: tuple[Span, ...] = ()  # text and audio
    references: tuple[Span, ...] = ()  # images and clips that condition the video

    def op_grid(self, tokens: int) -> tuple[int, ...]:
        """Returns the grid as the op takes it, for a call with this many tokens: start, frames, height and width."""
        return (self.grid_start, *self.grid) if self.grid and tokens == self.tokens else ()

    def describe(self) -> str:
        """Reads as "grid 5 x 12 x 18 from token 24, exact tokens 0-24"."""
        facts = [f"grid {' x '.join(map(str, self.grid))} from token {self.grid_start}" if self.grid else "no grid"]
        for name, spans in (("exact tokens", self.protect), ("references", self.references)):
            facts += [f"{name} {' and '.join(f'{start}-{end}' for start, end in spans)}"] if spans else []
        return ", ".join(facts) if self.grid or facts[1:] else "none was found, so there is no grid and no exact text"
