"""Splits a call into groups of heads, so that its workspace stays within 1.5 times the size of q, k and v."""

from collections.abc import Iterator

from sparse_compile.kernels.auto_spec import PROBES, shard_size
from sparse_compile.kernels.methods.request import Request
from sparse_compile.kernels.pattern import cdiv

BUDGET = 1.35  # times the inputs; the rest of the bound is for what the estimate leaves out
ALWAYS_FITS = 2**24  # bytes


def chunks(request: Request) -> Iterator[tuple[slice, slice]]:
    """Slices of the batch and of the key heads. Each chunk is contiguous in a contiguous (batch, heads, ...) tensor."""
    batch, heads = request.k.shape[:2]
    size = _key_heads_at_once(request)
    if size >= heads:
        yield from ((slice(b, b + size // heads), slice(0, heads)) for b in range(0, batch, size // heads))
    else:
        size = cdiv(heads, cdiv(heads, size))
        yield from ((slice(b, b + 1), slice(h, h + size)) for b in range(batch) for h in range(0, heads, size))


def _key_heads_at_once(request: Request) -> int:
    q, k, v, settings = request.q, request.k, request.v, request.settings
    (n_q, dim), (n_k, value_dim), group = q.shape[2:], v.shape[2:], q.shape[1] // k.shape[1]
    if not q.is_cuda and n_k > settings.block_size[1]:
        return 1  # a batched product on the CPU rounds differently, and a head must not depend on its neighbours
    columns = cdiv(n_k, settings.block_size[1])
    blocks = group * cdiv(n_q, settings.block_size[0]) * columns
    queries, keys = group * n_q * dim * q.element_size(), n_k * (dim + value_dim) * q.element_size()

    workspace = 4 * blocks + (keys // 2 if settings.precision else 0)  # the lists and the selection's flags
    if settings.preset == "auto":
        width = max(32, 1 << (max(dim, value_dim) - 1).bit_length())
        probed = 0 if settings.keep else group * PROBES * width * (2 * columns + 4 * columns // shard_size(columns))
        ordered = keys + 4 * (group + 1) * width**2 if request.mask.allows_reordering(k.shape[1]) else 0
        workspace += ordered + probed + (queries + keys) // 8
    elif settings.spans:
        workspace += keys + 16 * blocks  # tiled copies, and the scores
    budget = max(ALWAYS_FITS, k.shape[:2].numel() * (BUDGET * (queries + keys) - blocks))
    return max(1, int(budget // workspace))
