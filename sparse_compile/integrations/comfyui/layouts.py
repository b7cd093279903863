"""Reads what ComfyUI gives a model for the rule in `schedule/layouts/`. `EXCEPTIONS` holds the models that differ."""

import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sparse_compile.kernels import private
from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.kernels.spec.settings import Grid
from sparse_compile.schedule.layouts import grids
from sparse_compile.schedule.layouts.joins import Side, with_text
from sparse_compile.schedule.layouts.parts import Arrangement, Part, reference, text, video

Options = Mapping[str, Any]  # the transformer_options

_PICTURES = ("cond", "ref_img")  # the kinds of MiniMax H3's segments that condition the video


class Inputs(NamedTuple):
    """What one run of a model was given. All is unknown when the hook is called from elsewhere."""

    model: Any = None  # the diffusion model
    latent: Sequence[int] = ()  # its shape
    text: int = 0  # the context's tokens
    reference: Sequence[int] = ()  # the shape of HunyuanVideo's reference latent
    conditions: Mapping[str, Any] = types.MappingProxyType({})  # the keyword arguments of `apply_model`


def read_inputs(model: Any, latent: Any, context: Any, conditions: Mapping[str, Any]) -> Inputs:
    """From the arguments of `apply_model`."""
    portrait = getattr(conditions.get("ref_latent"), "shape", ())
    return Inputs(private.unwrapped(model), latent.shape, getattr(context, "shape", (0, 0))[1], portrait, conditions)


def find_layout(options: Options, inputs: Inputs, tokens: int) -> Layout | None:
    """For a self-attention over `tokens`. None if the inputs show no picture, or the call is not on it."""
    inputs = _unpacked(inputs)
    payload = inputs.conditions.get("minimax_payload") or {}  # ComfyUI 0.33; later ones put it in the options
    if (packed := options.get("minimax_h3_layout") or payload.get("layout")) is not None:
        return _minimax_h3(packed, inputs, tokens)
    parts = _parts(options, inputs)
    if not parts and 0 < (prompt := options.get("img_slice", [0])[0]) < tokens:
        return Layout(tokens, prompt, None, ((0, prompt),))
    return Arrangement(parts).layout(tokens) if parts else None


def is_on_picture(options: Options, inputs: Inputs, queries: int, keys: int) -> bool:
    """Tells the picture's attention from that of the prompt or the sound, whatever their lengths.

    The picture's has at least as many keys as queries. Both are all its tokens or more, or else whole frames.
    """
    if keys < queries or keys == inputs.text:
        return False
    picture = next((part for part in _parts(options, _unpacked(inputs)) if part.kind == "video"), None)
    if picture is None or not picture.tokens:
        return True
    return all(count >= picture.tokens or count % math.prod(picture.sizes[-2:]) == 0 for count in (queries, keys))


def _unpacked(inputs: Inputs) -> Inputs:
    """Video with sound comes packed into one row."""
    return inputs._replace(latent=shapes[0]) if (shapes := inputs.conditions.get("latent_shapes")) else inputs


def _parts(options: Options, inputs: Inputs) -> list[Part]:
    if "grid_sizes" in options:
        return _wan(options, inputs)
    read = next((EXCEPTIONS[x.__name__] for x in type(inputs.model).__mro__ if x.__name__ in EXCEPTIONS), _rule)
    return read(options, inputs) if len(inputs.latent) in (4, 5) else []


def _rule(options: Options, inputs: Inputs, side: Side | None = None, patch: Grid | None = None) -> list[Part]:
    """Whatever follows the picture is its text if that comes last, and otherwise reference images."""
    if not (patch := patch or grids.patch_size(inputs.model)):
        return []
    picture = video(*_grid(inputs.latent, patch))
    parts = with_text(inputs.model, [picture], inputs.text, side)
    if parts[0] is picture:
        return parts
    return [text(options.get("img_slice", parts[0].sizes)[0]), picture, reference(0, is_open=True)]


def _grid(latent: Sequence[int], patch: Sequence[int]) -> Grid:
    return grids.patches(latent[2:], patch, pads=True)


# The exceptions.


