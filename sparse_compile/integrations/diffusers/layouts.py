"""Reads the arguments of a diffusers transformer's `forward` for the rule in `schedule/layouts/`.

`EXCEPTIONS` holds the models whose inputs do not say enough, or do not mean what they do elsewhere.
"""

import functools
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_compile.schedule.layouts import grids
from sparse_compile.schedule.layouts.joins import with_text
from sparse_compile.schedule.layouts.parts import Arrangement, Part, given, reference, text, video

Inputs = Mapping[str, Any]
Reader = Callable[[Any, Inputs], Sequence[tuple[str, Any]] | None]  # a user's: each part's kind, and its count or grid

_TEXTS = ("encoder_hidden_states", "encoder_hidden_states_2", "encoder_hidden_states_t5", "image_embeds", "text_bth")
_CONDITIONS = re.compile("encoder_hidden_states|text|txt|prompt|caption|cap_feats|audio")  # also "context"
_LATENTS = ("hidden_states", "sample", "latents", "x")
_PICTURE_ROWS = ("video_indices", "image_indices", "vision_sequence_indexes")
_HISTORY = {  # earlier frames come first, in larger patches the older they are
    **dict.fromkeys(("latents_clean", "latents_history_short"), (1, 2, 2)),
    **dict.fromkeys(("latents_history_2x", "latents_history_mid"), (2, 4, 4)),
    **dict.fromkeys(("latents_history_4x", "latents_history_long"), (4, 8, 8)),
}


def find_arrangement(model: Any, inputs: Inputs, reader: Reader | None = None) -> Arrangement | None:
    """None if the inputs show no picture. The model then runs without a grid or spans."""
    if reader:
        return None if (own := reader(model, inputs)) is None else given(own)
    read = next((EXCEPTIONS[x.__name__] for x in type(model).__mro__ if x.__name__ in EXCEPTIONS), _rule)
    try:
        parts = read(model, {name: x for name, x in inputs.items() if x is not None})
    except KeyError:  # a subclass that takes other arguments, or a call that the model itself will refuse
        return None
    return Arrangement(parts) if parts else None


def condition_lengths(inputs: Inputs) -> set[int]:
    """Counts the tokens of each input that is a prompt or sound. One as long as the latent cannot be told from it."""
    lengths = {name: inputs[name].shape[1] for name in inputs if _has(inputs, name, 3) and "mask" not in name}
    own = {tokens for name, tokens in lengths.items() if name in _LATENTS}
    return {tokens for name, tokens in lengths.items() if _CONDITIONS.search(name)} - own


def _rule(model: Any, x: Inputs, axes: Sequence[int] = (2, 3, 4)) -> list[Part]:
    """`axes` are those of a video latent's frames, height and width."""
    if _has(x, "position_ids", 2, 3) and x["position_ids"].shape[-1] == 3 and _has(x, "hidden_states", 3):
        return _packed(x, _first_sample(x["position_ids"]))
    pictures = _pictures(model, x, axes)
    return pictures and with_text(model, pictures, sum(x[name].shape[1] for name in _TEXTS if _has(x, name, 3, 4)))


def _pictures(model: Any, x: Inputs, axes: Sequence[int] = (2, 3, 4)) -> list[Part]:
    if _has(x, "img_ids", 2, 3) and x["img_ids"].shape[-1] >= 3:  # references have higher numbers than the image
        own = grids.pictures(_first_sample(x["img_ids"]), lambda found: min(found, key=lambda c: c.time), False)
        return [*own, reference(x["image_cond_ids"].shape[-2] if "image_cond_ids" in x else 0)]
    if _has(x, "video_coords", 3, 4):  # keyframes come before or after it. LTX-2 gives each patch's two bounds
        positions = x["video_coords"][0].transpose(0, 1).reshape(x["video_coords"].shape[2], 3, -1)[..., 0]
        return grids.pictures(positions, lambda found: max(found, key=lambda c: c.end - c.start))
    if _has(x, "hidden_states", 3, 6) and (shapes := x.get("img_shapes") or x.get("shape_list")):
        first, *others = _shapes(shapes)
        layers = len(others) if getattr(_config(model), "use_layer3d_rope", False) else 1  # all but the photograph
        target = video(first[0] * max(layers, 1), *first[1:])
        return [target, reference(x["hidden_states"].shape[1] - target.tokens)]
    if _has(x, "hidden_states", 3) and {"num_frames", "height", "width"} <= x.keys():
        return [video(x["num_frames"], x["height"], x["width"])]
    if _has(x, "hidden_states", 3) and "video_rotary_emb" in x:  # the sines may be split by head
        grid = grids.from_rotary(x["video_rotary_emb"][1][0].movedim(-2, 0).flatten(1))
        return [video(*grid or x["hidden_states"].shape[1:2])]
    if not _has(x, "hidden_states", 4, 5) or not (patch := grids.patch_size(_config(model))):
        return []
    shape = x["hidden_states"].shape
    history = [grids.patches(x[name].shape[2:], size, pads=True) for name, size in _HISTORY.items() if name in x]
    sizes = [shape[axis] for axis in axes] if len(shape) == 5 else shape[2:]
    return [reference(sum(map(math.prod, history))), video(*grids.patches(sizes, patch))]


