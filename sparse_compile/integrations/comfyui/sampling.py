"""One sampler's pass as a part of a generation, and which pass made a latent."""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_compile.integrations.comfyui import workflow
from sparse_compile.kernels.runtime.calls import Call
from sparse_compile.kernels.runtime.observers import Log
from sparse_compile.schedule.steps import Generation, Schedule, logger

REMEMBERED = 32  # passes, for reports and for the samplers that go on from them


@dataclasses.dataclass(frozen=True)
class Story:
    """What has been done to a latent, by one sampler or by several on one schedule."""

    sigmas: Sequence[float]
    starts: bool  # whether the first of these steps is the schedule's first
    calls: Sequence[Call] = ()
    notes: Sequence[str] = ()


class _Key(NamedTuple):
    latent: Hashable  # its values. ComfyUI keeps nothing else from one node to the next, or in its cache
    origin: Hashable  # the sampler, with all that led to it
    patch: Hashable


_stories: collections.OrderedDict[_Key, Story] = collections.OrderedDict()


def story_of(latent: Any) -> Story | None:
    """Finds the pass that made these values."""
    fingerprint = _fingerprint(latent)
    return _latest(lambda key: key.latent == fingerprint)


def story_by(patch: Hashable) -> Story | None:
    """Finds a patch's latest pass, for a latent that has been changed since."""
    return _latest(lambda key: key.patch is patch)


def remember(latent: Any, story: Story, patch: Hashable = None) -> None:
    _stories[key := _Key(_fingerprint(latent), workflow.origin(), patch)] = story
    _stories.move_to_end(key)
    if len(_stories) > REMEMBERED:
        _stories.popitem(last=False)


def _latest(matches: Callable[[_Key], bool]) -> Story | None:
    """Only a sampler upstream of the running node counts: an earlier workflow may have made the same values."""
    upstream = workflow.origins_upstream()
    if key := next((key for key in reversed(_stories) if key.origin in upstream and matches(key)), None):
        _stories.move_to_end(key)
    return _stories[key] if key else None


def _fingerprint(latent: Any) -> Hashable:
    """Video with sound is nested outside a sampler and packed inside it. A node may round it to fp16."""
    values = torch.cat([part.flatten(1) for part in (latent.unbind() if latent.is_nested else [latent])], 1)
    return hashlib.sha256(values.detach().half().cpu().numpy().tobytes()).digest()


def story_before(sigmas: Sequence[float], noise: Tensor, latent: Tensor, model_sampling: Any) -> Story:
    """Returns the steps before these.

    A sampler that goes on from another adds no noise, or starts at its last level.
    """
    earlier = story_of(latent)
    if earlier and sigmas[0] > sigmas[-1] and math.isclose(earlier.sigmas[-1], sigmas[0], rel_tol=1e-4):
        return earlier
    from_the_top = sigmas[0] >= 0.999 * float(model_sampling.sigma_max)
    return Story(sigmas[:1], starts=from_the_top or bool(noise.any()))


class Sampling:
    """A pass that is running. It owns all that is carried between steps, so an interrupted one leaves nothing."""

    def __init__(
        self,
        schedule: Schedule,
        sigmas: Sequence[float],
        before: Story | None = None,
        model_sampling: Any = None,
        log: Log | None = None,
        shape: Sequence[int] = (),
    ) -> None:
        self.before, self.shape = before or Story(sigmas[:1], starts=True), tuple(shape)
        self.first, self.sigmas = len(self.before.sigmas) - 1, [*self.before.sigmas[:-1], *sigmas]
        self.generation = Generation(
            schedule,
            len(self.sigmas) - 1,
            self.sigmas,
            flow=None if model_sampling is None else float(model_sampling.sigma_max) <= 1,
            starts=self.before.starts,
            ends=model_sampling is None or sigmas[-1] <= float(model_sampling.sigma_min),
            log=log,
        )
        self.notes: list[str] = []
        self.is_chained: bool | None = None  # whether an override that a later node set calls ours
        self.dense_speed = 1.0  # of the user's kernel, over SDPA's
        self.saw_picture = False  # whether any of the picture's attention came through the hook

    def warn(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            logger.warning("sparse_attn: %s", note)

    def step_at(self, sigma: float) -> int:
        if self.sigmas[0] < self.sigmas[-1]:  # an inversion
            return sum(level <= sigma * (1 + 1e-4) for level in self.sigmas[1:-1])
        return max(self.first, self.generation.step_at(sigma))

    def finish(self) -> Story:
        calls, speed = self.generation.log.calls if self.generation.log else [], self.dense_speed
        calls[:] = [dataclasses.replace(x, work=x.work and x.work._replace(dense_speed=speed)) for x in calls]
        self.generation.finish()  # which logs them
        if self.dense_speed > 1:
            self.notes.append(f"Your dense kernel is about {self.dense_speed:g}x as fast as SDPA")
        return Story(self.sigmas, self.before.starts, [*self.before.calls, *calls], [*self.before.notes, *self.notes])
