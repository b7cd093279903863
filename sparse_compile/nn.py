"""Trainable attention layers, for models that were fine-tuned with SLA or VSA. Their parameter names are theirs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.methods.selection import grouped_product
from sparse_compile.kernels.methods.sla import Sla
from sparse_compile.kernels.methods.tiling import tile_order
from sparse_compile.kernels.methods.vsa import CUBE, Vsa
from sparse_compile.kernels.sdpa.eager import trained_attention
from sparse_compile.kernels.spec.pattern import block_means, to_slots, to_tokens
from sparse_compile.kernels.spec.settings import Grid
from sparse_compile.kernels.spec.shapes import concrete
from sparse_compile.options import with_preset
from sparse_compile.scalars import python_numbers

__all__ = ["SparseLinearAttention", "VideoSparseAttention"]


def _elu(x: Tensor) -> Tensor:
    return F.elu(x) + 1


_FEATURE_MAPS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": functools.partial(torch.softmax, dim=-1),
    "elu": _elu,
    "relu": torch.relu,
}


class SparseLinearAttention(nn.Module):
    """SLA: pooled top-k attention, plus `proj_l` of linear attention over all keys. `proj_l` starts at zero."""

    def __init__(self, head_dim: int, feature_map: str = "softmax", **options: Any) -> None:
        super().__init__()
        if feature_map not in _FEATURE_MAPS:
            raise ValueError(f"feature_map must be one of {', '.join(map(repr, _FEATURE_MAPS))}, not {feature_map!r}")
        self.feature_map, self.options = feature_map, _checked(Sla.name, options)
        head_dim = python_numbers(head_dim)
        self.proj_l = nn.Linear(head_dim, head_dim, dtype=torch.float32)
        for parameter in self.proj_l.parameters():
            nn.init.zeros_(parameter)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All three are (batch, heads, tokens, head_dim). Keys and values may have fewer heads."""
        if value.shape[-1] != self.proj_l.in_features:
            raise ValueError(f"this layer has head_dim {self.proj_l.in_features}, and the value has {value.shape[-1]}")
        sparse = trained_attention(query, key, value, enable_gqa=True, **python_numbers(self.options))
        wide = torch.promote_types(sparse.dtype, torch.float32)  # the sums over all keys would overflow fp16
        with torch.autocast(query.device.type, enabled=False):
            q, k = (_FEATURE_MAPS[self.feature_map](x.to(wide)) for x in (query, key))
            q = q.reshape(*k.shape[:-2], -1, q.shape[-1])  # a group's queries share their sums over the keys
            linear = (q @ (k.mT @ value.to(wide)) / (1e-5 + q @ k.sum(-2)[..., None])).view(sparse.shape)
            stored = self.proj_l.weight.dtype  # a weight that is stored in fp8 is widened only for its own call
            return sparse + self.proj_l(linear.to(stored if stored.itemsize > 1 else value.dtype)).to(sparse.dtype)


class VideoSparseAttention(nn.Module):
    """VSA: top-k attention between 4x4x4 cubes, plus attention between the cubes' means through a learned gate."""

    def __init__(self, dim: int, heads: int, head_dim: int | None = None, **options: Any) -> None:
        super().__init__()
        for key in ("grid", "grid_start"):
            if key in options:
                raise ValueError(f"option {key!r} is not for this layer: each call gives a grid of all its tokens")
        dim, heads, head_dim = python_numbers((dim, heads, head_dim))
        self.heads, self.options = heads, _checked(Vsa.name, options)
        self.to_gate_compress = nn.Linear(dim, heads * (head_dim or dim // heads))
        for parameter in self.to_gate_compress.parameters():
            nn.init.zeros_(parameter)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, hidden_states: Tensor | None, grid: tuple[int, int, int]
    ) -> Tensor:
        """`hidden_states` (batch, tokens, dim) feeds the gate; None leaves the coarse branch out.

        The others are (batch, heads, tokens, head_dim), with the tokens of `grid` in row-major order.
        """
        tokens, grid = query.shape[2], python_numbers(grid)
        if math.prod(grid) != tokens:
            raise ValueError(f"grid {grid} has {math.prod(grid)} tokens, and the query has {tokens}")
        sparse = trained_attention(query, key, value, enable_gqa=True, grid=grid, **python_numbers(self.options))
        if hidden_states is None:
            return sparse
        gate = self.to_gate_compress(hidden_states).unflatten(2, (self.heads, -1)).transpose(1, 2)
        return sparse + gate * _between_cubes(query, key, value, grid, sparse.dtype)


@torch.compiler.allow_in_graph
def _between_cubes(query: Tensor, key: Tensor, value: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    """As one node with no SDPA, it is never made sparse itself."""
    tokens = math.prod(grid := concrete(grid))
    return coarse_attention(query, key, value, tile_order([(0, grid, CUBE)], tokens, query.device), tokens, dtype)


def coarse_attention(
    query: Tensor, key: Tensor, value: Tensor, order: Tensor, tokens: int, dtype: torch.dtype
) -> Tensor:
    """Returns VSA's coarse branch for each token: attention between the means of the tiles that `order` lists."""
    size = math.prod(CUBE)
    q, k, v = (block_means(to_slots(x, order), size, order >= 0) for x in (query, key, value))
    weights = (grouped_product(q, k) * q.shape[3] ** -0.5).softmax(3)
    return to_tokens(grouped_product(weights, v.mT).to(dtype).repeat_interleave(size, 2), order, tokens)


def _checked(preset: str, options: dict[str, Any]) -> dict[str, Any]:
    """A trained model needs its own selection at every length."""
    options = {"min_tokens": 0, **with_preset(preset, python_numbers(options))}
    parse(options)
    return options
