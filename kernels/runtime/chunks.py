"""Runs a call a few heads at a time, so that its workspace stays small, and fewer still when memory runs out."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..methods import method_of
from ..spec.pattern import cdiv
from ..spec.planning import PROBES
from ..spec.precision import PRECISIONS
from ..spec.request import Heads, Request, Tensors

BUDGET = 1.75  # times the size of q, k and v
MOST_BYTES = 576 * 2**20  # but for one key head, which may need more
ALWAYS_FITS = 2**24


def in_chunks(request: Request, run: Callable[[Request, Heads], Tensors]) -> Tensors:
    """Calls `run` on parts of the request, and joins its results, each (batch, heads or key heads, ...).

    An OutOfMemoryError gets out only when one key head does not fit.
    """
    size = key_heads_at_once(request)
    while True:
        try:
            return _joined(request, run, list(chunks(request, size)))
        except torch.OutOfMemoryError:
            if size == 1:
                raise
        size //= 2


def chunks(request: Request, size: int) -> Iterator[Heads]:
    """Each chunk is contiguous in a contiguous (batch, heads, ...) tensor."""
    samples, heads = request.k.shape[:2]
    samples_at_once, heads_at_once = max(1, size // heads), cdiv(heads, cdiv(heads, size))
    for b in range(0, samples, samples_at_once):
        for h in range(0, heads, heads_at_once):
            yield Heads(slice(b, b + samples_at_once), slice(h, h + heads_at_once), heads)


def key_heads_at_once(request: Request) -> int:
    q, k, v, settings = request.q, request.k, request.v, request.settings
    (seqlen_q, dim), (seqlen_k, value_dim), group = q.shape[2:], v.shape[2:], q.shape[1] // k.shape[1]
    if not q.is_cuda and seqlen_k > settings.block_size[1]:
        return 1  # a batched product on the CPU rounds differently, and a head must not depend on its neighbours
    blocks = group * cdiv(seqlen_q, settings.block_size[0]) * cdiv(seqlen_k, settings.block_size[1])
    queries, keys = group * seqlen_q * dim * q.element_size(), seqlen_k * (dim + value_dim) * q.element_size()
    # In 8 bits there are copies of q, k and v, and of the summaries: at most one for every two keys, in each head.
    quantized = (queries + keys + group * keys // 2) // 2 if PRECISIONS[settings.precision].quantizes else 0
    # `fp32.py` makes copies, and holds a few matrices of logits for its sampled rows.
    rounded = 2 * (queries + keys) + 16 * group * PROBES * seqlen_k if q.dtype == torch.float32 and q.is_cuda else 0
    # 3: the pattern and its lists
    workspace = 3 * blocks + quantized + rounded + method_of(settings).workspace(request)
    count = math.prod(k.shape[:2])
    budget = min(MOST_BYTES, max(ALWAYS_FITS, count * BUDGET * (queries + keys)))
    return max(1, min(count, int(budget // workspace)))


def _joined(request: Request, run: Callable[[Request, Heads], Tensors], parts: list[Heads]) -> Tensors:
    if len(parts) == 1:
        return run(request, Heads.every(request.k.shape[1]))
    joined: dict[str, Tensor] = {}
    for heads in parts:
        part = request.part(heads)
        for name, x in run(part, heads).items():
            if name not in joined:
                joined[name] = x.new_empty(len(request.k), x.shape[1] // part.k.shape[1] * heads.total, *x.shape[2:])
            heads.put(joined[name], x)
    return joined