def _packed(x: Inputs, positions: Tensor) -> list[Part]:
    return grids.packed(positions, next((x[name] for name in _PICTURE_ROWS if name in x), None))


def _config(model: Any) -> Any:
    return getattr(model, "config", model)


def _has(x: Inputs, name: str, *dims: int) -> bool:
    return isinstance(x.get(name), Tensor) and x[name].dim() in dims


def _first_sample(ids: Tensor) -> Tensor:
    return ids[0] if ids.dim() == 3 else ids


def _shapes(shapes: Any) -> Sequence[Sequence[int]]:
    """Those of the first sample, which has one shape or a list of them."""
    if isinstance(shapes[0], numbers.Integral):
        return [shapes]
    return shapes[:1] if isinstance(shapes[0][0], numbers.Integral) else shapes[0]


def _lengths(mask: Tensor) -> list[int]:
    return mask.sum(1, dtype=torch.int64).tolist()


def _tokens(latent: Tensor, patch: Sequence[int], axes: slice = slice(2, None)) -> int:
    return math.prod(grids.patches(latent.shape[axes], patch))


# The exceptions.

_frames_first = functools.partial(_rule, axes=(1, 3, 4))


def _kandinsky(model: Any, x: Inputs) -> list[Part]:
    """Channels come last. NABLA puts the tokens in an order of its own."""
    is_reordered = hasattr(model.config, "nabla_window") or x.get("sparse_params", {}).get("to_fractal")
    return [] if is_reordered else _rule(model, x, axes=(1, 2, 3))


def _kandinsky_s2v(model: Any, x: Inputs) -> list[Part]:
    """Earlier frames and a portrait come first."""
    config, axes = model.config, slice(1, 4)
    scales = config.patch_proj4x_coef, config.patch_proj2x_coef, config.patch_proj1x_coef
    sizes = [[a * b for a, b in zip(config.patch_size, scale)] for scale in scales]
    memory = [_tokens(latent, size, axes) for latent, size in zip(x["memory_hidden_states"], sizes)]
    portrait = _tokens(x["reference_hidden_states"], config.patch_size, axes)
    earlier = portrait + (sum(memory) if config.enable_framepack else memory[-1])
    return [reference(earlier), *_pictures(model, x, (1, 2, 3))]


def _latte(model: Any, x: Inputs) -> list[Part]:
    """Each frame attends by itself."""
    return _pictures(model, {"hidden_states": x["hidden_states"][:, :, 0]})


def _wan_animate_2(model: Any, x: Inputs) -> list[Part]:
    """The latents are a list."""
    return _pictures(model, {"hidden_states": x["hidden_states"][0][None]})


def _mochi(model: Any, x: Inputs) -> list[Part]:
    """Each sample attends by itself, without its padding."""
    return with_text(model, _pictures(model, x), _lengths(x["encoder_attention_mask"])[0])


def _framepack(model: Any, x: Inputs) -> list[Part]:
    """A lone prompt loses its padding."""
    mask = x["encoder_attention_mask"]
    prompt = _lengths(mask)[0] if len(mask) == 1 else mask.shape[1]
    return with_text(model, _pictures(model, x), prompt + (x["image_embeds"].shape[1] if "image_embeds" in x else 0))


def _lumina_2(model: Any, x: Inputs) -> list[Part]:
    """Each image follows its prompt's last token, so prompts of several lengths leave no common grid."""
    lengths, image = _lengths(x["encoder_attention_mask"]), _pictures(model, x)[-1]
    return with_text(model, [image if len(set(lengths)) == 1 else video(image.tokens)], max(lengths), "first")


def _hidream(model: Any, x: Inputs) -> list[Part]:
    """T5's tokens and those of two of Llama's layers follow. An image that is not square is padded."""
    if not _has(x, "hidden_states", 4):
        return []
    image, llama = _pictures(model, x)[-1], x["encoder_hidden_states_llama3"]
    padding = 0 if image.sizes[1] == image.sizes[2] else model.max_seq - image.tokens
    return with_text(model, [image], padding + x["encoder_hidden_states_t5"].shape[1] + 2 * llama.shape[2])


