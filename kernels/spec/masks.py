"""Which keys a query may see, and what that makes of each block."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .pattern import FULL, PARTIAL, cdiv, for_heads, per_block, to_slots

HIDING_BIAS = -9000.0  # at or under this a key's weight is 0 in fp32; older models mask with -10000
LARGEST_KEY_BIAS = 64.0  # a summary's log weight is fp16, which holds a head's top bias well enough up to this size


@dataclasses.dataclass(frozen=True)
class Mask:
    """The intersection of three optional parts. Every tensor has four dimensions, and any may be broadcast.

    Causality, windows and packed documents all compare a number of the key's with a range of the query's. As
    `labels` and `bounds` they need no queries x keys tensor.
    """

    values: Tensor | None = None  # (batch, heads, queries, keys): bool, or a float bias, which comes alone
    labels: Tensor | None = None  # integers (batch, heads, rules, keys)
    bounds: Tensor | None = None  # (batch, heads, queries, 2 * rules): the least and greatest label that a row sees
    causal: bool = False
    floor: Tensor | None = None  # (batch, heads, queries, 1), beside a bias: see `Mask.of`

    @staticmethod
    def of(values: Tensor | None, labels: Tensor | None, bounds: Tensor | None, causal: bool, keys: int) -> "Mask":
        if values is None:
            return Mask(None, labels, bounds, causal)
        for dim in range(3):
            if values.stride(dim) == 0:
                values = values.narrow(dim, 0, min(1, values.shape[dim]))
        values = values.expand(-1, -1, -1, keys)
        if values.dtype == torch.bool:
            return Mask(values, labels, bounds, causal)
        # A row of nothing but finfo.min is not empty in SDPA: it weighs all its keys. Subtracting the row's
        # top bias keeps that result, and keeps its log-sum-exp small enough to hold any precision.
        largest = values.amax(3, keepdim=True).to(torch.promote_types(values.dtype, torch.float32))
        return Mask(values, labels, bounds, causal, largest.where((largest <= HIDING_BIAS) & largest.isfinite(), 0))

    @property
    def is_empty(self) -> bool:
        return self.values is None and not self.depends_on_query

    @property
    def depends_on_query(self) -> bool:
        return self.causal or self.may_pack

    @property
    def may_pack(self) -> bool:
        """Whether it can keep documents or images apart."""
        return self.labels is not None or (self.values is not None and self.values.shape[2] > 1)

    @property
    def kind(self) -> Hashable:
        """Masks of one kind need the same compiled kernels."""
        values = None if self.values is None else (self.values.dtype, self.values.shape[2] > 1)
        return values, self.labels is not None, self.causal

    @property
    def has_key_bias(self) -> bool:
        return self.floor is not None and not self.depends_on_query

    def key_bias(self) -> Tensor | None:
        """Finite fp32 (batch or 1, heads or 1, keys): what a float mask of one row adds to each key's logit."""
        if self.values is None or self.floor is None or not self.has_key_bias:
            return None
        return (self.values - self.floor)[:, :, 0].float().nan_to_num().clamp(HIDING_BIAS, -HIDING_BIAS)

    def droppable(self, states: Tensor, block: int) -> Tensor:
        """Returns `states` with FULL for the blocks that only a key bias made PARTIAL: a summary can hold that."""
        if (bias := self.key_bias()) is None:
            return states
        fits = bias.amax(2, keepdim=True).abs() <= LARGEST_KEY_BIAS
        is_seen = per_block(F.pad((bias > HIDING_BIAS) & fits, (0, -bias.shape[2] % block)), block, 2, torch.all)
        return states.maximum(is_seen[:, :, None].byte() * FULL)

    def allows_reordering(self, key_heads: int) -> bool:
        return not self.depends_on_query and (self.values is None or self.values.shape[1] in (1, key_heads))

    def valid_keys(self, key_heads: int) -> Tensor | None:
        """Bool (batch or 1, key heads or 1, keys), false for padding. None where the mask names no padding."""
        if self.values is None or self.values.shape[2] > 1 or self.values.shape[1] not in (1, key_heads):
            return None
        row = self.values if self.floor is None else ~(self.values - self.floor <= HIDING_BIAS)
        return row[:, :, 0]

    def valid_queries(self, queries: int, keys: int, key_heads: int) -> Tensor | None:
        """The same for queries, by a guess: false where the token at a query's own place is hidden as a key."""
        is_chunk = queries < keys and self.depends_on_query and not self.causal  # the last tokens of a prompt so far
        if self.values is None or not (queries == keys or is_chunk):
            return None
        if self.values.shape[2] == 1:
            valid = self.valid_keys(key_heads)
            return None if valid is None else valid[..., keys - queries :]
        own = self.values[..., keys - queries :]
        seen = torch.stack([own.diagonal(0, 2, 3), own[:, :, 0], own[:, :, -1]])  # by itself, or by either end's row
        return (seen if self.floor is None else seen > HIDING_BIAS).any(0).any(1, keepdim=True)

    def part(self, cut: Callable[[Tensor], Tensor]) -> "Mask":
        """Returns the mask of some heads, which `cut` takes out of a tensor."""
        values, labels, bounds, floor = (
            x if x is None else cut(x) for x in (self.values, self.labels, self.bounds, self.floor)
        )
        return Mask(values, labels, bounds, self.causal, floor)

    def for_rows(self, rows: Tensor, keys: int) -> "Mask":
        """Returns the mask of the queries that `rows` (batch, heads, count) lists. An entry of -1 may see anything."""
        index, labels = rows.clamp(min=0).long()[..., None], self.labels
        values, bounds, floor = (
            x if x is None or x.shape[2] == 1 else x.take_along_dim(index, 2)
            for x in (self.values, self.bounds, self.floor)
        )
        if self.causal:
            places, seen = torch.arange(keys, device=rows.device)[None, None, None], F.pad(index, (1, 0))
            labels = places if labels is None else torch.cat([labels, places.expand(*labels.shape[:2], 1, -1)], 2)
            bounds = seen if bounds is None else torch.cat([bounds.expand(*rows.shape, -1), seen], 3)
        return Mask(values, labels, bounds, False, floor)

    def reordered(self, order: Tensor, heads: int, has_gaps: bool) -> "Mask":
        """A mask that allows reordering, for keys put in `order`. Empty slots are hidden."""
        if self.values is None:
            return Mask((order >= 0)[:, :, None]) if has_gaps else self
        leading = torch.broadcast_shapes(order.shape[:2], self.values.shape[:2])
        row = to_slots(self.values[:, :, 0].expand(*leading, -1), order)
        if self.floor is not None:
            row = row.masked_fill(order < 0, -torch.inf)
        return dataclasses.replace(self, values=for_heads(row, heads)[:, :, None])

    def block_states(self, queries: int, keys: int, block_size: tuple[int, int], device: torch.device) -> Tensor:
        """SKIP, PARTIAL or FULL: uint8 (batch or 1, heads or 1, query blocks or 1, key blocks)."""
        states = torch.full((1, 1, 1, cdiv(keys, block_size[1])), FULL, dtype=torch.uint8, device=device)
        if keys % block_size[1]:
            states[..., -1].fill_(PARTIAL)
        if self.causal:
            row, column = (torch.arange(count, device=device).view(1, 1, -1) for count in (queries, keys))
            states = states.minimum(_rule_states(column, torch.zeros_like(row), row, block_size))
        for rule in self._rules():
            states = states.minimum(_rule_states(*rule, block_size))
        if self.values is not None:
            states = states.minimum(self._value_states(self.values, block_size))
        return states

    def _rules(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        if self.labels is not None and self.bounds is not None:
            yield from zip(self.labels.unbind(2), self.bounds[..., ::2].unbind(3), self.bounds[..., 1::2].unbind(3))

    def _value_states(self, values: Tensor, block_size: tuple[int, int]) -> Tensor:
        low, high = (per_block(values, block_size[1], 3, reduce) for reduce in (torch.amin, torch.amax))
        if self.floor is not None:
            low, high = (low == 0) & (high == 0), ~(high - self.floor <= HIDING_BIAS)
        return per_block(high, block_size[0], 2, torch.amax).byte() + per_block(low, block_size[0], 2, torch.amin)

    def restrict(self, logits: Tensor, batch: Tensor, head: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Apply the mask to the logits of the pairs that the four index tensors name, once broadcast."""

        def at(x: Tensor, last: Tensor) -> Tensor:
            index = (batch, head, rows, last)  # the host would read an index that has no dimensions
            return x[tuple(i.clamp(max=n - 1) if n > 1 else i.new_zeros(1) for i, n in zip(index, x.shape))]

        zero = columns.new_zeros(())
        if self.values is not None and self.floor is not None:
            logits = logits + at(self.values, columns) - at(self.floor, zero)
        elif self.values is not None:
            logits = logits.where(at(self.values, columns), -torch.inf)
        for labels, least, greatest in self._rules():
            label = at(labels[:, :, None], columns)
            inside = (label >= at(least[..., None], zero)) & (label <= at(greatest[..., None], zero))
            logits = logits.where(inside, -torch.inf)
        return logits.where(columns <= rows, -torch.inf) if self.causal else logits

    def for_sdpa(self, q: Tensor, k: Tensor) -> tuple[Tensor | None, bool]:
        """SDPA's `attn_mask` and `is_causal`."""
        parts = [] if self.values is None else [self.values if self.floor is None else self.values.to(q.dtype)]
        for labels, least, greatest in self._rules():
            parts.append((labels[:, :, None] >= least[..., None]) & (labels[:, :, None] <= greatest[..., None]))
        if not parts:
            return None, self.causal
        if self.causal:
            parts.append(q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril())
        return functools.reduce(torch.logical_and, parts), False


def _rule_states(labels: Tensor, least: Tensor, greatest: Tensor, block_size: tuple[int, int]) -> Tensor:
    """From each block's extremes alone, so a block that hides every pair can still come out as PARTIAL."""
    both = (torch.amin, torch.amax)
    low, high = (per_block(labels, block_size[1], 2, reduce)[:, :, None] for reduce in both)
    least_low, least_high, greatest_low, greatest_high = (
        per_block(x, block_size[0], 2, reduce)[..., None] for x in (least, greatest) for reduce in both
    )
    some = (high >= least_low) & (low <= greatest_high)
    return some.byte() + ((low >= least_high) & (high <= greatest_low))
