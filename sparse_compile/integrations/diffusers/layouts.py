"""Where the video, the text and the audio are in a diffusion transformer's sequence, read from its inputs.

A model is one function from the model and the arguments of its `forward` to the parts of its sequence, in order.
"""

import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.kernels.spec.pattern import cdiv
from sparse_compile.kernels.spec.settings import Grid, Span

Inputs = Mapping[str, Any]
Parts = Sequence[tuple[str, Any]]  # a kind, and a count of tokens or, for the video, its grid
Reader = Callable[[Any, Inputs], Parts | None]


def find_layout(model: Any, inputs: Inputs, reader: Reader | None = None) -> Layout | None:
    """None for a model that is not known, which then runs without a grid or spans. `reader` is a user's own."""
    reader = reader or next((MODELS[x.__name__] for x in type(model).__mro__ if x.__name__ in MODELS), None)
    parts = reader and reader(model, inputs)
    return None if parts is None else _layout(parts)


def _wan(model: Any, x: Inputs) -> Parts:
    """The text has its own cross-attention."""
    return [("video", _patches(x["hidden_states"].shape[2:], model.config.patch_size))]


def _hunyuan(model: Any, x: Inputs) -> Parts:
    return [("video", _patches(x["hidden_states"].shape[2:], _patch(model))), ("text", _text(x))]


def _hunyuan_15(model: Any, x: Inputs) -> Parts:
    return [*_hunyuan(model, x), ("text", x["encoder_hidden_states_2"].shape[1] + x["image_embeds"].shape[1])]


def _framepack(model: Any, x: Inputs) -> Parts:
    """Older frames come first, in larger patches. A lone prompt loses its padding."""
    sizes = {"latents_history_4x": (4, 8, 8), "latents_history_2x": (2, 4, 4), "latents_clean": (1, 2, 2)}
    history = sum(
        math.prod(map(cdiv, x[key].shape[2:], patch)) for key, patch in sizes.items() if x.get(key) is not None
    )
    mask = x["encoder_attention_mask"]
    text = x["image_embeds"].shape[1] + (int(mask.sum(dtype=torch.int64)) if len(mask) == 1 else mask.shape[1])
    return [("reference", history), _hunyuan(model, x)[0], ("text", text)]


