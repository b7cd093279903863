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
from sparse_compile.kernels.runtime.calls import Call, reasons, summary, table

UNKNOWN = (
    "No sampler with sparse attention made this latent. Put Sparse Compile Attention between the model and the "
    "sampler. Then give this node the sampler's own latent, or the patched model as well."
)
SAMPLED = "White cells were not measured, because this node was added after sampling. Sample again to fill them."

WIDTH, MARGIN, LINE, LABELS, MAP_HEIGHT = 960, 24, 24, 64, 360  # pixels
INK, PAPER, DENSE, PALE = (34, 34, 34), (255, 255, 255), (176, 176, 176), (243, 240, 226)
BLUE, RED = (8, 64, 129), (165, 15, 21)

Cells = dict[tuple[str, int], float | None]  # by layer and step. None is dense, and NaN was not measured


def findings(story: Story | None) -> list[str]:
    if story is None:
        return [UNKNOWN]
    if not story.calls:
        return ["This model made no attention call through ComfyUI's hook, so nothing could go sparse."]
    line, is_sampled = summary(story.calls), any(math.isnan(x or 0) for x in cells(story.calls, "density").values())
    why = [f"{count:,} dense: {reason}" for reason, count in reasons(story.calls)]
    return [f"{line}.", *why, *dict.fromkeys(story.notes), *[SAMPLED] * is_sampled]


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
    lines = [line for finding in findings(story) for line in textwrap.wrap(finding, 108, subsequent_indent="    ")]
    calls = story.calls if story else ()
    densities, errors = cells(calls, "density"), cells(calls, "estimated_error")
    top = MAP_HEIGHT + 5 * LINE + MARGIN if densities else MARGIN
    picture = Image.new("RGB", (WIDTH, top + LINE * len(lines) + MARGIN), PAPER)
    draw = ImageDraw.Draw(picture)
    draw.font = ImageFont.load_default(17)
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
    left, right, top = left + LABELS + 8, left + (WIDTH - 3 * MARGIN) // 2, MARGIN + 2 * LINE + 6
    width, height = (right - left) / (last - first + 1), MAP_HEIGHT / len(layers)

    draw.text((left, MARGIN), title, INK)
    key = MARGIN + LINE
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
