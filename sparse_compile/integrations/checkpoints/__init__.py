"""Loads the checkpoints that were trained for sparse attention into diffusers' Wan."""

import os
import pathlib
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparse_compile.integrations.checkpoints.files import read_checkpoint
from sparse_compile.integrations.checkpoints.names import GATE, OUR_HOLDER, Checkpoint
from sparse_compile.integrations.checkpoints.processors import SlaProcessor, VsaProcessor, read_options
from sparse_compile.integrations.checkpoints.transaction import commit, prepare
from sparse_compile.kernels import private

Transformer = TypeVar("Transformer", bound=nn.Module)

WIDTH_OF_14B = 5120  # FastWan keeps 0.1 of the cubes at this size, and 0.2 in its smaller models


def load_checkpoint(
    transformer: Transformer, path_or_state_dict: str | os.PathLike[str] | Mapping[str, Any], **options: Any
) -> Transformer:
    """Load all of a FastWan or TurboDiffusion checkpoint into a `WanTransformer3DModel`, and return that.

    Its self-attention then runs the method that the checkpoint was trained with. The options are those of the layer
    in `sc.nn`, such as `keep`, and override those that a saved model holds. After any error the model is as it was.

    Example:
        >>> sc.load_checkpoint(pipe.transformer, "FastWan2.1-T2V-1.3B-Diffusers", keep=0.2)
    """
    model = private.unwrapped(transformer)
    _check_model(model)
    if isinstance(path_or_state_dict, Mapping):
        checkpoint = Checkpoint(path_or_state_dict)
    else:
        checkpoint = Checkpoint(read_checkpoint(pathlib.Path(path_or_state_dict).expanduser()))
    given = {key: value for key, value in options.items() if value is not None}
    guess, processors = _guess(checkpoint, model.blocks[0].attn1.inner_dim), []
    guessed: dict[str, Any] = {}
    for number, block in enumerate(model.blocks):
        saved = checkpoint.saved_options(number)
        known = given if saved is None else read_options(saved) | given
        guessed |= {key: value for key, value in guess.items() if key not in known}
        processors.append(_processor(block.attn1, checkpoint.layer, guess | known))
    changes = prepare(model, processors, checkpoint)
    if guessed:  # before any change, since a warning can be made an error
        values = " and ".join(f"{key}={value!r}" for key, value in guessed.items())
        advice = "Pass what it was trained with, which also silences this"
        warnings.warn(
            f"load_checkpoint guessed {values}, which this checkpoint does not record. {advice}", stacklevel=2
        )
    commit(changes)
    return transformer


def _guess(checkpoint: Checkpoint, width: int) -> dict[str, Any]:
    """What the publishers use. They all use softmax features, but a model that was saved from here may not."""
    if checkpoint.layer == GATE:
        return {"keep": 0.1 if width >= WIDTH_OF_14B else 0.2}
    return {"keep": 0.1} | ({"feature_map": "softmax"} if checkpoint.holder == OUR_HOLDER else {})


def _processor(attn: Any, layer: str, options: Mapping[str, Any]) -> SlaProcessor | VsaProcessor:
    with torch.device("meta"):
        if layer == GATE:
            return VsaProcessor(attn.inner_dim, attn.heads, **options)
        return SlaProcessor(attn.inner_dim // attn.heads, **options)


def _check_model(model: Any) -> None:
    """Refuses a model whose weights, or the copies that it computes with, are not simply its parameters."""
    if "WanTransformer3DModel" not in (kind.__name__ for kind in type(model).__mro__):
        advice = ": give it pipe.transformer" if hasattr(model, "transformer") else ""
        raise TypeError(f"load_checkpoint needs diffusers' WanTransformer3DModel, not a {type(model).__name__}{advice}")
    modules, weights = list(model.modules()), list(model.parameters())
    hooks = [name for x in modules if hasattr(x, "_diffusers_hook") for name in x._diffusers_hook.hooks]
    leaves_are_hooked = any(hasattr(x, "_hf_hook") for x in modules)
    if "group_offloading" in hooks or (leaves_are_hooked and any(x.is_meta for x in weights)):
        change = "offloading"
    elif any(getattr(x, "fused_projections", False) for x in modules):
        change = "fusing projections"
    elif any(hasattr(x, "base_layer") for x in modules):
        change = "adding a LoRA"
    elif any(type(x.data) is not Tensor or not x.is_floating_point() for x in weights):
        change = "quantising or sharding the weights"
    else:
        return
    raise ValueError(f"load the checkpoint before {change}: this model's weights can no longer be replaced")
