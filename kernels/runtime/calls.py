"""What is known of an attention call that has run, and how a list of them reads."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence

from torch import Tensor

from ..spec.reasons import Reason, Short
from ..spec.tables import format_table

SHOWN_REASONS = 2  # in one row of the table


@dataclasses.dataclass(frozen=True)
class Call:
    """One attention call. The per-head tensors are (batch, heads), on the CPU, and None for a dense call."""

    module: str
    sparse: bool
    density: float = 1.0  # the share of visible query-key pairs that were computed exactly
    estimated_error: float = 0.0  # the mean over heads of the relative L2 error on sampled rows
    reason: Reason | None = None  # why the call was dense
    path: str | None = None  # "hopper", "portable" or "plain"
    head_density: Tensor | None = dataclasses.field(default=None, repr=False)
    head_estimated_error: Tensor | None = dataclasses.field(default=None, repr=False)
    head_error: Tensor | None = dataclasses.field(default=None, repr=False)  # against dense, with `verify`
    kept_map: Tensor | None = dataclasses.field(default=None, repr=False)  # of the first head, with `verify`
    step: int | None = None  # the denoising step, where one was running
    measured: bool = dataclasses.field(default=True, repr=False)  # a log may measure only some, and the rest hold NaN

    @property
    def error(self) -> float | None:
        """Returns the mean of `head_error`."""
        return 0.0 if not self.sparse else None if self.head_error is None else float(self.head_error.mean())

    @property
    def is_short(self) -> bool:
        """Says whether its size kept it dense, as that of a cross-attention to text does."""
        return isinstance(self.reason, Short)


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
    """Sums the calls up in one line."""
    if not calls:
        return "no attention call was recorded"
    sparse, measured = sum(call.sparse for call in calls), _measured(calls)
    line = f"{sparse:,} of {len(calls):,} attention calls ({sparse / len(calls):.0%}) were sparse"
    if not sparse:
        return f"{line}; the commonest reason: {reasons(calls)[0][0].with_remedy()}"
    density, error, _ = _means(measured)
    sample = f" (means over a sample of {len(measured):,})" if len(measured) < sparse else ""
    figures = " and ".join(f"{name} {x}" for name, x in (("density", density), ("estimated error", error)) if x)
    return f"{line}, with {figures}{sample}" if figures else line


def table(calls: Sequence[Call]) -> str:
    """Returns one row for each layer, with means over its sparse calls, and then the summary."""
    if not calls:
        return summary(calls)
    rows = [["layer", "calls", "sparse", "density", "estimated error", "true error", "dense because"]]
    for module, own in by_layer(calls).items():
        counts = (str(len(own)), str(sum(call.sparse for call in own)))
        rows.append([module or "(top level)", *counts, *_means(_measured(own)), _why(own)])
    header, *body = zip(*(column for column in zip(*rows) if any(column[1:])))
    return f"{format_table(header, body)}\n{summary(calls)}"


def _measured(calls: Iterable[Call]) -> list[Call]:
    return [call for call in calls if call.sparse and call.measured]


def _means(calls: Sequence[Call]) -> tuple[str, str, str]:
    """Returns the density, the estimated error and the true error. Each is empty where it is not known."""

    def mean(values: Iterable[float | None], digits: int) -> str:
        known = [value for value in values if value is not None and not math.isnan(value)]
        return f"{statistics.fmean(known):.{digits}f}" if known else ""

    density, estimated = mean((call.density for call in calls), 3), mean((call.estimated_error for call in calls), 4)
    return density, estimated, mean((call.error for call in calls), 4)


def _why(calls: Iterable[Call]) -> str:
    found: list[str] = [reason for reason, _ in reasons(calls)]
    rest = [f"and {len(found) - SHOWN_REASONS} more"] if len(found) > SHOWN_REASONS else []
    return "; ".join(found[:SHOWN_REASONS] + rest)
