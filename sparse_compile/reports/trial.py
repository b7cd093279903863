"""Calls models on one set of inputs, for their outputs, time and peak memory."""

import contextlib
import copy
import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_compile.kernels.private import tree_leaves
from sparse_compile.reports.state import Keeper

TIMED_SECONDS = 1.0
FEWEST_RUNS, MOST_RUNS = 3, 20


class Trial:
    """Calls models on copies of the inputs, which a cache or a generator among them would change, and with one seed.

    The first call shows which parameters the model writes to. So it must not be compiled, and its time says little.
    """

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.keeper, self.is_first, self.inputs = Keeper(model), True, (args, kwargs)
        weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
        devices = itertools.chain(
            (x.device for x in itertools.chain(tensors_in(self.inputs), weights)),
            [getattr(model, "_execution_device", None)],  # a pipeline's, also when it is offloaded
        )
        self.gpu = next((device for device in devices if device and device.type == "cuda"), None)

    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.gpu) if self.gpu else "the CPU"

    def fresh_inputs(self) -> Any:
        copies = {id(x): x.detach().clone() for x in tensors_in(self.inputs)}
        callbacks = {id(x): x for key, x in self.inputs[1].items() if key.startswith("callback")}
        return copy.deepcopy(self.inputs, copies | callbacks)

    def call(self, model: Callable[..., Any]) -> Any:
        args, kwargs = self.fresh_inputs()
        with self._undone():
            return model(*args, **kwargs)

    def outputs(self, model: Callable[..., Any]) -> list[Tensor]:
        """Returns the floating-point outputs, on the CPU."""
        if not (found := [x.cpu().clone() for x in tensors_in(self.call(model)) if x.is_floating_point()]):
            raise ValueError("the model returned no floating-point tensor to compare")
        return found

    def median_seconds(self, model: Callable[..., Any]) -> float:
        times: list[float] = []
        while len(times) < FEWEST_RUNS or (sum(times) < TIMED_SECONDS and len(times) < MOST_RUNS):
            times.append(self.timed(model)[0])
        return statistics.median(times)

    def timed(self, model: Callable[..., Any]) -> tuple[float, Any]:
        """Returns the seconds of one call, and its result."""
        args, kwargs = self.fresh_inputs()
        with self._undone():
            start = self._now()
            result = model(*args, **kwargs)
            return self._now() - start, result

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        """Every run starts from the same model and the same random state."""
        watch, self.is_first = self.keeper if self.is_first else contextlib.nullcontext(), False
        with self.keeper.undone(), torch.random.fork_rng([self.gpu] if self.gpu else []), watch:
            yield

    def _now(self) -> float:
        if self.gpu:
            torch.cuda.synchronize(self.gpu)
        return time.perf_counter()

    def peak_memory(self, model: Callable[..., Any]) -> int:
        args, kwargs = self.fresh_inputs()
        with self._undone():
            if self.gpu:
                torch.cuda.reset_peak_memory_stats(self.gpu)
                before = torch.cuda.memory_allocated(self.gpu)
                model(*args, **kwargs)
                return torch.cuda.max_memory_allocated(self.gpu) - before
            with torch.autograd.profiler.profile(profile_memory=True) as profile:  # the CPU allocator keeps no peak
                model(*args, **kwargs)
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        return max(itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def relative_error(got: Sequence[Tensor], want: Sequence[Tensor]) -> float:
    """An infinity that both have, such as a masked logit, is no error."""
    lost = torch.stack([(a.double() - b.double()).where(a != b, 0).norm() for a, b in zip(got, want)]).norm()
    size = torch.stack([b.double().where(~b.isinf(), 0).norm() for b in want]).norm()
    return float(lost / size.clamp(min=1e-30))


def tensors_in(tree: Any) -> list[Tensor]:
    found = []
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif dataclasses.is_dataclass(leaf):
            found += tensors_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return found
