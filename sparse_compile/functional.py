"""Sparse attention as functions, for eager or compiled code."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, noop_mask

from sparse_compile.kernels import ops, private
from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.methods.sla import Sla
from sparse_compile.kernels.sdpa.eager import decided_attention, trained_attention
from sparse_compile.kernels.sdpa.lse import attention_with_lse
from sparse_compile.kernels.spec.limits import check_broadcast, check_tensors
from sparse_compile.kernels.spec.pattern import cdiv
from sparse_compile.kernels.spec.shapes import concrete, with_rank
from sparse_compile.scalars import python_numbers


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Computes `scaled_dot_product_attention`, sparsely where it can, eager or compiled. It can replace that function.

    The positional arguments are SDPA's. `record` gives the reason when a call stays dense.

    Args:
        return_lse: Also return each query's log-sum-exp, in natural log, by which shards of the keys merge. A query
            with no key gets -inf.
        target_error: The relative error that each head aims for, 0.05 by default. Raise it for speed.
        keep: A fixed share of the blocks, in place of `target_error`. 1.0 equals dense.
        min_tokens: Shorter attention stays dense. By default, what would not gain stays dense.
        preset: "auto", or a published method: "sla", "h3", "vsa" or "veda".
        protect: Token spans [(start, end), ...] that stay exact.
        precision: "int8" multiplies queries and keys in 8 bits.
        **options: The rest are in docs/api.md.

    Example:
        >>> out = sc.attention(query, key, value, is_causal=True, target_error=0.02)
    """
    scalars = python_numbers((dropout_p, is_causal, scale, enable_gqa))
    run: Any = attention_with_lse if return_lse else decided_attention
    if options.pop("trained", False):  # until the layers of nn.py call `trained_attention` themselves
        run = trained_attention
    return run(query, key, value, attn_mask, *scalars, **python_numbers(options))


def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    index: Tensor,
    *,
    block_size: tuple[int, int] = (128, 128),
    counts: Tensor | None = None,
    block_lengths: Tensor | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    precision: str | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
) -> Any:
    """Attends to the key blocks that `index` (batch, heads, query blocks, kept) lists for each query block.

    `counts` (batch, heads, query blocks) says how much of each row is used, and `block_lengths` (key blocks), or
    (batch, key blocks), how many keys at the front of each block are real. An entry out of range is ignored, and a
    repeated one counts once. A query with no key gets zeros, and a log-sum-exp of -inf.

    Example:
        >>> out = sc.block_sparse_attention(query, key, value, **sc.to_pattern(block_map))
    """
    scale, is_causal, block_size = python_numbers((scale, is_causal, block_size))
    if (columns := getattr(index, "key_blocks", None)) is not None:
        _check_map((index.shape[2], columns), block_size, query, key)
    options = {"block_size": block_size, "precision": precision, "deterministic": python_numbers(deterministic)}
    out, lse = _listed(query, key, value, index, counts, block_lengths, scale, is_causal, **options)
    return (out, lse) if return_lse else out


def _check_map(shape: tuple[int, int], block_size: Any, q: Tensor, k: Tensor) -> None:
    """In a caller's own lists an entry out of range is padding. From a map, it means another block size or length."""
    if q.dim() == k.dim() == 4 and block_size in ((64, 64), (64, 128), (128, 64), (128, 128)):  # or `_listed` raises
        needed = cdiv(q.shape[2], block_size[0]), cdiv(k.shape[2], block_size[1])
        if shape != needed:
            tokens = f"{q.shape[2]} queries and {k.shape[2]} keys"
            raise ValueError(f"the block map has shape {shape}, and {tokens} at block_size {block_size} need {needed}")


@torch.compiler.allow_in_graph
def _listed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: Tensor,
    counts: Tensor | None,
    lengths: Tensor | None,
    scale: float | None,
    is_causal: bool,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    private.require("attention")
    settings = parse(concrete({"preset": Sla.name, "min_tokens": 0, **options}))
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    check_tensors(q, k, v)
    (block_q, block_k), keys = settings.block_size, k.shape[2]
    rows = (*q.shape[:2], cdiv(q.shape[2], block_q))
    index = _checked_integers("index", index, (*rows, index.shape[-1] if index.dim() else 0), q)
    if counts is not None:
        counts = _checked_integers("counts", counts, rows, q)
    mask = None
    if lengths is not None:
        if lengths.dim() < 3:
            lengths = with_rank(lengths, 2)[:, None]
        _checked_integers("block_lengths", lengths, (*q.shape[:2], cdiv(keys, block_k)), q)
        mask = (torch.arange(block_k, device=q.device) < lengths[..., None]).flatten(2)[:, :, None, :keys]
    return ops.block_sparse_attention(q, k, v, mask, index, counts, concrete(scale), is_causal, settings.encode())[:2]


def _checked_integers(name: str, x: Tensor, shape: tuple[int, ...], q: Tensor) -> Tensor:
    """Returns `x` expanded to `shape`. Only the batch and the heads may broadcast."""
    if x.dtype not in (torch.int16, torch.int32, torch.int64):
        raise ValueError(f"{name} must hold integers (int16, int32 or int64), not {x.dtype}")
    check_broadcast(name, x, shape, q.device)
    if x.shape[2] != shape[2]:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, and this block size needs {shape[2]} in dimension 2")
    return x.expand(shape)


def to_pattern(blocks: BlockMask | Tensor, block_size: tuple[int, int] = (128, 128)) -> dict[str, Any]:
    """Returns the `index`, `counts` and `block_size` arguments of `block_sparse_attention`.

    `blocks` is a boolean map (batch, heads, query blocks, key blocks), or a FlexAttention `BlockMask`. A BlockMask
    brings its own block size, and its partial blocks are taken whole: its `mask_mod` is not applied inside them.

    Example:
        >>> pattern = sc.to_pattern(torch.eye(8, dtype=torch.bool), block_size=(64, 64))
    """
    if isinstance(blocks, BlockMask):
        if blocks.mask_mod is not noop_mask and blocks.kv_num_blocks.any():
            warnings.warn("the pattern takes the BlockMask's partial blocks whole, without its mask_mod", stacklevel=2)
        return to_pattern(*_in_our_blocks(blocks))
    if not isinstance(blocks, Tensor) or blocks.dtype != torch.bool or not 2 <= blocks.dim() <= 4:
        raise ValueError("to_pattern takes a BlockMask, or a boolean map (batch, heads, query blocks, key blocks)")
    blocks = with_rank(blocks, 4)
    index = (~blocks).to(torch.uint8).argsort(dim=3, stable=True).int()
    index.key_blocks = blocks.shape[3]  # type: ignore[attr-defined]  # for `_check_map`: callers rely on three keys
    return {"index": index, "counts": blocks.sum(3, dtype=torch.int32), "block_size": block_size}


def _in_our_blocks(mask: BlockMask) -> tuple[Tensor, Any]:
    """Returns its boolean map and block size, with larger blocks cut to the largest size that divides them."""
    if any(size % 64 for size in mask.BLOCK_SIZE):
        raise ValueError(f"the BlockMask's BLOCK_SIZE must be multiples of 64, not {mask.BLOCK_SIZE}")
    blocks, sizes = mask.to_dense().bool(), tuple(math.gcd(size, 128) for size in mask.BLOCK_SIZE)
    for dim, own, size, tokens in zip((-2, -1), mask.BLOCK_SIZE, sizes, mask.seq_lengths):
        blocks = blocks.repeat_interleave(own // size, dim).narrow(dim, 0, cdiv(tokens, size))
    return blocks, sizes
