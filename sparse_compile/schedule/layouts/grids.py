"""The grid of a video or an image, from its latent's shape or from its tokens' positions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_compile.kernels.spec.pattern import cdiv
from sparse_compile.kernels.spec.settings import Grid
from sparse_compile.schedule.layouts.parts import Part, reference, text, video

_SPATIAL, _TEMPORAL = ("patch_size", "patch_spatial", "patch"), ("patch_size_t", "patch_temporal")


def patch_size(owner: Any) -> Grid | None:
    """Of a model or its config, in frames, rows and columns. None if it does not cut patches, as a UNet does not."""
    size = next((getattr(owner, name) or 1 for name in _SPATIAL if hasattr(owner, name)), None)
    frames = next((getattr(owner, name) or 1 for name in _TEMPORAL if hasattr(owner, name)), 1)
    sizes = (size, size) if isinstance(size, int) else size
    if not isinstance(sizes, Sequence) or len(sizes) not in (2, 3) or not all(isinstance(x, int) for x in sizes):
        return None
    return sizes[0] if len(sizes) == 3 else frames, sizes[-2], sizes[-1]


def patches(sizes: Sequence[int], patch: Sequence[int], pads: bool = False) -> Grid:
    """`sizes` are a latent's frames, height and width, or an image's two. A model `pads` to whole patches, or crops."""
    sizes = (patch[0], *sizes)[-3:]
    frames, height, width = (cdiv(size, step) if pads else size // step for size, step in zip(sizes, patch))
    return frames, height, width


def from_rotary(table: Tensor) -> Grid | None:
    """From a rotary embedding's sines, (tokens, channels). None if they show no rows, or fill no grid.

    Each channel follows one axis, so it first changes after one token, after one row or after one frame.
    """
    changes = (table != table[:1]).byte().argmax(0).cpu()
    steps, counts = changes[changes > 0].unique(return_counts=True)
    axes = steps[6 * counts >= counts.sum()].tolist()  # a few slow channels change late, by rounding
    if len(axes) not in (2, 3) or axes[0] != 1:
        return None
    width, area = [*axes, len(table)][1:3]
    return None if area % width or len(table) % area else (len(table) // area, area // width, width)


class Clip(NamedTuple):
    """Frames that are alike and go forward in time."""

    start: int
    end: int
    time: float  # of the first frame
    grid: Grid | None  # None if the tokens do not fill one


def clips(positions: Tensor, has_time: bool = True) -> list[Clip]:
    """From each token's time, row and column. Without `has_time`, the first coordinate numbers separate images.

    Text and audio make no clip: their next token is never to the right of or below the last, at the same time.
    """
    positions = positions[:, :3].cpu().double()
    time, row, column = positions.diff(dim=0).unbind(1)
    goes_on = (time == 0) & ((row > 0) | ((row == 0) & (column > 0)))
    edges = torch.cat([torch.tensor([-1]), (~goes_on).nonzero()[:, 0], torch.tensor([len(goes_on)])]) + 1
    found: list[Clip] = []
    for start, end in edges.unfold(0, 2, 1)[edges.diff() > 1].tolist():
        frame, last = positions[start:end], found[-1] if found else None
        if has_time and last and last.grid and last.end == start and last.grid[1] * last.grid[2] == len(frame):
            before = positions[start - len(frame) : start]
            if before[0, 0] < frame[0, 0] and torch.equal(before[:, 1:], frame[:, 1:]):
                found[-1] = last._replace(end=end, grid=(last.grid[0] + 1, *last.grid[1:]))
                continue
        height, width = len(frame[:, 1].unique()), len(frame[:, 2].unique())
        found.append(Clip(start, end, float(frame[0, 0]), (1, height, width) if height * width == len(frame) else None))
    return found


def pictures(positions: Tensor, choose: Callable[[list[Clip]], Clip], has_time: bool = True) -> list[Part]:
    """For tokens that are all of pictures. `choose` picks the clip that is denoised, and the rest are references."""
    if not (found := clips(positions, has_time)) or not (target := choose(found)).grid:
        return [video(len(positions))]
    return [reference(target.start), video(*target.grid), reference(len(positions) - target.end)]


def packed(positions: Tensor, picture_rows: Tensor | None = None) -> list[Part]:
    """For a whole sequence, whose last clip is the one that is denoised. What is in no clip is text or audio."""
    positions = positions.cpu()
    if picture_rows is not None:  # stereo audio can look like a picture
        rows = picture_rows.cpu()
        positions = torch.full(positions.shape, torch.nan).double().index_copy_(0, rows, positions[rows].double())
    parts, end, found = [], 0, clips(positions)
    for clip in found:
        tokens = clip.end - clip.start
        parts += [text(clip.start - end), video(*clip.grid or [tokens]) if clip is found[-1] else reference(tokens)]
        end = clip.end
    return [*parts, text(len(positions) - end)] if found else []
