"""FastVideo's Video Sparse Attention: top-k between cubes of the grid."""

from typing import Any, ClassVar

from torch import Tensor

from ..spec.request import Request
from ..spec.settings import Grid, share_of
from .selection import best
from .tiled import Tiled

CUBE = (4, 4, 4)


class Vsa(Tiled):
    name = "vsa"
    defaults: ClassVar[dict[str, Any]] = {"block_size": (64, 64), "keep": 0.125}
    own_options = ("grid", "grid_start")

    def tile(self, frames: int) -> Grid:
        return CUBE

    def select(self, request: Request, scores: Tensor, visible: Tensor) -> Tensor:
        keep = request.settings.keep or 1
        budget = share_of(visible.sum(3, keepdim=True), keep, round_up=True)
        return best(scores, visible, budget, share_of(scores.shape[3], keep, round_up=True))
