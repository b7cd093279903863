"""FastVideo's Video Sparse Attention: top-k between cubes of the grid."""

import math
from typing import Any, ClassVar

from torch import Tensor

from ..spec.request import Request
from ..spec.settings import Grid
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
        # FastVideo rounds 1 - sparsity up in floating point, where 1 - 0.7 is over 0.3. Its models were trained so.
        keep = 1 - round(1 - (request.settings.keep or 1), 15)
        budget = (visible.sum(3, keepdim=True).double() * keep).ceil().clamp(min=1)
        return best(scores, visible, budget, max(1, math.ceil(scores.shape[3] * keep)))
