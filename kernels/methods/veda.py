"""The selection of Veda-on-ComfyUI: tiles of 128 tokens, scored by the caller's predictor or by their mass."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ..spec.pattern import per_block
from ..spec.planning import Moments
from ..spec.request import Request
from ..spec.settings import Grid, share_of
from .selection import best, grouped_product
from .tiled import Tiled
from .tiling import tile_count

VIDEO_TILE = (4, 4, 8)
IMAGE_TILE = (1, 8, 16)


class Veda(Tiled):
    name = "veda"
    defaults: ClassVar[dict[str, Any]] = {"block_size": (128, 128), "keep": 0.125}
    own_options = ("grid", "grid_start", "spans", "ref_keep")
    needs_squares = True

    def tile(self, frames: int) -> Grid:
        return IMAGE_TILE if frames == 1 else VIDEO_TILE

    def scores(self, request: Request, queries: Moments, keys: Moments, real: Tensor | None) -> Tensor:
        """Without a trained predictor, a tile's score is the log of its mass, to second order."""
        beyond = request.scale**2 / 2 * grouped_product(queries.powers, keys.powers - keys.means.square())
        if real is not None:
            beyond += per_block(real, request.settings.block_size[1], 2, torch.sum).float().log()[:, :, None]
        return super().scores(request, queries, keys, real) + beyond

    def select(self, request: Request, scores: Tensor, visible: Tensor) -> Tensor:
        """Reference and target columns have their own budgets, whose fractions add up over the rows."""
        settings, tiles = request.settings, scores.shape[3]
        keep, first_target = settings.keep or 1, tiles - tile_count(settings.spans[-1])
        row = torch.arange(tiles, device=scores.device)[:, None]
        diagonal = row == row.T
        scores = scores.masked_fill(diagonal, torch.inf)
        kept = []
        for part, share in ((slice(first_target), settings.ref_keep or keep), (slice(first_target, None), keep)):
            count = visible[..., part].sum(3, keepdim=True)
            budget = share_of((row + 1) * count, share) - share_of(row * count, share)
            width = share_of(scores[..., part].shape[3], share, round_up=True)
            kept.append(best(scores[..., part], visible[..., part], budget, width))
        return torch.cat(kept, 3) | diagonal
