"""The numbers and types of planning, shared by its Triton kernels and their PyTorch references."""

from typing import Any, NamedTuple

from torch import Tensor

from .settings import Grid
from .summaries import Clusters, Summaries

# Order
SAMPLES = 512  # tokens behind each statistic of a head
GOLDEN = 40503  # 65536 over the golden ratio
MEMBERS = 4  # the query heads of a group that its keys' directions are fitted to
SUBSPACE_ROUNDS = 2
WHITENING = 0.3  # a feature is divided by this power of its standard deviation, so that weak directions count too
SPLIT_ROUNDS = 4
WINDOW = 512  # longer runs are cut on multiples of this; shorter ones are halved
PROTECTED, ORDINARY, PADDING = 0, 1, 2  # classes of token, which sort in this order whatever their content
TRIAL_RUNS, TRIAL_RUN = 16, 128  # an order is judged on so many runs of so many tokens
TRIAL_SAMPLES = 64  # tokens of the other side, for each run
# Factors on the other orders' looseness. The sort flatters its own measure, so a near tie goes to the given order. But
# with a grid the call is part of a generation, in which a fixed order repeats its errors at every step.
HANDICAP, HANDICAP_WITH_GRID = 0.9, 1.25

POSITION_WEIGHT, LARGEST_POSITION_WEIGHT = 0.55, 4.0  # see `reference/statistics.py`
LOCALITY_QUERIES = 64

# Exact rows and outlying keys. Each has a priority, and those with the highest are picked.
PRIORITIES = 16  # 0 is never picked, and the highest is for the rows that users read
SPAN = 128  # tokens whose priorities are counted together
ODD_RATIO, ODD_PRIORITY = 2.0, 5  # a row this many times the typical squared distance from its centre is odd
RISK_PRIORITY, LEAST_RISK = 11, 2.0**-8  # the priority of a risk of 1. It rises by 1 an octave
MISSED_WEIGHT = 1 / 8  # on an outlying key in a dropped block, is a risk of 1. The risk grows as its square
SHARE_RISK = 0.05  # a row's risk, for each unit of its summaries' share and of its logits' spread inside a block
ODD_ROWS = 48  # may be exact at any priority. From ODD_PRIORITY on, the number doubles with every second one
MOST_ODD_ROWS = 448
OUTLIERS = 128  # keys that every row is checked against
SURE_SHARE = 0.75  # of a priority's budget: odd rows that fit in it will be exact, so a probe among them does not count

# Score
SUB_BLOCK, FINE_SUB_BLOCK = 16, 8  # tokens that are pooled into one
BOOST, LARGEST_BOOST = 1.75, 8.0  # a sub-block's logit gains so many times its spread, about its best key's lead
SMALLEST_SPREAD = 1e-3
RANKS = 256  # a score is stored as one byte: 0 for a hidden block, 255 for one that must be kept
RANK_SHIFT, RANK_OFFSET = 21, 300  # a squared fp32 score's top bits: 8 ranks to an octave, and 208 for a score of 1
ROW_STEP = 7919  # ties between equal ranks are broken by a number made from row * ROW_STEP + column

# Density
PROBES = 128
PACKED_PROBES, SEGMENT_PROBES = 256, 16  # under a mask that may pack documents: in all, and at least in each
LEVELS = 16  # densities to try, from LOWEST_DENSITY to 1 in equal ratios
LOWEST_DENSITY = 1 / 128
NEARLY_ALL = 0.85  # from this share on a head keeps everything, which is no slower
CAUTION = 2.0  # standard errors of the sampled squared error that must fit within the target too
FLOOR = 0.01  # of the spread of the values that a row attends to: the least that an error is relative to
LEAST_WEIGHT = 0.02  # a row left with less of its weight counts as lost whole: what remains of it is rounding
ROUNDING_SHARE = 0.7  # of the target: a head that would lose more to 8 bits stays in 16
OWN_ROUNDING = 0.35  # of the dtype's epsilon, times the output: what dense attention is off by too
NOISE = 1e-5  # of the output: what the probes' own arithmetic is off by
FEWEST_PROBES = 4  # a segment with fewer keeps everything
CHOOSING, CHECKING = 1, 30011  # offsets into `scatter`, so that a pattern is checked on other rows than chose it
RECORD = 64  # the most keys whose sums a probe stores as one


# The count of heads has no say in these four, because it would change the rounding.


