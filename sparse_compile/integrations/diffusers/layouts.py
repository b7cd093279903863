"""Where the video, the text and the audio are in a diffusion transformer's sequence, read from its inputs."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.kernels.spec.settings import Grid, Span


def find_layout(model: Any, inputs: Mapping[str, Any]) -> Layout | None:
    """None for a model that is not known, which then runs without a grid or spans."""
    families = {kind.__name__ for kind in type(model).__mro__}
    if "WanTransformer3DModel" in families:  # the text has its own cross-attention
        grid = _patches(inputs["hidden_states"], model.config.patch_size)
        return Layout(math.prod(grid), 0, grid)
    if "HunyuanVideoTransformer3DModel" in families:  # the text follows the video
        grid = _patches(inputs["hidden_states"], (model.config.patch_size_t, *[model.config.patch_size] * 2))
        video, text = math.prod(grid), inputs["encoder_hidden_states"].shape[1]
        return Layout(video + text, 0, grid, ((video, video + text),))
    if "MiniMaxH3Transformer3DModel" in families:
        return _packed_layout(*(inputs[key].cpu() for key in ("position_ids", "video_indices")))
    return None


def _patches(latents: Tensor, patch: Any) -> Grid:
    frames, height, width = (size // step for size, step in zip(latents.shape[2:], patch))
    return frames, height, width


def _packed_layout(positions: Tensor, video_rows: Tensor) -> Layout | None:
    """The target is the last run of frames that are alike and that move forward in time."""
    is_video = torch.zeros(len(positions), dtype=torch.bool).index_fill_(0, video_rows, True)
    if not is_video.any():
        return None
    first, end = _runs(is_video)[-1]
    size = int(positions[first:end, 0].unique_consecutive(return_counts=True)[1][-1])
    last = positions[end - size : end]
    height, width, start = len(last[:, 1].unique()), len(last[:, 2].unique()), end - size
    if height * width != size:
        return None
    while start - size >= first:
        frame = positions[start - size : start]
        if not torch.equal(frame[:, 1:], last[:, 1:]) or not (frame[:, 0] < positions[start, 0]).all():
            break
        start -= size
    references = is_video.clone()
    references[start:] = False
    return Layout(len(positions), start, ((end - start) // size, height, width), _runs(~is_video), _runs(references))


def _runs(flags: Tensor) -> tuple[Span, ...]:
    edges = torch.nn.functional.pad(flags.int(), (1, 1)).diff().nonzero().flatten().tolist()
    return tuple(zip(edges[::2], edges[1::2]))