def _omnigen(model: Any, x: Inputs) -> list[Part]:
    """The prompt and a token for the time come first."""
    image = _pictures(model, x)[-1]
    return with_text(model, [image], x["position_ids"].shape[-1] - image.tokens, "first")


def _joy_image(model: Any, x: Inputs) -> list[Part]:
    """The image is stacked with those that it edits, and is moved in front of them."""
    if not _has(x, "hidden_states", 6):
        return _rule(model, x)
    image = _pictures(model, {"hidden_states": x["hidden_states"][:, 0]})[-1]
    edited = reference((x["hidden_states"].shape[1] - 1) * image.tokens)
    return with_text(model, [image, edited], x["encoder_hidden_states"].shape[1])


def _fibo_2(model: Any, x: Inputs) -> list[Part]:
    """A prompt becomes gist tokens, more for a longer one. They lead, unless a batch has several numbers of them."""
    from diffusers.models.transformers.transformer_bria_fibo2 import compute_gist_count

    config, mask = model.config, x.get("encoder_attention_mask")
    lengths = [x["encoder_hidden_states"].shape[2]] if mask is None else _lengths(mask)
    limits = config.min_num_gist_tokens, config.max_num_gist_tokens, config.gist_step
    gists = compute_gist_count(lengths, *limits, config.gist_min_text_len, config.gist_max_text_len)
    edited = sum(_tokens(latent, (1, config.patch_size, config.patch_size)) for latent in x.get("context_latents", ()))
    side: Any = "first" if len(set(gists)) == 1 else "last"
    return with_text(model, [*_pictures(model, x), reference(edited)], max(gists), side)


def _z_image(model: Any, x: Inputs) -> list[Part]:
    """Each input is a list, and each part is padded to 32 tokens. In Omni's lists of lists the parts interleave."""
    if not isinstance(x["x"][0], Tensor) or len({latent.shape for latent in x["x"]}) > 1:
        return []
    patch = x.get("f_patch_size", 1), *[x.get("patch_size", 2)] * 2
    image, prompt = video(*grids.patches(x["x"][0].shape[1:], patch)), max(map(len, x["cap_feats"]))
    return with_text(model, [image], -image.tokens % 32 + prompt + -prompt % 32, "last")


def _cosmos_controlnet(model: Any, x: Inputs) -> list[Part]:
    return _pictures(model, {"hidden_states": x["latents"]})


def _qwen_image_21(model: Any, x: Inputs) -> list[Part]:
    """The images to edit lie inside the prompt, four tokens to a slot, and the image comes last."""
    image, slots = video(*_shapes(x["img_shapes"])[-1]), x["img_mask"][0].cpu()
    kinds, counts = slots[: len(slots) - image.tokens // 4].unique_consecutive(return_counts=True)
    return [*(reference(4 * n) if kind else text(n) for kind, n in zip(kinds.tolist(), counts.tolist())), image]


def _cosmos_3(model: Any, x: Inputs) -> list[Part]:
    """The positions have their axes first."""
    return _packed(x, x["position_ids"].T) if _has(x, "position_ids", 2) else []


EXCEPTIONS: dict[str, Callable[[Any, Inputs], list[Part]]] = {
    "AnyFlowTransformer3DModel": _frames_first,
    "AnyFlowFARTransformer3DModel": lambda model, x: [],  # older chunks are in larger patches, in a cache
    "BriaFibo2Transformer2DModel": _fibo_2,
    "CogVideoXTransformer3DModel": _frames_first,
    "ConsisIDTransformer3DModel": _frames_first,
    "Cosmos3OmniTransformer": _cosmos_3,
    "CosmosControlNetModel": _cosmos_controlnet,
    "DreamLiteTransformer2DModel": lambda model, x: [video(*x["hidden_states"].shape[2:])],  # it has no patches
    "HiDreamImageTransformer2DModel": _hidream,
    "HunyuanVideoFramepackTransformer3DModel": _framepack,
    "JoyImageEditTransformer3DModel": _joy_image,
    "Kandinsky5Transformer3DModel": _kandinsky,
    "Kandinsky6SRTransformer3DModel": _kandinsky,
    "Kandinsky6Transformer3DModel": _kandinsky,
    "KandinskyS2VTransformer3DModel": _kandinsky_s2v,
    "LatteTransformer3DModel": _latte,
    "Lumina2Transformer2DModel": _lumina_2,
    "MochiTransformer3DModel": _mochi,
    "OmniGenTransformer2DModel": _omnigen,
    "QwenImage21Transformer2DModel": _qwen_image_21,
    "WanAnimate2Transformer3DModel": _wan_animate_2,
    "ZImageControlNetModel": _z_image,
    "ZImageTransformer2DModel": _z_image,
}
