"""What every method is given, and what it returns."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .masks import Mask
from .pattern import NARROW, WIDE_BLOCKS, cdiv, to_slots
from .planning import Summarised
from .precision import NATIVE, PRECISIONS
from .problem import Problem
from .settings import Grid, Settings

Tensors = dict[str, Tensor]  # results by name


class Hints(NamedTuple):
    """What a host knows of a call. A method may do better with it, and is right without it."""

    grid: Grid | None = None  # of the video's or the image's tokens
    grid_start: int = 0
    strictness: float = 1.0  # the share of `target_error` that this denoising step aims for, at most 1
    dense_speed: float = 1.0  # of the host's dense kernel, over SDPA's


class Heads(NamedTuple):
    """Some of a call's `total` key heads, with their query heads: two slices, or two columns of indices."""

    samples: Any
    key_heads: Any
    total: int

    @staticmethod
    def every(total: int) -> "Heads":
        return Heads(None, None, total)

    def of(self, x: Tensor) -> Tensor:
        """Takes them out of a tensor (batch or 1, heads or key heads or 1, ...). Indices make each a sample."""
        if self.samples is None or x.shape[:2] == (1, 1):
            return x
        if isinstance(self.samples, slice):
            return x[self._slices(x)]
        parts = x.unflatten(1, (self.total if x.shape[1] > 1 else 1, -1))
        return parts[self.samples % len(x), self.key_heads % parts.shape[1]].flatten(1, 2)

    def put(self, x: Tensor, part: Tensor) -> None:
        if isinstance(self.samples, slice):
            x[self._slices(x)] = part
        else:
            x.unflatten(1, (self.total, -1))[self.samples, self.key_heads] = part[:, None]

    def _slices(self, x: Tensor) -> tuple[slice, slice]:
        start, stop, _ = self.key_heads.indices(self.total)
        group = x.shape[1] // self.total
        heads = slice(start * group, stop * group) if x.shape[1] > 1 else slice(None)
        return self.samples if len(x) > 1 else slice(None), heads


@dataclasses.dataclass
class Request:
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float  # positive
    mask: Mask
    settings: Settings
    prior: Tensor | None = None  # (batch, heads, ...), from the caller: H3's history, or Veda's scores
    hints: Hints = dataclasses.field(default_factory=Hints)
    carries: bool = False  # whether a later denoising step will get what the plan leaves
    carried: Any = None  # what an earlier one left: the method's own named tuple of tensors
    is_trusted: bool = False  # whether the host will go on without waiting for the check of that
    target: Tensor | None = None  # one fp32 number: the error that this call aims for
    softcap: float | None = None

    @property
    def valid_queries(self) -> Tensor | None:
        return self.mask.valid_queries(self.q.shape[2], self.k.shape[2], self.k.shape[1])

    @property
    def trains_causally(self) -> bool:
        """Whether a row's result must not depend on a later token, not even through the choice of blocks."""
        return bool(self.settings.trains) and self.mask.depends_on_query

    def part(self, heads: Heads) -> "Request":
        (q, k, v), prior = map(heads.of, (self.q, self.k, self.v)), None if self.prior is None else heads.of(self.prior)
        carried = self.carried and self.carried._make(x if x is None else heads.of(x) for x in self.carried)
        return dataclasses.replace(self, q=q, k=k, v=v, mask=self.mask.part(heads.of), prior=prior, carried=carried)

    def states(self, mask: Mask, queries: int | None = None, keys: int | None = None) -> Tensor:
        queries, keys = queries or self.q.shape[2], keys or self.k.shape[2]
        return mask.block_states(queries, keys, self.settings.block_size, self.q.device)

    def problem(self, blocks: Tensor | None) -> Problem:
        """Returns the problem in the tokens' own order. `blocks` may be broadcast, or left to be set."""
        block_size, precision = self.settings.block_size, PRECISIONS[self.settings.precision]
        # 8 bits need centred keys, which would move a softcap. A GPU has fp32 only where nothing may be rounded.
        if self.softcap is not None or (self.q.is_cuda and self.q.element_size() > 2):
            precision = NATIVE
        rows = cdiv(self.q.shape[2], block_size[0])
        if blocks is not None and blocks.shape[:3] != (*self.q.shape[:2], rows) and blocks.shape[2] <= rows:
            blocks = blocks.expand(*self.q.shape[:2], rows, -1)
        pattern: Any = None if blocks is None else blocks.contiguous()
        tensors = self.q, self.k, self.v
        return Problem(*tensors, self.scale, self.mask, pattern, block_size, precision=precision, softcap=self.softcap)

    def whole(self) -> Problem:
        """Returns dense attention as a problem."""
        if self.settings.block_size[1] == NARROW:
            return dataclasses.replace(
                self, settings=dataclasses.replace(self.settings, block_size=WIDE_BLOCKS)
            ).whole()
        return self.problem(self.states(self.mask))

    def reordered(
        self,
        blocks: Tensor,
        q_order: Tensor,
        k_order: Tensor,
        has_gaps: bool,
        k: Tensor | None = None,
        v: Tensor | None = None,
    ) -> Problem:
        """`k` and `v` are the keys and values in order, where the caller has them already."""
        k, v = (to_slots(x, k_order) if ordered is None else ordered for x, ordered in ((self.k, k), (self.v, v)))
        mask = self.mask.reordered(k_order, self.q.shape[1], has_gaps)
        return dataclasses.replace(self.problem(blocks), k=k, v=v, mask=mask, q_order=q_order)


class Plan(NamedTuple):
    problem: Problem
    k_order: Tensor | None = None
    carried: Any = None  # for a later denoising step
    saved: Tensor | None = None  # the op's fourth result: see `Method.saved_shape`
    pattern: Tensor | None = None  # its third, where that is not the problem's blocks
    summarised: Summarised | None = None  # what the problem's summaries were made from
    native: Tensor | None = None  # bool (batch, heads): those that stay in 16 bits, in a problem of fewer
    finish: Callable[[Tensor, Tensor], "Plan"] | None = None  # mends the output and the log-sum-exp, and completes this
    shares: Tensor | None = None  # (batch, heads, ...): of the blocks, that a target has just asked for
    errors: Tensor | None = None  # (batch, heads, segments): that an earlier call's pattern has left
