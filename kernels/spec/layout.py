"""Where the video, the text and the audio are in a sequence."""

from typing import NamedTuple

from .settings import Grid, Span


class Layout(NamedTuple):
    tokens: int
    grid_start: int
    grid: Grid | None  # None where only the spans are known
    protect: tuple[Span, ...] = ()  # text and audio
    references: tuple[Span, ...] = ()  # images and clips that condition the video