def row_shards(keys: int) -> int:
    """Programs that share the keys of an exact row."""
    return max(1, min(16 if keys <= 2**16 else 32, keys // 1024))


def slope_shards(keys: int) -> int:
    """Programs that share the samples of a slope."""
    return max(1, min(8, keys // 1024))


def fold(block: int, width: int) -> int:
    """Channels that a probe adds into one, so that its sums take about as much memory as the keys."""
    return min(128 // min(block, RECORD), width // 16)


def counted_every(ranks: Tensor) -> int:
    """A large pattern's histogram counts one diagonal in so many, which is enough for its thresholds."""
    return 4 if ranks.shape[2] * ranks.shape[3] > 2**15 else 1


def grid_variance(grid: Grid) -> float:
    """The mean squared distance of a grid's tokens from its centre."""
    return max(sum(size**2 - 1 for size in grid) / 12, 1e-3)


class Statistics(NamedTuple):
    """For each side, fp32 (batch, heads, width + 1, width): its sampled channels' covariance, and then their mean."""

    queries: Tensor
    keys: Tensor


class Description(NamedTuple):
    """What describes a token to the sort."""

    roles: str  # "q", "k", or "qk" for both at once
    directions: int  # 8 or 16, for each role
    grid: Grid | None = None  # with it, the position takes the place of the three weakest query directions
    grid_start: int = 0
    scale: float = 1.0  # of the softmax


class Reads(NamedTuple):
    """The rows that are exact because users read them: so many of the first and of the last."""

    first: int
    last: int
    places: Tensor | None = None  # int32 (batch or 1, key heads or 1, tokens): the running count of real tokens

    def capacity(self, queries: int) -> int:
        """The most rows that may be exact, with the odd ones."""
        return self.first + self.last + min(MOST_ODD_ROWS, queries // 64)


class Priorities(NamedTuple):
    levels: Tensor  # uint8 (batch, heads, tokens in whole spans)
    counts: Tensor  # uint8 (batch, heads, spans, PRIORITIES)


class Budget(NamedTuple):
    """How many tokens may be picked down to a priority: `fixed`, and `base` or more of the rest, up to `capacity`."""

    fixed: int
    base: int
    capacity: int

    @staticmethod
    def of_rows(reads: Reads, queries: int) -> "Budget":
        return Budget(reads.first + reads.last, ODD_ROWS, reads.capacity(queries))


class Segments(NamedTuple):
    """Sets of rows that must each meet the target by themselves. Tensors are (batch or 1, heads or 1, ...)."""

    probes: Tensor  # int32 (..., probes): slots
    of_probes: Tensor  # int32 (..., probes): each one's segment
    members: Tensor  # bool (..., query blocks, segments + 1): the last stands for rows that nothing measures


class Aim(NamedTuple):
    """What a call's error is held to."""

    target: Tensor  # one fp32 number. Kernels read it, so a step's target is no part of a call's signature
    segments: Segments | None  # None is one segment, with PROBES rows spread over it
    reads_lse: bool  # whether the error of the log-sum-exp counts too

    @property
    def segment_count(self) -> int:
        return 1 if self.segments is None else self.segments.members.shape[3] - 1


class Sloped(NamedTuple):
    """Asks for a slope."""

    keys: Tensor | None = None  # bool (batch or 1, key heads or 1, tokens): those to fit it to, if not all


class Summarised(NamedTuple):
    """What one pass over the keys and values gives."""

    k: Tensor  # in order
    v: Tensor
    summaries: Summaries
    clusters: Clusters
    value_norms: Tensor  # fp32 (batch, key heads, keys in whole spans): each value's squared distance from their mean
    sloped: Sloped | None


class Moments(NamedTuple):
    means: Tensor  # fp32 (batch, heads, blocks, dim)
    powers: Any  # the mean squares, if they were asked for
    ordered: Any  # a copy of the tokens in order, likewise


class Pooled(NamedTuple):
    """The ordered keys in sub-blocks."""

    means: Tensor  # (batch, key heads, sub-blocks, dim)
    # Both (batch, key heads, sub-blocks), in base 2. The spread is how far a key's logit lies from its sub-block's.
    log_masses: Tensor  # added to a mean key's logit for its sub-block's mass: the count of real keys, and the spread
    log_stakes: Tensor  # the same, times the spread: how much a summary key would get wrong
    pinned: Tensor  # bool (batch, key heads, key blocks): holds token 0, a frequent sink
    priorities: Priorities  # by how far each key lies from its sub-block's mean


class Ranking(NamedTuple):
    ranks: Tensor  # uint8 (batch, heads, query blocks, key blocks)
    histogram: Tensor  # int32 (batch, heads, RANKS), of the visible blocks: see `counted_every`


class Choice(NamedTuple):
    shares: Tensor  # fp32 (batch, heads, segments): of the blocks, to keep
    native: Tensor | None  # bool (batch, heads), in a call in 8 bits: whether the head must stay in 16


class Pins(NamedTuple):
    """Blocks that must be kept, beside the partial ones."""

    keys: Tensor | None  # bool (batch or 1, key heads or 1, key blocks)
    queries: Tensor | None  # bool (batch or 1, key heads or 1, query blocks)
    band: int  # blocks of each row that end on the diagonal
    lag: int = 0  # blocks by which the diagonal lies to the right, as it does in a later chunk of a prompt
