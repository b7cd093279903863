"""The selection of Veda-on-ComfyUI: tiles of 128 tokens, scored by the caller's predictor or by their mass."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..spec.pattern import cdiv, per_block
from ..spec.planning import Moments
from ..spec.request import Request
from ..spec.settings import Grid, Settings, TiledSpan, share_of
from .selection import best, grouped_product
from .tiled import Tiled
from .tiling import tile_count, tile_order

TILE_TOKENS = 128
TILE_AXES = (1, 2, 0)  # trained predictors number the tiles by height, then width, then frame
VIDEO_TILE = (4, 4, 8)
IMAGE_TILE = (1, 8, 16)


class Veda(Tiled):
    name = "veda"
    defaults: ClassVar[dict[str, Any]] = {"block_size": (128, 128), "keep": 0.125}
    own_options = ("grid", "grid_start", "spans", "ref_keep")
    needs_squares = True

    def tile(self, frames: int) -> Grid:
        return IMAGE_TILE if frames == 1 else VIDEO_TILE

    def scores(self, request: Request, queries: Moments, keys: Moments, valid: Tensor | None) -> Tensor:
        """Without a trained predictor, a tile's score is the log of its mass, to second order."""
        beyond = request.scale**2 / 2 * grouped_product(queries.powers, keys.powers - keys.means.square())
        if valid is not None:
            beyond += per_block(valid, request.settings.block_size[1], 2, torch.sum).float().log()[:, :, None]
        return super().scores(request, queries, keys, valid) + beyond

    def order(self, settings: Settings, tokens: int, device: torch.device) -> Tensor:
        return tile_order(settings.spans, tokens, device, TILE_AXES)

    def select(self, request: Request, scores: Tensor, visible: Tensor) -> Tensor:
        """Reference and target columns have their own budgets. A row's own tile is kept, and counts."""
        settings, first = request.settings, 0
        keep, (*references, target) = settings.keep or 1, settings.spans
        row = torch.arange(scores.shape[3], device=scores.device)[:, None]
        diagonal = row == row.T
        scores = scores.masked_fill(diagonal, torch.inf)
        kept = []
        for spans, share in ((references, settings.ref_keep or keep), ([target], keep)):
            count = sum(map(tile_count, spans))
            part, first = slice(first, first + count), first + count
            columns = visible[..., part].sum(3, keepdim=True)
            budget = columns if share == 1 else _budget(share, _real_tokens(request, spans), columns, row)
            kept.append(best(scores[..., part], visible[..., part], budget, share_of(count, share, round_up=True)))
        return torch.cat(kept, 3) | diagonal


def _real_tokens(request: Request, spans: Sequence[TiledSpan]) -> Tensor | int:
    if (valid := request.mask.valid_keys(request.q.shape[1])) is None:
        return sum(math.prod(grid) for _, grid, _ in spans)
    return sum(valid[..., None, start : start + math.prod(grid)].sum(3, keepdim=True) for start, grid, _ in spans)


def _budget(share: float, tokens: Tensor | int, columns: Tensor, row: Tensor) -> Tensor:
    """Returns as many tiles as cost what `share` would if every tile were full, and at least one.

    The fraction of a tile adds up over the rows. It is worked out in integers, where 2.3 - 2 is 0.3.
    """
    unit = 10**9
    numerator, denominator = round(share * unit) * cdiv(tokens, TILE_TOKENS) ** 2, unit * columns.clamp(min=1)
    whole, rest = numerator // denominator, numerator % denominator
    return (whole + (row + 1) * rest // denominator - row * rest // denominator).clamp(min=1)
