"""Tries each order on a few runs of tokens, and gives every head the one whose blocks are tightest."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...attention.lists import NARROW
from ...primitives.launch import Kernel
from ...primitives.sample import scattered, spread_out
from ...primitives.tiles import finite, flagged, load_rows, place, strided, tokens_in
from ...spec import planning
from ...spec.pattern import cdiv

RUNS, RUN, SAMPLES = map(tl.constexpr, (planning.TRIAL_RUNS, planning.TRIAL_RUN, planning.TRIAL_SAMPLES))
HANDICAP, HANDICAP_WITH_GRID = tl.constexpr(planning.HANDICAP), tl.constexpr(planning.HANDICAP_WITH_GRID)
CHUNK = tl.constexpr(2048)


@triton.jit
def _tokens(content, given, cubes, which, b, h, slots, length):
    tokens = tl.where(which == 0, tokens_in(content, b, h, slots, length), tokens_in(given, b, h, slots, length))
    return tl.where(which == 2, tokens_in(cubes, b, h, slots, length), tokens)


@triton.jit
def _logits(x, other, valid, b, h, tokens, others, HEAD_DIM: tl.constexpr):
    used, others_used = flagged(valid, b, h, tokens, tokens >= 0), flagged(valid, b, h, others, others >= 0)
    s = tl.zeros([RUN, SAMPLES], tl.float32)
    for start in range(0, HEAD_DIM, 64):
        dims = start + tl.arange(0, 64)
        s = tl.dot(
            load_rows(x, b, h, tokens, used, dims, HEAD_DIM),
            load_rows(other, b, h, others, others_used, dims, HEAD_DIM).T,
            s,
        )
    return tl.where(finite(s), s, 0)


@triton.jit
def _variance(s, GROUP: tl.constexpr):
    s = s.reshape(RUN // GROUP, GROUP, SAMPLES)
    s -= tl.sum(s, 1, keep_dims=True) / GROUP
    return tl.sum(s * s) / (RUN * SAMPLES)


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_try_orders(q, k, valid, content, given, cubes, looseness, heads, length, HEAD_DIM: tl.constexpr):
    """How much the logits vary among the keys of a narrow block, plus among the queries of a run."""
    ORDERS: tl.constexpr = 2 if cubes is None else 3
    job, b, h = place(ORDERS * RUNS, heads)
    slots = spread_out(job % RUNS, RUNS, length // RUN) * RUN + tl.arange(0, RUN)
    tokens = _tokens(content, given, cubes, job // RUNS, b, h, slots, length)
    others = scattered(job % RUNS * SAMPLES + tl.arange(0, SAMPLES), length)
    of_keys = _variance(_logits(k, q, valid, b, h, tokens, others, HEAD_DIM), NARROW)
    s = _logits(q, k, valid, b, h, tokens, others, HEAD_DIM)
    s -= tl.sum(s, 1, keep_dims=True) / SAMPLES  # softmax ignores what a row's logits share
    tl.store(looseness + tl.program_id(0), of_keys + _variance(s, RUN))


@Kernel
@triton.jit(do_not_specialize=["heads", "length"])
def sparse_attn_take_order(content, given, cubes, looseness, chosen, heads, length):
    ORDERS: tl.constexpr = 2 if cubes is None else 3
    chunk, b, h = place(tl.cdiv(length, CHUNK), heads)
    looseness += (b * heads + h) * ORDERS * RUNS + tl.arange(0, RUNS)
    best, least = 0, tl.sum(tl.load(looseness), 0)
    for i in tl.static_range(1, ORDERS):
        found = tl.sum(tl.load(looseness + i * RUNS), 0) * (HANDICAP if cubes is None else HANDICAP_WITH_GRID)
        best, least = tl.where(found < least, i, best), tl.minimum(found, least)
    slots = chunk * CHUNK + tl.arange(0, CHUNK)
    tokens = _tokens(content, given, cubes, best, b, h, slots, length)
    tl.store(chosen + (b * heads + h) * length + slots, tokens, mask=slots < length)


def choose_order(
    q: Tensor, k: Tensor, valid: Tensor | None, content: Tensor, given: Tensor | None, cubes: Tensor | None
) -> Tensor:
    batch, heads, length, dim = k.shape
    orders = tuple(map(strided, (content, given, cubes)))
    looseness = k.new_empty(batch, heads, 2 if cubes is None else 3, RUNS.value, dtype=torch.float32)
    sparse_attn_try_orders[looseness.numel()](
        *map(strided, (q[:, :: q.shape[1] // heads], k, valid)), *orders, looseness, heads, length, dim, num_stages=2
    )
    chosen = k.new_empty(batch, heads, length, dtype=torch.int32)
    sparse_attn_take_order[batch * heads * cdiv(length, CHUNK.value)](*orders, looseness, chosen, heads, length)
    return chosen