def _flux(model: Any, x: Inputs) -> Parts:
    """Kontext's reference images follow, with another first coordinate."""
    positions = x["img_ids"].reshape(-1, 3)[: x["hidden_states"].shape[1]].cpu()
    tokens = _first_run(positions[:, 0])
    width = _first_run(positions[:tokens, 1])
    image = tokens if tokens % width else (1, tokens // width, width)
    return [("text", _text(x)), ("video", image), ("reference", len(positions) - tokens)]


def _qwen_image(model: Any, x: Inputs) -> Parts:
    """Each sample has one shape, or a list of them in which the images to edit follow."""
    shapes = x["img_shapes"]
    while not isinstance(shapes[0], numbers.Integral):
        shapes = shapes[0]
    return [("text", _text(x)), ("video", shapes), ("reference", x["hidden_states"].shape[1] - math.prod(shapes))]


def _cogvideox(model: Any, x: Inputs) -> Parts:
    _, frames, _, height, width = x["hidden_states"].shape
    return [("text", _text(x)), ("video", _patches((frames, height, width), _patch(model)))]


def _ltx(model: Any, x: Inputs) -> Parts:
    """Keyframes come first. The text has its own cross-attention."""
    if x.get("video_coords") is None:
        return [("video", (x["num_frames"], x["height"], x["width"]))]
    return _ending_in_video(x["video_coords"][0].T.cpu())


def _minimax_h3(model: Any, x: Inputs) -> Parts:
    """Indices say which rows are video. The last run of them ends in the target."""
    positions = x["position_ids"].cpu()
    is_video = torch.zeros(len(positions), dtype=torch.bool).index_fill_(0, x["video_indices"].cpu(), True)
    kinds, counts = (found.tolist() for found in is_video.unique_consecutive(return_counts=True))
    parts: list[tuple[str, Any]] = [("reference" if kind else "text", count) for kind, count in zip(kinds, counts)]
    if any(kinds):
        last = len(kinds) - 1 - kinds[::-1].index(True)
        parts[last : last + 1] = _ending_in_video(positions[sum(counts[:last]) :][: counts[last]])
    return parts


MODELS: dict[str, Reader] = {
    "WanTransformer3DModel": _wan,
    "WanVACETransformer3DModel": _wan,
    "WanAnimateTransformer3DModel": _wan,
    "SkyReelsV2Transformer3DModel": _wan,
    "HunyuanVideoTransformer3DModel": _hunyuan,
    "HunyuanVideo15Transformer3DModel": _hunyuan_15,
    "HunyuanVideoFramepackTransformer3DModel": _framepack,
    "FluxTransformer2DModel": _flux,
    "QwenImageTransformer2DModel": _qwen_image,
    "CogVideoXTransformer3DModel": _cogvideox,
    "LTXVideoTransformer3DModel": _ltx,
    "MiniMaxH3Transformer3DModel": _minimax_h3,
}


def _text(inputs: Inputs) -> int:
    return inputs["encoder_hidden_states"].shape[1]


def _patch(model: Any) -> Grid:
    return model.config.patch_size_t or 1, model.config.patch_size, model.config.patch_size


def _patches(sizes: Sequence[int], patch: Sequence[int]) -> tuple[int, ...]:
    return tuple(size // step for size, step in zip(sizes, patch))


def _first_run(x: Tensor) -> int:
    return int(x.unique_consecutive(return_counts=True)[1][0])


def _ending_in_video(positions: Tensor) -> Parts:
    """From each token's time, row and column. The video is the last frames that are alike and go forward in time."""
    size = _first_run(positions[:, 0].flip(0))
    last, start = positions[-size:], len(positions) - size
    height, width = len(last[:, 1].unique()), len(last[:, 2].unique())
    if height * width != size:
        return [("video", len(positions))]
    while start >= size:
        frame = positions[start - size : start]
        if not torch.equal(frame[:, 1:], last[:, 1:]) or not (frame[:, 0] < positions[start, 0]).all():
            break
        start -= size
    return [("reference", start), ("video", ((len(positions) - start) // size, height, width))]


def _layout(parts: Parts) -> Layout:
    spans: dict[str, list[Span]] = {"text": [], "reference": [], "video": []}
    spans["audio"] = spans["text"]
    end, grid_start, grid = 0, 0, None
    for kind, sizes in _checked(parts):
        start, end = end, end + math.prod(sizes)
        if len(sizes) > 1:
            grid_start, grid = start, (1, *sizes)[-3:]
        if spans[kind] and spans[kind][-1][1] == start:
            start = spans[kind].pop()[0]
        if end > start:
            spans[kind].append((start, end))
    return Layout(end, grid_start, grid, tuple(spans["text"]), tuple(spans["reference"]))  # type: ignore[arg-type]


def _checked(parts: Any) -> list[tuple[str, tuple[int, ...]]]:
    try:
        found = [(kind, tuple(map(operator.index, x if isinstance(x, Sequence) else [x]))) for kind, x in parts]
    except (TypeError, ValueError):
        found = []
    counts = [kind in ("text", "audio", "reference", "video") and len(x) == 1 and x[0] >= 0 for kind, x in found]
    grids = [kind == "video" and len(x) in (2, 3) and min(x) > 0 for kind, x in found]
    if not found or sum(grids) > 1 or sum(counts) + sum(grids) < len(found):
        raise ValueError(
            "'layout' must return a list of (kind, tokens), each kind being 'text', 'audio', 'reference' or 'video', "
            f"where one video may have (frames, height, width) for its tokens, not {parts!r}"
        )
    return found
