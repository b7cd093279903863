"""Where the video, the text and the audio are in a sequence."""

from typing import NamedTuple

from .settings import Grid, Span


class Layout(NamedTuple):
    tokens: int
    grid_start: int
    grid: Grid | None  # None where only the spans are known
    protect: tuple[Span, ...] = ()  # text and audio
    references: tuple[Span, ...] = ()  # images and clips that condition the video

    def op_grid(self, tokens: int) -> tuple[int, ...]:
        """Returns the grid as the op takes it, for a call with this many tokens: start, frames, height and width."""
        return (self.grid_start, *self.grid) if self.grid and tokens == self.tokens else ()
