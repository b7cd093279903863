"""What is known of an attention call that has run, and how a list of them reads."""

import collections
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from ..spec.layout import Layout
from ..spec.precision import NATIVE
from ..spec.reasons import Reason, Short
from ..spec.tables import format_seconds, format_table
from .timing import Work

SHOWN_REASONS = 2  # in one row of the table
LITTLE_SKIPPED, LITTLE_SAVED = 0.5, 0.2  # shares of attention's work and time, under which a report gives advice
STALL_SECONDS, STALL_FACTOR = 0.25, 20  # no density makes a call this much slower than the median

TOO_DENSE = "The sparse calls kept most of their blocks. Raise 'target_error', or lower 'keep'"
TOO_SMALL = "Calls of this size do not repay their planning here. Raise 'min_tokens', so that they stay dense"
MOSTLY_PLANNING = "Planning takes most of the gain at this size. Longer sequences gain more"


@dataclasses.dataclass(frozen=True)
class Call:
    """One attention call. The per-head tensors are (batch, heads), on the CPU, and None for a dense call."""

    module: str
    sparse: bool
    density: float = 1.0  # the share of visible query-key pairs that were computed exactly
    estimated_error: float = 0.0  # the mean over heads of the relative L2 error on sampled rows
    reason: Reason | None = None  # why the call was dense
    path: str | None = None  # "hopper", "portable" or "plain"
    precision: str | None = None  # "native", or the 8-bit recipe of the heads that `head_bits` says ran in it
    head_bits: Tensor | None = dataclasses.field(default=None, repr=False)  # 8 or 16
    head_density: Tensor | None = dataclasses.field(default=None, repr=False)
    head_estimated_error: Tensor | None = dataclasses.field(default=None, repr=False)
    head_error: Tensor | None = dataclasses.field(default=None, repr=False)  # against dense, with `verify`
    kept_map: Tensor | None = dataclasses.field(default=None, repr=False)  # of the first head, with `verify`
    step: int | None = None  # the denoising step, where one was running
    layout: Layout | None = dataclasses.field(default=None, repr=False)  # that a measured call of a denoiser used
    measured: bool = dataclasses.field(default=True, repr=False)  # a log may measure only some, and the rest hold NaN
    seconds: float = dataclasses.field(default=math.nan, repr=False, compare=False)  # of a sparse call, where known
    work: Work | None = dataclasses.field(default=None, repr=False)  # the call's size, where known
    visited: float = dataclasses.field(default=math.nan, repr=False)  # the share of pairs that a dense kernel visits
    has_compiled: bool = dataclasses.field(default=False, repr=False, compare=False)  # its time includes a compile

    @property
    def error(self) -> float | None:
        """Returns the mean of `head_error`."""
        return 0.0 if not self.sparse else None if self.head_error is None else float(self.head_error.mean())

    @property
    def is_short(self) -> bool:
        """Says whether its size kept it dense, as that of a cross-attention to text does."""
        return isinstance(self.reason, Short)


