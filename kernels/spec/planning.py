"""The numbers and types of planning, shared by its Triton kernels and their PyTorch twins."""

from typing import Any, NamedTuple

from torch import Tensor

# Order
SAMPLES = 512  # tokens behind each statistic of a head
GOLDEN = 40503  # 65536 over the golden ratio
DIRECTIONS = 8  # that describe a token as a key, and as many again as a query
SUBSPACE_ROUNDS = 3
SPLIT_ROUNDS = 3
WINDOW = 512  # longer runs are cut on multiples of this; shorter ones are halved
PROTECTED, ORDINARY, PADDING = 0, 1, 2  # classes of token, which sort in this order whatever their content

# Score
SUB_BLOCK = 16
LARGEST_BOOST = 8.0  # cap on the spread that is added to a sub-block's logit
SMALLEST_SPREAD = 1e-3
RANKS = 256  # a score is stored as one byte: 0 for a hidden block, 255 for one that must be kept
RANKS_PER_OCTAVE = 8
RANK_OF_ONE = 208
ROW_STEP = 7919  # ties between equal ranks are broken by a number made from row * ROW_STEP + column

# Density
PROBES = 128
LEVELS = 32  # densities to try, from LOWEST_DENSITY to 1 in equal ratios
LOWEST_DENSITY = 1 / 64
CAUTION = 4.0  # standard errors of the sampled squared error that must fit within the target too
LEAST_WEIGHT = 0.02  # a row left with less of its weight counts as lost whole: what remains of it is rounding


def shard_size(blocks: int) -> int:
    """Key blocks that one program probes. The count of heads has no say, because it would change the rounding."""
    return max(4, min(16, blocks // 18))


class Moments(NamedTuple):
    means: Tensor  # fp32 (batch, heads, blocks, dim)
    powers: Any  # the mean squares, if they were asked for
    ordered: Any  # a copy of the tokens in order, likewise


class Pooled(NamedTuple):
    """What one pass over the ordered keys and values gives. Only `k` and `v` can hold a NaN or an infinity."""

    k: Tensor
    v: Tensor
    summaries: tuple[Tensor, Tensor]
    means: Tensor  # (batch, key heads, sub-blocks, dim)
    # Both (batch, key heads, sub-blocks), in base 2. The spread is how far a key's logit lies from its sub-block's.
    log_masses: Tensor  # added to a mean key's logit for its sub-block's mass: the count of real keys, and the spread
    log_stakes: Tensor  # the same, times the spread: how much a summary key would get wrong
    pinned: Tensor  # bool (batch, key heads, key blocks): holds token 0, a frequent sink, or something not finite


class Ranking(NamedTuple):
    ranks: Tensor  # uint8 (batch, heads, query blocks, key blocks)
    histogram: Tensor  # int32 (batch, heads, RANKS), of the visible blocks


class Pins(NamedTuple):
    """Blocks that must be kept, beside the partial ones."""

    keys: Tensor  # bool (batch, key heads, key blocks)
    queries: Tensor | None  # bool (batch or 1, key heads or 1, query blocks)
    band: int  # blocks of each row that end on the diagonal
