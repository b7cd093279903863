"""Attention to the blocks that a caller lists, and such lists from a map or from a FlexAttention `BlockMask`."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask, noop_mask

from sparse_compile.kernels import ops, private
from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.methods.sla import Sla
from sparse_compile.kernels.sdpa.block_masks import Blocks, unexpanded
from sparse_compile.kernels.spec.limits import check_broadcast, check_tensors
from sparse_compile.kernels.spec.pattern import cdiv
from sparse_compile.kernels.spec.shapes import concrete, same, with_rank
from sparse_compile.scalars import python_numbers

# Ends each row that `to_pattern` makes, after one entry for each key block. It is padding to the kernels, and as data
# it outlasts any copy, move or file.
END_OF_MAP = -31415
PAIRS_AT_ONCE = 2**24  # that a `mask_mod` is asked about


def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    index: Tensor,
    *,
    block_size: tuple[int, int] = (128, 128),
    counts: Tensor | None = None,
    block_lengths: Tensor | None = None,
    mask: Tensor | Literal["causal"] | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    precision: str | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
) -> Any:
    """Attends to the key blocks that `index` (batch, heads, query blocks, kept) lists for each query block.

    A repeated entry counts once, and a negative one is padding. A query with no key gets zeros, and a log-sum-exp
    of -inf.

    Args:
        counts: How much of each row of `index` is used, (batch, heads, query blocks). A used entry past the last key
            block is a ValueError, or on a GPU and in compiled code makes its queries NaN. Without `counts` it is
            padding.
        block_lengths: How many keys at the front of each block are real, (key blocks) or (batch, key blocks).
        mask: The pairs that are visible inside the listed blocks: bools (batch, heads, queries, keys), or "causal".

    Example:
        >>> out = sc.block_sparse_attention(query, key, value, **sc.to_pattern(block_map))
    """
    scale, is_causal, block_size = python_numbers((scale, is_causal, block_size))
    if (columns := getattr(index, "key_blocks", None)) is not None:
        _check_map((index.shape[2], columns), block_size, query, key)
    if isinstance(mask, str) and mask == "causal":
        mask, is_causal = None, True
    options = {"block_size": block_size, "precision": precision, "deterministic": python_numbers(deterministic)}
    out, lse = _listed(query, key, value, index, counts, block_lengths, mask, scale, is_causal, **options)
    return (out, lse) if return_lse else out


def to_pattern(blocks: BlockMask | Tensor, block_size: tuple[int, int] = (128, 128)) -> dict[str, Any]:
    """Returns the `index`, `counts` and `block_size` arguments of `block_sparse_attention`.

    `blocks` is a boolean map (batch, heads, query blocks, key blocks), or a FlexAttention `BlockMask`. A BlockMask
    brings its own block size, and a `mask` too if its `mask_mod` hides part of a block.

    Example:
        >>> pattern = sc.to_pattern(torch.eye(8, dtype=torch.bool), block_size=(64, 64))
    """
    if isinstance(blocks, BlockMask):
        return _from_block_mask(blocks)
    if not isinstance(blocks, Tensor) or blocks.dtype != torch.bool or not 2 <= blocks.dim() <= 4:
        raise ValueError("to_pattern takes a BlockMask, or a boolean map (batch, heads, query blocks, key blocks)")
    blocks = with_rank(blocks, 4)
    index = F.pad((~blocks).to(torch.uint8).argsort(dim=3, stable=True).int(), (0, 1), value=END_OF_MAP)
    index.key_blocks = blocks.shape[3]  # type: ignore[attr-defined]  # the same size, where a GPU's host can read it
    return {"index": index, "counts": blocks.sum(3, dtype=torch.int32), "block_size": block_size}


@torch.compiler.allow_in_graph
def _listed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: Tensor,
    counts: Tensor | None,
    lengths: Tensor | None,
    mask: Any,
    scale: float | None,
    is_causal: bool,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    private.require("attention")
    settings = parse(concrete({"preset": Sla.name, "min_tokens": 0, **options}))
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    check_tensors(q, k, v)
    rows, faulty = (*q.shape[:2], cdiv(q.shape[2], settings.block_size[0])), None
    lists = _checked_integers("index", index, (*rows, index.shape[-1] if index.dim() else 0), q)
    if counts is not None:
        counts, given = _checked_integers("counts", counts, rows, q), counts
        faulty = _faulty_rows(index, given, settings.block_size, q, k)
    mask = _pair_mask(mask, lengths, settings.block_size[1], q, k)
    out, lse, _ = ops.block_sparse_attention(
        q, k, v, mask, lists, counts, concrete(scale), is_causal, settings.encode()
    )
    if faulty is None:
        return out, lse
    spoilt = torch.where(faulty, math.nan, 0.0).repeat_interleave(settings.block_size[0], 2)[:, :, : q.shape[2]]
    return out + spoilt[..., None].to(out.dtype), lse + spoilt.to(lse.dtype)


def _faulty_rows(index: Tensor, counts: Tensor, block_size: tuple[int, int], q: Tensor, k: Tensor) -> Tensor | None:
    """Marks the query blocks whose lists were made for other keys. Where looking costs no wait, it raises instead."""
    kept, columns = index.shape[3], cdiv(k.shape[2], block_size[1])
    is_past = ((index >= columns) & (torch.arange(kept, device=q.device) < counts[..., None])).any(3)
    is_of_another_map = None if same(kept, columns + 1) or same(kept, 0) else index[..., -1] == END_OF_MAP
    if not q.is_cpu or private.is_fake(index):
        return is_past if is_of_another_map is None else is_past | (is_of_another_map & (kept != columns + 1))
    if is_of_another_map is not None and is_of_another_map.any():
        _check_map((index.shape[2], kept - 1), block_size, q, k)
    if is_past.any():
        have = f"{k.shape[2]} keys at block_size {block_size} have {columns} blocks"
        raise ValueError(f"index lists a key block past the last one, and counts says that it is used: {have}")
    return None


def _check_map(shape: tuple[int, int], block_size: Any, q: Tensor, k: Tensor) -> None:
    if q.dim() == k.dim() == 4 and block_size in ((64, 64), (64, 128), (128, 64), (128, 128)):  # or `_listed` raises
        needed = cdiv(q.shape[2], block_size[0]), cdiv(k.shape[2], block_size[1])
        if shape != needed:
            tokens = f"{q.shape[2]} queries and {k.shape[2]} keys"
            raise ValueError(f"the block map has shape {shape}, and {tokens} at block_size {block_size} need {needed}")


def _pair_mask(mask: Any, lengths: Tensor | None, block_k: int, q: Tensor, k: Tensor) -> Tensor | None:
    keys = k.shape[2]
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            raise ValueError(f"mask must be a boolean tensor or 'causal', not {getattr(mask, 'dtype', mask)!r}")
        check_broadcast("mask", mask := with_rank(mask, 4), (*q.shape[:3], keys), q.device)
    if lengths is None:
        return mask
    if lengths.dim() < 3:
        lengths = with_rank(lengths, 2)[:, None]
    _checked_integers("block_lengths", lengths, (*q.shape[:2], cdiv(keys, block_k)), q)
    real = (torch.arange(block_k, device=q.device) < lengths[..., None]).flatten(2)[:, :, None, :keys]
    return real if mask is None else mask & real


def _checked_integers(name: str, x: Tensor, shape: tuple[int, ...], q: Tensor) -> Tensor:
    """Returns `x` expanded to `shape`. Only the batch and the heads may broadcast."""
    if x.dtype not in (torch.int16, torch.int32, torch.int64):
        raise ValueError(f"{name} must hold integers (int16, int32 or int64), not {x.dtype}")
    check_broadcast(name, x, shape, q.device)
    if x.shape[2] != shape[2]:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, and this block size needs {shape[2]} in dimension 2")
    return x.expand(shape)


def _from_block_mask(given: BlockMask) -> dict[str, Any]:
    """Larger blocks are cut to the largest size that divides them."""
    if any(size % 64 for size in given.BLOCK_SIZE):
        raise ValueError(f"the BlockMask's BLOCK_SIZE must be multiples of 64, not {given.BLOCK_SIZE}")
    blocks = Blocks.of(given.as_tuple()[:-1])
    (*listed, sizes), maps = blocks.cut(*given.seq_lengths), blocks.maps(cdiv(given.seq_lengths[1], blocks.block_k))
    mask = None if given.mask_mod is noop_mask else _inside_blocks(given, blocks, *maps)
    return to_pattern(listed[0] | listed[1], sizes) | ({} if mask is None else {"mask": mask})


def _inside_blocks(given: BlockMask, blocks: Blocks, partial: Tensor, full: Tensor) -> Tensor | str | None:
    """Returns the smallest form of `mask` that is right in every listed block."""
    (queries, keys), (batch, heads) = given.seq_lengths, partial.shape[:2]
    columns = torch.arange(keys, device=partial.device)

    def stripes() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields some queries, the pairs that they see, and those of their pairs that are in a listed block."""
        for rows in torch.arange(queries, device=partial.device).split(cdiv(PAIRS_AT_ONCE, batch * heads * keys)):

            def shifted(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
                return given.mask_mod(b, h, i + rows[0], j)  # noqa: B023

            allowed = unexpanded(create_mask(shifted, batch, heads, len(rows), keys, partial.device))
            whole, cut = (blocks.by_pair(x, rows, keys) for x in (full, partial))
            yield rows, whole | (cut & allowed), whole | cut

    is_causal = True
    shown, hidden = torch.zeros(2, batch, heads, 1, keys, dtype=torch.bool, device=partial.device)  # from any query
    for rows, seen, listed in stripes():
        is_causal = is_causal and torch.equal(seen, listed & (columns <= rows[:, None]))
        shown |= seen.any(2, keepdim=True)
        hidden |= (listed & ~seen).any(2, keepdim=True)
    if not hidden.any() or is_causal:
        return "causal" if hidden.any() else None
    if not (shown & hidden).any():  # padding
        return ~hidden
    mask = shown.new_empty(batch, heads, queries, keys)
    for rows, seen, _ in stripes():
        mask[:, :, rows] = seen
    return mask