@dataclasses.dataclass(frozen=True)
class Gain:
    """Whether sparsity helped. It is of the calls that are long enough to go sparse, with the dense ones among them."""

    skipped: float = 0.0  # the share of their work. NaN if no call was measured
    seconds_saved: float = 0.0  # against the dense kernel: negative for a loss, and NaN where it is not known
    dense_seconds: float = math.nan  # what that would have taken for them all
    reason: Reason | None = None  # where dense calls are most of the work that is left, the commonest reason
    compile_seconds: float = 0.0  # spent once, and so left out of the saving
    dense_kernel: str = "SDPA"

    @staticmethod
    def of(calls: Sequence[Call]) -> "Gain":
        """A call that lacks a figure takes the mean of its layer's calls, or else of all."""
        long = [call for call in calls if not call.is_short]
        if not (sparse := [call for call in long if call.sparse]):
            return Gain(reason=next((reason for reason, _ in reasons(long or calls)), None))
        visited = _filled(sparse, lambda call: call.visited, default=1.0)
        size = _filled(long, lambda call: call.work.weight if call.work else math.nan, default=1.0)

        estimate = functools.cache(Work.dense_seconds)

        def weight(call: Call) -> float:
            return size(call) * visited(call)

        def dense_seconds(call: Call) -> float:  # a kernel that skips hidden blocks is timed without a mask
            work = call.work and call.work._replace(is_masked=call.work.is_masked and visited(call) == 1)
            return estimate(work) * visited(call) if work else math.nan

        density = _filled(sparse, lambda call: call.density)
        timed = [call for call in sparse if not math.isnan(call.seconds)]
        usual = statistics.median([call.seconds / weight(call) for call in timed] or [math.nan])

        def is_stalled(call: Call) -> bool:  # a new length, too, can compile a kernel
            return call.has_compiled or call.seconds > STALL_SECONDS + STALL_FACTOR * usual * weight(call)

        pace = _filled(sparse, lambda call: math.nan if is_stalled(call) else call.seconds / weight(call))
        dense_pace = _filled(sparse, lambda call: dense_seconds(call) / weight(call))
        total, kept = sum(map(weight, long)), sum(weight(call) * density(call) for call in sparse)
        left_dense = sum(weight(call) for call in long if not call.sparse)
        return Gain(
            1 - (kept + left_dense) / total,
            sum(weight(call) * (dense_pace(call) - pace(call)) for call in sparse),
            sum(weight(call) * dense_pace(call) for call in long),
            reasons(long)[0][0] if left_dense > kept else None,
            sum(max(0, call.seconds - weight(call) * pace(call)) for call in filter(is_stalled, timed)),
            "your dense kernel" if any(call.work and call.work.dense_speed != 1 for call in sparse) else "SDPA",
        )

    @property
    def headline(self) -> str:
        """Reads as "Skipped 85% of attention's work, and saved about 12 s of SDPA's 20 s"."""
        return _headline(self.skipped, self.seconds_saved, self.dense_seconds, "about {}", self.dense_kernel + "'s {}")

    @property
    def advice(self) -> str:
        """Says what to change where little was saved, and is otherwise empty."""
        if not (self.skipped < LITTLE_SKIPPED or self.seconds_saved < LITTLE_SAVED * self.dense_seconds):
            return ""
        if self.reason:
            return f"The commonest reason to stay dense: {self.reason.with_remedy()}"
        return TOO_DENSE if self.skipped < LITTLE_SKIPPED else TOO_SMALL if self.seconds_saved <= 0 else MOSTLY_PLANNING


def measured_headline(skipped: float, seconds: float, dense_seconds: float) -> str:
    """Words the same for a model that was timed whole, both sparse and dense."""
    return _headline(skipped, dense_seconds - seconds, dense_seconds, "{}", "the dense run's {}")


def _headline(skipped: float, saved: float, dense: float, change_words: str, dense_words: str) -> str:
    share = "an unmeasured share" if math.isnan(skipped) else f"{max(0, skipped):.0%}"
    work = f"Skipped {share} of attention's work"
    if math.isnan(saved + dense):
        return work
    change, whole = change_words.format(format_seconds(abs(saved))), dense_words.format(format_seconds(dense))
    return f"{work}, but added {change} to {whole}" if saved < 0 else f"{work}, and saved {change} of {whole}"


def mean_density(calls: Iterable[Call]) -> float:
    """Averages over the calls that were long enough to go sparse, with the dense ones counted as 1."""
    return statistics.fmean([call.density for call in calls if not call.is_short] or [1.0])


def by_layer(calls: Iterable[Call]) -> dict[str, list[Call]]:
    layers = collections.defaultdict(list)
    for call in calls:
        layers[call.module].append(call)
    return dict(layers)


def reasons(calls: Iterable[Call]) -> list[tuple[Reason, int]]:
    """Lists why calls stayed dense, and how many for each reason, the commonest first."""
    return collections.Counter(call.reason for call in calls if call.reason).most_common()


def summary(calls: Sequence[Call]) -> str:
    """Says in one line whether sparsity helped, how many calls it took, and what to change if it helped little."""
    if not calls:
        return "no attention call was recorded"
    gain = Gain.of(calls)
    once = f"Compiling kernels took another {format_seconds(gain.compile_seconds)}" * (gain.compile_seconds >= 1)
    return ". ".join(filter(None, [gain.headline, tally(calls), once, layouts(calls), gain.advice]))