def _minimax_h3(packed: Any, inputs: Inputs, tokens: int) -> Layout | None:
    """The model lists its own segments, of which the video is the last."""
    _, frames, height, width, _ = packed.signature
    grid, start = (frames, height // 2, width // 2), next(at for at, _, kind in packed.segments if kind == "video")
    if packed.segments[-1][1] != tokens:  # a window or an area, which the model packs anew
        parts = [text(start, is_open=True), video(*_grid(inputs.latent, (1, 2, 2)))] if inputs.latent[4:] else []
        return Arrangement(parts).layout(tokens) if parts else None
    protect = tuple((a, b) for a, b, kind in packed.segments if a < b and kind not in (*_PICTURES, "video"))
    references = tuple((a, b) for a, b, kind in packed.segments if a < b and kind in _PICTURES)
    return Layout(tokens, start, grid if math.prod(grid) == tokens - start else None, protect, references)


def _wan(options: Options, inputs: Inputs) -> list[Part]:
    """Nodes add frames to the latent. References follow the video, but for the one that `ref_conv` embeds."""
    picture, rest = (
        video(*options.get("grid_sizes") or _grid(inputs.latent, inputs.model.patch_size)),
        reference(0, True),
    )
    return [picture, rest] if getattr(inputs.model, "ref_conv", None) is None else [rest, picture]


def _hunyuan(options: Options, inputs: Inputs) -> list[Part]:
    """The text has tokens beside the context's, and the reference comes before the video."""
    if not (patch := grids.patch_size(inputs.model)):
        return []
    portrait = math.prod(_grid(inputs.reference, patch)) if inputs.reference else 0
    return with_text(inputs.model, [reference(portrait), video(*_grid(inputs.latent, patch))], inputs.text, "first")


def _references_first(options: Options, inputs: Inputs) -> list[Part]:
    """Lumina 2, Z-Image and OmniGen 2. Z-Image pads each part with learned tokens."""
    multiple, patch = getattr(inputs.model, "pad_tokens_multiple", None) or 1, (1, *[inputs.model.patch_size] * 2)
    picture = video(*_grid(inputs.latent, patch))
    counts = [math.prod(_grid(latent.shape, patch)) for latent in inputs.conditions.get("ref_latents") or ()]
    edited = reference(sum(count + -count % multiple for count in counts))
    return with_text(inputs.model, [edited, picture, text(-picture.tokens % multiple)], inputs.text, "first")


def _joy_image(options: Options, inputs: Inputs) -> list[Part]:
    """References come between the image and its text."""
    picture, prompt = _rule(options, inputs, "last")
    return [picture, reference(0, is_open=True), text(prompt.tokens)]


def _ltx(options: Options, inputs: Inputs) -> list[Part]:
    """A token for each latent. Guides are the latent's last frames, of which a mask may drop tokens."""
    frames, height, width = _grid(inputs.latent, (1, 1, 1))
    guides = getattr(inputs.conditions.get("keyframe_idxs"), "shape", (0, 0, 0))[2] // (height * width)
    return [video(frames - guides, height, width), reference(0, is_open=True)]


EXCEPTIONS: dict[str, Callable[[Options, Inputs], list[Part]]] = {
    "BooguTransformer2DModel": _references_first,
    "Flux": lambda options, inputs: _rule(options, inputs, "first"),  # other packs replace its forward
    "HiDreamO1Transformer": lambda options, inputs: [],  # its prompt is not the context
    "HunyuanVideo": _hunyuan,
    "Ideogram4Transformer": lambda options, inputs: _rule(options, inputs, "first", (1, 1, 1)),  # its latent is patches
    "JoyImageTransformer3DModel": _joy_image,
    "LensTransformer2DModel": lambda options, inputs: _rule(options, inputs, patch=(1, 1, 1)),
    "LTXVModel": _ltx,
    "MiniMaxH3Model": lambda options, inputs: [text(0, is_open=True), video(*_grid(inputs.latent, (1, 2, 2)))],
    "MMDiT": lambda options, inputs: _rule(options, inputs, "first"),  # it joins outside any method
    "NextDiT": _references_first,
    "OmniGen2Transformer2DModel": _references_first,
    "WanModel": _wan,
}
