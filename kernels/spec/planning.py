"""The numbers and types of planning, shared by its Triton kernels and their PyTorch twins."""

from typing import Any, NamedTuple

from torch import Tensor

from .settings import Grid

# Order
SAMPLES = 512  # tokens behind each statistic of a head
GOLDEN = 40503  # 65536 over the golden ratio
MEMBERS = 4  # the query heads of a group that its keys' directions are fitted to
SUBSPACE_ROUNDS = 3
SPLIT_ROUNDS = 3
WINDOW = 512  # longer runs are cut on multiples of this; shorter ones are halved
PROTECTED, ORDINARY, PADDING = 0, 1, 2  # classes of token, which sort in this order whatever their content
TRIAL_RUNS, TRIAL_RUN = 16, 128  # an order is judged on so many runs of so many tokens
TRIAL_SAMPLES = 64  # tokens of the other side, for each run
# Factors on the other orders' looseness. The sort flatters its own measure, so a near tie goes to the given order. But
# with a grid the call is part of a generation, in which a fixed order repeats its errors at every step.
HANDICAP, HANDICAP_WITH_GRID = 0.9, 1.25

# Summaries
SLOPE_BLOCKS = 128  # key blocks that the slope is fitted to

# Exact rows
ODD_RATIO = 2.0  # a row is odd from this many times the typical distance from its sub-block's mean
ODD_LEVELS = 8  # higher ratios to try, an octave apart
ODD_ROWS = 48  # may be exact at ODD_RATIO, and four times as many at each further level
MOST_ODD_ROWS = 448

# Score
SUB_BLOCK = 16
LARGEST_BOOST = 8.0  # cap on the spread that is added to a sub-block's logit
SMALLEST_SPREAD = 1e-3
RANKS = 256  # a score is stored as one byte: 0 for a hidden block, 255 for one that must be kept
RANK_SHIFT, RANK_OFFSET = 21, 300  # a squared fp32 score's top bits: 8 ranks to an octave, and 208 for a score of 1
ROW_STEP = 7919  # ties between equal ranks are broken by a number made from row * ROW_STEP + column

# Density
PROBES = 128
LEVELS = 32  # densities to try, from LOWEST_DENSITY to 1 in equal ratios
LOWEST_DENSITY = 1 / 64
CAUTION = 4.0  # standard errors of the sampled squared error that must fit within the target too
LEAST_WEIGHT = 0.02  # a row left with less of its weight counts as lost whole: what remains of it is rounding


# The count of heads has no say in these five, because it would change the rounding.


def shard_size(keys: int, block: int) -> int:
    """Key blocks that one program probes."""
    return max(512 // block, min(16, keys // block // 18))


def row_shards(keys: int) -> int:
    """Programs that share the keys of an exact row."""
    return max(1, min(32, keys // 512))


def slope_shards(keys: int) -> int:
    """Programs that share the samples of a slope."""
    return max(1, min(8, keys // 2048))


def fold(block: int, width: int) -> int:
    """Channels that a probe adds into one, so that narrow blocks' losses take no more memory than wide ones'."""
    return min(128 // block, width // 16)


def counted_every(ranks: Tensor) -> int:
    """A large pattern's histogram counts one diagonal in so many: atomic additions to one bin take turns."""
    return 4 if ranks.shape[2] * ranks.shape[3] > 2**15 else 1


def grid_variance(grid: Grid) -> float:
    """The mean squared distance of a grid's tokens from its centre."""
    return max(sum(size**2 - 1 for size in grid) / 12, 1e-3)


class Statistics(NamedTuple):
    """For each side, fp32 (batch, heads, width + 2, width): its sampled channels' covariance, mean and variance."""

    queries: Tensor
    keys: Tensor


class Description(NamedTuple):
    """What describes a token to the sort."""

    roles: str  # "q", "k", or "qk" for both at once
    directions: int  # 8 or 16, for each role
    grid: Grid | None = None  # with it, the position takes the place of the three weakest query directions
    grid_start: int = 0


class Ends(NamedTuple):
    """How many of the first and of the last real queries are exact, because users read them."""

    first: int
    last: int


class Rows(NamedTuple):
    exact: Tensor  # int32 (batch, heads, capacity): slots, then -1s
    probes: Tensor  # int32 (batch, heads, PROBES): slots spread over the other real queries
    share: Tensor  # fp32 (batch, heads): of the rows, that are exact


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
    histogram: Tensor  # int32 (batch, heads, RANKS), of the visible blocks: see `counted_every`


class Pins(NamedTuple):
    """Blocks that must be kept, beside the partial ones."""

    keys: Tensor  # bool (batch, key heads, key blocks)
    queries: Tensor | None  # bool (batch or 1, key heads or 1, query blocks)
    band: int  # blocks of each row that end on the diagonal
    lag: int = 0  # blocks by which the diagonal lies to the right, as it does in a later chunk of a prompt
