"""A generation's attention in words, and as maps by layer and step."""

import collections
import math
import statistics
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from sparse_compile.integrations.comfyui.sampling import Story
from sparse_compile.kernels.runtime.calls import Call, Gain, reasons, table, tally
from sparse_compile.kernels.spec.tables import format_seconds

UNKNOWN = (
    "No sampler with sparse attention made this latent. Put Sparse Compile Attention between the model and the "
    "sampler. Then give this node the sampler's own latent, or the patched model as well."
)
SAMPLED = "White cells were not measured, because this node was added after sampling. Sample again to fill them."
CHANGED = "A node has changed this latent, so this is the patched model's latest pass on the way to it."
NO_CALLS = "This model made no attention call through ComfyUI's hook, so nothing could go sparse."

WIDTH, MARGIN, LINE, LABELS, MAP_HEIGHT = 960, 24, 24, 64, 360  # pixels
MAPS_TOP = MARGIN + 2 * LINE  # under the headline
INK, PAPER, DENSE, PALE = (34, 34, 34), (255, 255, 255), (176, 176, 176), (243, 240, 226)
BLUE, RED = (8, 64, 129), (165, 15, 21)

Cells = dict[tuple[str, int], float | None]  # by layer and step. None is dense, and NaN was not measured


def findings(story: Story | None) -> list[str]:
    if story is None:
        return [UNKNOWN]
    if not story.calls:
        return [NO_CALLS, *_notes(story)]
    gain, is_sampled = Gain.of(story.calls), any(math.isnan(x or 0) for x in cells(story.calls, "density").values())
    opening = [f"{line}." for line in (gain.headline, tally(story.calls), gain.advice) if line]
    why = [f"{count:,} dense: {reason}" for reason, count in reasons(story.calls)]
    return [*opening, *why, *_notes(story), *[SAMPLED] * is_sampled]


def as_status(story: Story) -> str:
    """Returns the few lines that the node shows on itself."""
    gain = Gain.of(story.calls)
    lines = [f"{line}." for line in (gain.headline, gain.advice) if line] if story.calls else [NO_CALLS]
    once = [f"Compiling kernels took another {format_seconds(gain.compile_seconds)}."] * (gain.compile_seconds >= 1)
    return "\n".join(lines + once + _notes(story))


def _notes(story: Story) -> list[str]:
    return [f"{note.rstrip('.')}." for note in dict.fromkeys(story.notes)]


def as_text(story: Story | None) -> str:
    """Returns the findings, and a table of the attention that is long enough to go sparse."""
    long = [call for call in story.calls if not call.is_short] if story else []
    return "\n".join(findings(story) + (["", table(long)] if long else []))


def cells(calls: Sequence[Call], figure: str) -> Cells:
    """Takes means over the sparse calls of each layer and step, such as those of both guidance branches."""
    groups = collections.defaultdict(list)
    for call in calls:
        if not call.is_short:
            groups[call.module, call.step or 0].append(call)
    found: Cells = {}
    for place, own in groups.items():
        values = [getattr(call, figure) for call in own if call.sparse and call.measured]
        found[place] = statistics.fmean(values or [math.nan]) if any(call.sparse for call in own) else None
    return found


def as_picture(story: Story | None) -> Tensor:
    """ComfyUI's kind of image: (1, height, width, 3), from 0 to 1."""
    first, *lines = (line for text in findings(story) for line in textwrap.wrap(text, 108, subsequent_indent="    "))
    calls = story.calls if story else ()
    densities, errors = cells(calls, "density"), cells(calls, "estimated_error")
    top = MAPS_TOP + MAP_HEIGHT + 4 * LINE + 12 if densities else MARGIN + LINE
    picture = Image.new("RGB", (WIDTH, top + LINE * len(lines) + MARGIN), PAPER)
    draw = ImageDraw.Draw(picture)
    draw.font = ImageFont.load_default(17)
    draw.text((MARGIN, MARGIN), first, INK)
    if densities:
        worst = max([x for x in errors.values() if x is not None and math.isfinite(x)] + [1e-4])
        _draw_map(draw, MARGIN, "Density", densities, 1.0, BLUE)
        _draw_map(draw, (WIDTH + MARGIN) // 2, "Estimated error", errors, worst, RED)
    for number, line in enumerate(lines):
        draw.text((MARGIN, top + LINE * number), line, INK)
    return torch.from_numpy(numpy.array(picture))[None] / 255


def _draw_map(draw: Any, left: int, title: str, values: Cells, most: float, colour: tuple[int, ...]) -> None:
    """Layers down and steps across, under a title and a key."""

    def shade(share: float) -> tuple[int, ...]:
        return tuple(round(pale + (full - pale) * min(share, 1)) for pale, full in zip(PALE, colour))

    layers = {layer: row for row, layer in enumerate(dict.fromkeys(layer for layer, _ in values))}
    first, last = min(step for _, step in values), max(step for _, step in values)
    left, right, top = left + LABELS + 8, left + (WIDTH - 3 * MARGIN) // 2, MAPS_TOP + 2 * LINE + 6
    width, height = (right - left) / (last - first + 1), MAP_HEIGHT / len(layers)

    draw.text((left, MAPS_TOP), title, INK)
    key = MAPS_TOP + LINE
    draw.text((left, key), "0", INK)
    for dx in range(120):
        draw.line((left + 16 + dx, key + 3, left + 16 + dx, key + 17), shade(dx / 119))
    draw.text((left + 142, key), f"{most:.2g}", INK)
    draw.rectangle((right - 70, key + 3, right - 56, key + 17), DENSE)
    draw.text((right - 50, key), "dense", INK)

    for (layer, step), value in values.items():
        x, y = left + (step - first) * width, top + layers[layer] * height
        fill = DENSE if value is None else PAPER if math.isnan(value) else shade(value / most)
        draw.rectangle((x, y, x + width, y + height), fill, PAPER if min(width, height) > 8 else None)
    for layer in list(layers)[:: math.ceil(LINE / height)]:
        draw.text((left - 6, top + (layers[layer] + 0.5) * height), layer, INK, anchor="rm")
    for step in range(first, last + 1, math.ceil(1.5 * LINE / width)):
        draw.text((left + (step - first + 0.5) * width, top + MAP_HEIGHT + 4), str(step), INK, anchor="ma")
    draw.text((left - 6, top + MAP_HEIGHT + 4), "step", INK, anchor="ra")
