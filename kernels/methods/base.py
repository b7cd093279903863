"""What a method is: a way to choose blocks, and all that the rest of the code needs to know about it."""

import abc
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..planning import Planner
from ..spec.checks import assert_near
from ..spec.layout import Layout
from ..spec.pattern import NARROW, block_means, cdiv
from ..spec.reasons import Reason
from ..spec.request import Plan, Request
from ..spec.settings import Settings


class Method(abc.ABC):
    """A new one needs `name`, `defaults` and `plan`. The other defaults suit a top-k over the tokens as they come."""

    name: ClassVar[str]  # of its preset
    defaults: ClassVar[Mapping[str, Any]]
    own_options: ClassVar[tuple[str, ...]] = ()  # which methods that do not list them refuse
    needs_grid: ClassVar[bool] = False  # then the grid shapes the pattern, and so it is part of a compiled graph
    takes_narrow_blocks: ClassVar[bool] = False
    stands_for_dense: ClassVar[bool] = False  # no model needs its selection, so it is no use without fast kernels

    # What it carries from one denoising step to a later one: a named tuple of tensors.
    carried_type: ClassVar[Any] = None
    # True where that belongs to one guidance branch and serves only the next step. Otherwise the branches share it,
    # and it lasts for `refresh_steps`.
    carries_by_branch: ClassVar[bool] = False

    # Options

    def settings(self, given: Mapping[str, Any]) -> Settings:
        """`given` has been checked one option at a time."""
        settings = Settings(**{**self.defaults, **given, "preset": self.name})
        if settings.block_size[1] == NARROW and not self.takes_narrow_blocks:
            raise ValueError(f"option 'block_size' must be (query, key), each 64 or 128, with preset {self.name!r}")
        return settings

    def for_training(self, settings: Settings) -> Settings:
        return dataclasses.replace(settings, with_lse=True, trains=True)

    def for_inputs(self, request: Request) -> Settings:
        """The settings that suit the sizes of one call."""
        return request.settings

    def with_grid(self, settings: Settings, found: Sequence[Any] = ()) -> Settings:
        """The settings of one call. `found` is a grid that was read from the graph: start, frames, height, width."""
        return settings

    def layout_options(self, layout: Layout) -> dict[str, Any]:
        """The options that follow from a model's layout, for a user who has not given them."""
        return {"protect": layout.protect}

    def label(self, settings: Settings) -> str:
        return f"{self.name}, keep {settings.keep}"

    # Inputs

    def fallback_reason(self, settings: Settings, queries: Any, keys: Any, pads_only: bool) -> Reason | None:
        """Why it cannot take a call, whose lengths may be symbolic. `pads_only`: any mask is key padding."""
        return None

    def check(self, q: Tensor, k: Tensor, settings: Settings, prior: Tensor | None) -> None:
        """Raises a ValueError for a caller's mistake, before anything is launched."""
        if prior is not None:
            raise ValueError(f"preset {self.name!r} takes no history and no scores")

    def saves(self, settings: Settings) -> bool:
        """Says whether the op returns its pattern. Without one, a backward pass plans again."""
        return True

    def pattern_shape(self, q: Tensor, k: Tensor, settings: Settings) -> tuple[int, ...]:
        return (*q.shape[:2], cdiv(q.shape[2], settings.block_size[0]), cdiv(k.shape[2], settings.block_size[1]))

    def saved_shape(self, q: Tensor, k: Tensor, settings: Settings, prior: Tensor | None) -> tuple[int, ...]:
        """Of the integers (batch, key heads, ...) that the op returns beside the pattern, for `rebuild` or a caller."""
        return (*k.shape[:2], 0)

    def workspace(self, request: Request) -> int:
        """The bytes that planning takes for each key head, beyond the pattern and its lists."""
        return 0

    # Planning

    @abc.abstractmethod
    def plan(self, request: Request, planner: Planner) -> Plan:
        """On a GPU this must not read a tensor on the host, or launch anything that the request does not decide."""

    def plan_dense(self, request: Request) -> Plan:
        """A plan that keeps every block, in the form that `rebuild` expects."""
        return Plan(request.whole())

    def restored(self, request: Request, pattern: Tensor, saved: Tensor) -> Any:
        """Returns the op's results as carried state, if `plan` can start from that. Otherwise `rebuild` is asked."""
        return None

    def rebuild(self, request: Request, blocks: Tensor, saved: Tensor) -> Plan:
        """The forward pass's plan, for the backward pass."""
        return Plan(request.problem(blocks))

    def variant(self, request: Request) -> Hashable:
        """Tells apart the requests for which `plan` takes other kernels, though their settings are the same."""
        return None

    def self_test(self, planner: Planner, like: Request) -> None:
        """Raises a SelfTestError unless the stages that `plan` uses work on the device of `like`."""
        with torch.device("cpu"):
            x = torch.randn(1, 2, 300, like.q.shape[3], generator=torch.Generator().manual_seed(0)).to(like.q.dtype)
            size = like.settings.block_size[0]
            assert_near(planner.block_moments(x.to(like.q.device), size)[:1], [block_means(x, size)])


def refuse_together(given: Mapping[str, Any], first: str, second: str) -> None:
    if first in given and second in given:
        raise ValueError(f"give option {first!r} or {second!r}, not both")
