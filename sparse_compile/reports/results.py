"""What `compare` returns, for a model and for a pipeline alike."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from sparse_compile.kernels.runtime.calls import Call, layouts, mean_density, measured_headline, reasons
from sparse_compile.kernels.runtime.observers import Log
from sparse_compile.kernels.spec.tables import format_table
from sparse_compile.passes.site import Site
from sparse_compile.reports.frames import Frames


class Table(NamedTuple):
    header: Sequence[str]
    rows: list[list[str]]


@dataclasses.dataclass
class Run:
    """One way of running. A model's has `peak_memory` and `error`, and a pipeline's `output` and `psnr`."""

    label: str
    seconds: float  # of one whole call
    log: Log = dataclasses.field(default_factory=Log, repr=False)
    speedup: float = 1.0
    peak_memory: int = 0  # bytes allocated beyond the model and its inputs
    error: float = 0.0  # relative L2 of the floating-point outputs against dense
    output: Any = dataclasses.field(default=None, repr=False)
    psnr: float = math.inf  # in dB, against the dense generation

    @property
    def calls(self) -> list[Call]:
        return self.log.calls

    @property
    def density(self) -> float:
        return mean_density(self.log.all_calls)

    def layers(self) -> Table:
        rows = [
            [call.module or "(top level)", f"{call.density:.3f}", f"{call.estimated_error:.4f}", f"{call.error:.4f}"]
            for call in self.calls
        ]
        return Table(("layer", "density", "estimated error", "true error"), rows)


@dataclasses.dataclass
class Comparison:
    device: str
    dense: Run
    runs: list[Run]  # one for each target
    sites: list[Site] = dataclasses.field(default_factory=list)  # of a model
    floor: float | None = None  # of a pipeline: the PSNR to which two dense kernels agree
    prompt: str = ""
    output_type: str | None = None

    @property
    def has_frames(self) -> bool:
        return self.dense.output is not None

    def frames(self, run: Run) -> Frames:
        return Frames(run.output, self.output_type)

    def findings(self) -> list[str]:
        """Says for each run whether it helped, by the times of whole calls, and then what a PSNR is worth."""
        lines = []
        for run in self.runs:
            gain = dataclasses.replace(run.log.gain(), seconds_saved=self.dense.seconds - run.seconds)
            headline = measured_headline(gain.skipped, run.seconds, self.dense.seconds)
            lines.append(f"{run.label}: {'. '.join(filter(None, [headline, gain.advice]))}.")
        if used := layouts(call for run in self.runs for call in run.calls):
            lines.append(f"{used}.")
        if self.floor == math.inf:
            lines.append("Two dense kernels agree exactly here, so rounding sets no floor.")
        elif self.floor is not None:
            lines.append(f"Two dense kernels agree to {self.floor:.1f} dB: rounding sets that floor to the error.")
        return lines

    def overview(self) -> Table:
        runs = (self.dense, *self.runs)
        if not self.has_frames:
            rows = [[f"{x.seconds * 1e3:.2f}", f"{x.peak_memory / 2**20:.1f}", f"{x.error:.4f}"] for x in runs]
            header = ("run", "ms", "speed-up", "peak MiB", "output error")
        else:
            rows = [[f"{x.seconds:.2f}", f"{x.density:.3f}", f"{x.psnr:.1f}".replace("inf", "same")] for x in runs]
            psnr = "PSNR of latents (dB)" if self.frames(self.dense).are_latents else "PSNR (dB)"
            header = ("run", "seconds", "speed-up", "density", psnr)
        return Table(header, [[x.label, time, f"{x.speedup:.2f}x", *rest] for x, (time, *rest) in zip(runs, rows)])

    def left_dense(self) -> Table:
        if self.has_frames:
            return Table(("calls", "stayed dense because"), [[str(n), why] for why, n in reasons(self.runs[0].calls)])
        rows = [[site.module or "(top level)", site.reason.with_remedy()] for site in self.sites if site.reason]
        return Table(("left dense", "reason"), rows)

    def __str__(self) -> str:
        parts = ["\n".join(self.findings()), f"On {self.device}\n{format_table(*self.overview())}"]
        parts += [f"{x.label}\n{format_table(*x.layers())}" for x in self.runs if x.calls and not self.has_frames]
        return "\n\n".join(parts + [format_table(*table) for table in [self.left_dense()] if table.rows])

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Saves one self-contained page: the tables, and plots or frames side by side. It needs the `plot` extra."""
        from sparse_compile.reports import page

        page.save(self, path)
