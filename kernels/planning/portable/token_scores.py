"""SparseVLM's scores: kept visual tokens against text, gathered as they are loaded."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives.launch import Kernel
from ...primitives.tiles import address, place, strided
from ...spec.pattern import cdiv

TILE = tl.constexpr(64)


@Kernel
@triton.jit(do_not_specialize=["heads", "n_visual", "n_kept", "n_text"])
def sparse_attn_token_scores(visual, text, kept, scores, scale, heads, n_visual, n_kept, n_text, width):
    text_tiles = tl.cdiv(n_text, TILE)
    tile, b, h = place(tl.cdiv(n_kept, TILE) * text_tiles, heads)
    rows, columns = tile // text_tiles * TILE + tl.arange(0, TILE), tile % text_tiles * TILE + tl.arange(0, TILE)
    tokens = tl.load(address(kept, b, h, rows), mask=rows < n_kept, other=-1)
    valid = (tokens >= 0) & (tokens < n_visual)
    acc = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, width, TILE):
        dims = (start + tl.arange(0, TILE)[None, :]).to(tl.int64)
        x = tl.load(address(visual, b, h, tokens)[:, None] + dims * visual.dim, valid[:, None] & (dims < width), 0.0)
        inside = (columns < n_text)[:, None] & (dims < width)
        y = tl.load(address(text, b, h, columns)[:, None] + dims * text.dim, inside, 0.0)
        acc = tl.dot(x, y.T, acc)
    inside = (rows < n_kept)[:, None] & (columns < n_text)[None, :]
    tl.store(address(scores, b, h, rows)[:, None] + columns[None, :] * scores.dim, acc * scale, mask=inside)


def token_scores(visual: Tensor, text: Tensor, kept: Tensor, scale: float) -> Tensor:
    batch, heads, n_text, width = text.shape
    n_kept = kept.shape[2]
    scores = torch.empty(batch, heads, n_kept, n_text, dtype=text.dtype, device=text.device)
    sparse_attn_token_scores[batch * heads * cdiv(n_kept, TILE.value) * cdiv(n_text, TILE.value)](
        *map(strided, (visual, text, kept, scores)), scale, heads, visual.shape[2], n_kept, n_text, width
    )
    return scores
