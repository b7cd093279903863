"""What the methods that work on tiles of a grid share. Tokens outside every grid stay dense."""

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ..planning import Planner
from ..spec.layout import Layout
from ..spec.pattern import SKIP, cdiv, per_block, to_slots, token_flags
from ..spec.planning import Moments
from ..spec.reasons import NoGrid, OffGrid, Reason
from ..spec.request import Plan, Request
from ..spec.settings import Grid, Settings
from .base import Method, refuse_together
from .selection import grouped_product
from .tiling import block_count, last_token, tile_count, tile_order


class Tiled(Method):
    needs_grid = True
    needs_squares: ClassVar[bool] = False  # whether `scores` reads the blocks' mean squares

    @abc.abstractmethod
    def tile(self, frames: int) -> Grid:
        """Returns the shape of a tile in a lone grid."""

    @abc.abstractmethod
    def select(self, request: Request, scores: Tensor, visible: Tensor) -> Tensor:
        """Returns the kept pairs, as bools (batch, heads, tiles, tiles)."""

    def scores(self, request: Request, queries: Moments, keys: Moments, valid: Tensor | None) -> Tensor:
        """`valid` marks the slots that hold a key."""
        return request.scale * grouped_product(queries.means, keys.means)

    def order(self, settings: Settings, tokens: int, device: torch.device) -> Tensor:
        return tile_order(settings.spans, tokens, device)

    def settings(self, given: Mapping[str, Any]) -> Settings:
        refuse_together(given, "grid", "spans")
        refuse_together(given, "grid_start", "spans")
        if given.get("block_size", size := self.defaults["block_size"]) != size:
            raise ValueError(f"option 'block_size' must be {size}, the tile of preset {self.name!r}")
        return super().settings(given)

    def with_grid(self, settings: Settings, found: Sequence[Any] = ()) -> Settings:
        if settings.spans or not (found or settings.grid):
            return settings
        start, frames, height, width = found or (settings.grid_start or 0, *(settings.grid or ()))
        return dataclasses.replace(settings, spans=((start, (frames, height, width), self.tile(frames)),))

    def layout_options(self, layout: Layout) -> dict[str, Any]:
        grid = {"grid": layout.grid, "grid_start": layout.grid_start} if layout.grid else {}
        return super().layout_options(layout) | grid

    def fallback_reason(self, settings: Settings, queries: Any, keys: Any, pads_only: bool) -> Reason | None:
        if not settings.spans:
            return NoGrid(self.name, "")
        end, sizes = last_token(settings.spans), f"{queries} queries and {keys} keys"
        if guard_or_false(end > queries) and guard_or_false(end > keys):  # a mistake, as a missing grid is
            return NoGrid(self.name, f": this one ends at token {end}, and does not fit {sizes}")
        if not (guard_or_false(queries == keys) and guard_or_false(end <= queries)):  # such as cross-attention
            return OffGrid(f"the option 'grid', which ends at token {end}, does not fit {sizes}")
        if not pads_only:
            return OffGrid(f"preset {self.name!r} reorders tokens, so it takes no mask but key padding")
        return None

    def check(self, q: Tensor, k: Tensor, settings: Settings, prior: Tensor | None) -> None:
        if reason := self.fallback_reason(settings, q.shape[2], k.shape[2], pads_only=True):
            raise ValueError(reason)
        shape = (*q.shape[:2], *[sum(map(tile_count, settings.spans))] * 2)
        if prior is not None and (prior.shape != shape or prior.device != q.device):
            found = f"{tuple(prior.shape)} on {prior.device}"
            raise ValueError(f"scores has shape {found}, and these spans need {shape} on {q.device}")

    def pattern_shape(self, q: Tensor, k: Tensor, settings: Settings) -> tuple[int, ...]:
        return (*q.shape[:2], *[block_count(settings.spans, q.shape[2])] * 2)

    def workspace(self, request: Request) -> int:
        k, v = request.k, request.v
        blocks = math.prod(cdiv(k.shape[2], size) for size in request.settings.block_size)
        copies = k.shape[2] * (k.shape[3] + v.shape[3]) * k.element_size()
        return copies + 16 * blocks * request.q.shape[1] // k.shape[1]

    def plan(self, request: Request, planner: Planner) -> Plan:
        settings, tokens, size = request.settings, request.q.shape[2], request.settings.block_size[0]
        order = self.order(settings, tokens, request.q.device)
        slots, tiles = order.shape[2], sum(map(tile_count, settings.spans))
        valid = request.mask.valid_keys(request.k.shape[1])
        keys = planner.block_moments(request.k, size, order, valid, squares=self.needs_squares, copy=True)
        values = planner.block_moments(request.v, size, order, copy=True)
        blocks = order.new_empty(*request.q.shape[:2], slots // size, slots // size, dtype=torch.uint8)
        problem = request.reordered(blocks, order, order, slots > tokens, keys.ordered, values.ordered)
        states = request.states(problem.mask, slots, slots)

        scores = request.prior
        if scores is None:
            queries = planner.block_moments(request.q, size, order, squares=self.needs_squares)
            scores = self.scores(request, queries, keys, problem.mask.valid_keys(request.q.shape[1]))
        kept, visible = torch.ones_like(blocks, dtype=torch.bool), states[..., :tiles] != SKIP
        kept[:, :, :tiles, :tiles] = self.select(request, scores[:, :, :tiles, :tiles].float(), visible)
        if settings.protect:
            flags = to_slots(token_flags(settings.protect, tokens, order.device), order)
            protected = per_block(flags, size, 2, torch.any)
            kept |= protected[..., None] | protected[:, :, None]
        torch.mul(kept, states, out=problem.blocks)
        return Plan(problem, order)

    def plan_dense(self, request: Request) -> Plan:
        shape = self.pattern_shape(request.q, request.k, request.settings)
        plan = self._in_tiles(request, request.q.new_empty(shape, dtype=torch.uint8))
        plan.problem.blocks.copy_(request.states(plan.problem.mask, *[plan.problem.query_slots] * 2))
        return plan

    def rebuild(self, request: Request, blocks: Tensor, saved: Tensor) -> Plan:
        return self._in_tiles(request, blocks)

    def _in_tiles(self, request: Request, blocks: Tensor) -> Plan:
        order = self.order(request.settings, request.q.shape[2], blocks.device)
        return Plan(request.reordered(blocks, order, order, has_gaps=order.shape[2] > request.q.shape[2]), order)
