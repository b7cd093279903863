"""Where the video, the text and the audio are in the sequence of one of ComfyUI's models."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.kernels.spec.pattern import cdiv
from sparse_compile.kernels.spec.settings import Grid, Span

_PICTURES = ("cond", "ref_img")  # the kinds of MiniMax H3's segments that condition the video


class Inputs(NamedTuple):
    """What one run of a model was given. All is unknown when the hook is called from elsewhere."""

    model: Any = None  # the diffusion model
    latent: Sequence[int] = ()  # its shape
    text: int = 0  # the context's tokens
    reference: Sequence[int] = ()  # the shape of HunyuanVideo's reference latent


def find_layout(options: Mapping[str, Any], inputs: Inputs, tokens: int) -> Layout | None:
    """For a self-attention over `tokens`. None for a model that is not known, or a call that is not on its video."""
    families = {kind.__name__ for kind in type(inputs.model).__mro__} if inputs.latent else set()
    if (packed := options.get("minimax_h3_layout")) is not None:
        return _packed(packed, tokens)
    if "WanModel" in families or "grid_sizes" in options:
        return _wan(options, inputs, tokens)
    if "HunyuanVideo" in families:  # text, reference, video. The text has tokens beside the context's
        grid = _patches(inputs.latent, inputs.model.patch_size)
        start = tokens - math.prod(grid)
        reference = math.prod(_patches(inputs.reference, inputs.model.patch_size)) if inputs.reference else 0
        return _layout(tokens, start - reference, start, grid)
    text = options["img_slice"][0] if "img_slice" in options else inputs.text
    if families & {"Flux", "Chroma"}:  # text, image, references
        return _layout(tokens, text, text, _patches(inputs.latent, [inputs.model.patch_size] * 2))
    return Layout(tokens, text, None, _spans((0, text))) if "img_slice" in options and text < tokens else None


def _wan(options: Mapping[str, Any], inputs: Inputs, tokens: int) -> Layout | None:
    """The text has its own cross-attention. References follow the video, but for the one that `ref_conv` embeds."""
    frames, height, width = options.get("grid_sizes") or _patches(inputs.latent, inputs.model.patch_size)
    leads = getattr(inputs.model, "ref_conv", None) is not None
    return _layout(tokens, 0, tokens - frames * height * width if leads else 0, (frames, height, width))


def _packed(packed: Any, tokens: int) -> Layout | None:
    _, frames, height, width, _ = packed.signature
    start, end = next((start, end) for start, end, kind in packed.segments if kind == "video")
    grid = (frames, height // 2, width // 2)
    protect = [(start, end) for start, end, kind in packed.segments if kind not in (*_PICTURES, "video")]
    references = [(start, end) for start, end, kind in packed.segments if kind in _PICTURES]
    if packed.segments[-1][1] != tokens:
        return None
    return Layout(
        tokens, start, grid if math.prod(grid) == end - start else None, _spans(*protect), _spans(*references)
    )


def _layout(tokens: int, text: int, start: int, grid: Grid) -> Layout | None:
    """What is neither the text, which comes first, nor the grid is a reference."""
    end = start + math.prod(grid)
    if not 0 <= text <= start < end <= tokens:
        return None
    return Layout(tokens, start, grid, _spans((0, text)), _spans((text, start), (end, tokens)))


def _patches(latent: Sequence[int], patch: Sequence[int]) -> Grid:
    """ComfyUI pads a latent to whole patches. An image is one frame."""
    *_, frames, height, width = 1, *(cdiv(size, step) for size, step in zip(latent[-len(patch) :], patch))
    return frames, height, width


def _spans(*spans: Span) -> tuple[Span, ...]:
    return tuple((start, end) for start, end in spans if start < end)
