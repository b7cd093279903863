"""How large attention must be to go sparse. The pass, eager calls, the ops and the schedule all ask here.

Dense attention takes time in proportion to its work. A sparse call takes a fixed time, a time for each token to plan,
and its density of dense. So it needs both a least length and a least work. docs/benchmarks.md has the measurements.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .reasons import Decoding, Reason, Short
from .settings import Settings
from .shapes import cached_for_plain_sizes

GPU_TOKENS = 8192
GPU_PAIRS = 18 * 10**8  # of a query and a key, over all heads of the batch, at head size 128 on an H100
# A plan with probes that serves one call must stay within a third of dense attention, which takes so many queries more.
# SDPA skips half of a causal call, and is slow under a mask by row.
ALONE_QUERIES, ALONE_QUERIES_CAUSAL, ALONE_QUERIES_BY_ROW = 18432, 28672, 4096
CPU_TOKENS = 8192  # beside dense attention on a CPU the fixed time is nothing, so only the length counts
CPU_TOKENS_IN_ORDER = 4096  # causality or a mask by row spares the sort. It needs a `keep`, as `why_short` says
CPU_TOKENS_PER_KEEP = 32768  # the more a fixed `keep` leaves to compute, the longer it takes to repay the planning
PRESET_TOKENS = {"cpu": 4096, "cuda": 16384}  # a model may need the selection, so no batch size or card moves these

SOFTMAX_CHANNELS = 56  # a pair's softmax takes as long as this many channels: head size 64 comes to 0.65 of 128
H100_SMS = 132
SM_SPEEDS = {(8, 0): 0.5, (9, 0): 1.0, (10, 0): 2.0, (10, 3): 2.0}  # of datacentre cards, as shares of an H100's
GEFORCE_SM_SPEED = 0.25

CHUNK_SHARE = 16  # a chunk may be this many times shorter than `min_tokens`
SHORTEST_CHUNK = 128  # one block of queries
DEFAULT_CHUNK = 1024  # every chunk plans all the keys again
DEFAULT_SORTED_CHUNK = 2048  # and with no mask by row, as in autoregressive video, it sorts them too


class Size(NamedTuple):
    """Of one call. The numbers may be symbolic, and nothing here guards on them."""

    device: torch.device
    heads: Any  # of queries, in the whole batch. None leaves the work to a later look
    queries: Any
    keys: Any
    head_size: Any
    by_row: bool = False  # the mask differs between queries
    is_causal: bool = False
    dense_speed: float = 1.0  # of the kernel that would run it densely, over SDPA's

    @staticmethod
    def of(q: Tensor, k: Tensor, by_row: bool = False, is_causal: bool = False) -> "Size":
        (*of_queries, queries, head_size), (*of_keys, keys, _) = q.shape, k.shape
        heads, key_heads = math.prod(of_queries), math.prod(of_keys)
        larger: Any = max if type(heads) is type(key_heads) is int else torch.sym_max  # the queries may be broadcast
        return Size(q.device, larger(heads, key_heads), queries, keys, head_size, by_row, is_causal)

    @property
    def is_in_order(self) -> bool:
        """Says whether the mask keeps the tokens from being reordered."""
        return self.by_row or self.is_causal

    @property
    def work(self) -> Any:
        """Counts every pair, also those that causality hides."""
        return self.heads * self.queries * self.keys * (self.head_size + SOFTMAX_CHANNELS)


class Least(NamedTuple):
    """What a call needs, of the fields of its `Size`."""

    queries: int
    keys: int
    work: int = 0


def least(size: Size, settings: Settings, stands_for_dense: bool) -> Least:
    """A method that only `stands_for_dense` is no use where it is slower. A given `min_tokens` is the whole rule."""
    tokens, kind = settings.min_tokens, size.device.type
    chunk = DEFAULT_CHUNK if size.by_row else DEFAULT_SORTED_CHUNK
    if tokens is not None or not stands_for_dense or kind not in ("cpu", "cuda"):
        tokens = PRESET_TOKENS.get(kind, 0) if tokens is None else tokens
        chunk, work = max(SHORTEST_CHUNK, tokens // CHUNK_SHARE), 0
    elif kind == "cuda":
        pairs = round(GPU_PAIRS * card_speed(size.device) * size.dense_speed) * (2 if size.is_causal else 1)
        tokens, work = round(GPU_TOKENS * size.dense_speed), pairs * (128 + SOFTMAX_CHANNELS)
    else:
        for_keep = round(CPU_TOKENS_PER_KEEP * (settings.keep or 0))
        tokens, work = max(for_keep, CPU_TOKENS_IN_ORDER if size.is_in_order else CPU_TOKENS), 0
    # Causality aligns top-left, so it would hide a chunk's cache.
    may_be_chunk = size.by_row or not (size.is_causal or statically_known_true(size.queries >= size.keys))
    return Least(min(tokens, chunk) if may_be_chunk else tokens, tokens, work)


@cached_for_plain_sizes
def why_short(size: Size, settings: Settings, stands_for_dense: bool) -> Reason | None:
    """Says why the call is too small to gain, if that holds for every value of its symbols."""
    need = least(size, settings, stands_for_dense)
    if need.keys > 1 and statically_known_true(size.queries == 1):
        return Decoding()
    if size.is_in_order and size.device.type == "cpu" and settings.min_tokens is None and settings.keep is None:
        return Short("on the CPU, under causality or a mask by row it gains only on one core, so give min_tokens")
    limit = f"min_tokens ({need.keys}{' by default here' if settings.min_tokens is None else ''})"
    is_chunk = need.queries < need.keys and not statically_known_true(size.keys < need.keys)
    if is_chunk and statically_known_true(size.queries < need.queries):
        return Short(f"{size.queries} queries are fewer than a chunk needs ({need.queries}) at {limit}")
    for count, what in ((size.queries, "queries"), (size.keys, "keys"))[is_chunk:]:
        if statically_known_true(count < need.keys):
            return Short(f"{count} {what} are fewer than {limit}")
    if need.work and size.heads is not None and statically_known_true(size.work < need.work):
        call = f"{size.queries} queries and {size.keys} keys in {size.heads} heads of size {size.head_size}"
        return Short(f"{call} are too little work to gain on this card, and min_tokens is not given")
    return None


@cached_for_plain_sizes
def why_short_alone(size: Size, settings: Settings) -> Reason | None:
    """Says why a call on a GPU would not repay a plan that serves no other. A backward pass does repay it."""
    if size.device.type != "cuda" or not settings.target_error or settings.min_tokens is not None or settings.with_lse:
        return None
    more = ALONE_QUERIES_CAUSAL if size.is_causal else ALONE_QUERIES_BY_ROW if size.by_row else ALONE_QUERIES
    if size._replace(queries=size.queries - more).work >= least(size, settings, True).work:
        return None
    call = f"{size.queries} queries and {size.keys} keys in {size.heads} heads"
    return Short(f"outside a generation, {call} would not repay their probes, and neither keep nor min_tokens is given")


@functools.cache
def card_speed(device: torch.device) -> float:
    """Returns its speed in dense attention, over an H100's.

    The host's time is the same, so a slower card gains from less work.
    """
    if not torch.cuda.is_available():  # the tensors are fake
        return 1.0
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count / H100_SMS * SM_SPEEDS.get((card.major, card.minor), GEFORCE_SM_SPEED)