def layouts(calls: Iterable[Call]) -> str:
    """Names the commonest layouts that the calls used. It is empty unless they are a denoiser's."""
    found = [x for x, _ in collections.Counter(call.layout.describe() for call in calls if call.layout).most_common()]
    return f"Layout: {_first_few(found)}" if found else ""


def tally(calls: Sequence[Call]) -> str:
    """Counts the sparse calls among the long ones, and gives their mean density and error."""
    sparse, long, measured = sum(x.sparse for x in calls), sum(not x.is_short for x in calls), _measured(calls)
    if not long:
        return f"None of {len(calls):,} attention calls was long enough to go sparse"
    line = f"{sparse:,} of {long:,} long attention calls were sparse"
    density, error, _ = _means(measured)
    sample = f" (means over a sample of {len(measured):,})" if len(measured) < sparse else ""
    figures = " and ".join(f"{name} {x}" for name, x in (("density", density), ("estimated error", error)) if x)
    return f"{line}, with {figures}{sample}" if figures else line


def table(calls: Sequence[Call]) -> str:
    """Returns one row for each layer, with means over its sparse calls."""
    if not calls:
        return ""
    rows = [["layer", "calls", "sparse", "density", "estimated error", "true error", "8 bits", "dense because"]]
    for module, own in by_layer(calls).items():
        counts, why = (str(len(own)), str(sum(call.sparse for call in own))), _first_few([x for x, _ in reasons(own)])
        rows.append([module or "(top level)", *counts, *_means(_measured(own)), _in_8_bits(own), why])
    header, *body = zip(*(column for column in zip(*rows) if any(column[1:])))
    return format_table(header, body)


def site_table(sites: Sequence[Any]) -> str:
    """Returns one row for each `Site` of the pass, and then the remedies."""
    if not sites:
        return "No attention was found."
    rows = [(site.module or "(top level)", site.shape, site.outcome) for site in sites]
    remedies = dict.fromkeys(f"{site.reason.remedy}." for site in sites if site.reason and site.reason.remedy)
    count = f"{sum(site.rewritten for site in sites)} of {len(sites)} rewritten"
    return "\n".join(
        [format_table(("module", "batch x heads x queries x keys x dim", "outcome"), rows), *remedies, count]
    )


def _filled(
    calls: Sequence[Call], figure: Callable[[Call], float], default: float = math.nan
) -> Callable[[Call], float]:
    """Returns `figure`, with a mean over `calls` in place of each NaN."""

    def mean(own: Iterable[Call], otherwise: float) -> float:
        return statistics.fmean([x for x in map(figure, own) if not math.isnan(x)] or [otherwise])

    overall = mean(calls, default)
    layers = {module: mean(own, overall) for module, own in by_layer(calls).items()}
    return lambda call: layers.get(call.module, overall) if math.isnan(own := figure(call)) else own


def _measured(calls: Iterable[Call]) -> list[Call]:
    return [call for call in calls if call.sparse and call.measured]


def _means(calls: Sequence[Call]) -> tuple[str, str, str]:
    """Returns the density, the estimated error and the true error. Each is empty where it is not known."""

    def mean(values: Iterable[float | None], digits: int) -> str:
        known = [value for value in values if value is not None and not math.isnan(value)]
        return f"{statistics.fmean(known):.{digits}f}" if known else ""

    density, estimated = mean((call.density for call in calls), 3), mean((call.estimated_error for call in calls), 4)
    return density, estimated, mean((call.error for call in calls), 4)


def _in_8_bits(calls: Iterable[Call]) -> str:
    """Reads as "int8+fp8 in 92% of heads", and is empty where no call tried them."""
    if not (rounded := [call for call in calls if call.precision not in (None, NATIVE.name)]):
        return ""
    shares = [float((call.head_bits == 8).float().mean()) for call in rounded if call.head_bits is not None]
    return f"{rounded[0].precision}" + (f" in {statistics.fmean(shares):.0%} of heads" if shares else "")


def _first_few(found: list[str]) -> str:
    rest = [f"and {len(found) - SHOWN_REASONS} more"] if len(found) > SHOWN_REASONS else []
    return "; ".join(found[:SHOWN_REASONS] + rest)
