"""Loads the checkpoints that were trained for sparse attention into diffusers' Wan."""

import os
import pathlib
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparse_compile.integrations.checkpoints.files import read_checkpoint
from sparse_compile.integrations.checkpoints.names import GATE, Checkpoint
from sparse_compile.integrations.checkpoints.processors import SlaProcessor, VsaProcessor, send_the_grid
from sparse_compile.kernels import private

Transformer = TypeVar("Transformer", bound=nn.Module)

WIDTH_OF_14B = 5120  # FastWan keeps 0.1 of the cubes at this size, and 0.2 in its smaller models


def load_checkpoint(
    transformer: Transformer, path_or_state_dict: str | os.PathLike[str] | Mapping[str, Any], **options: Any
) -> Transformer:
    """Load all of a FastWan or TurboDiffusion checkpoint into a `WanTransformer3DModel`, and return that.

    Its self-attention then runs the method that the checkpoint was trained with. The options are those of the layer
    in `sc.nn`, such as `keep`. After any error the model is as it was.
    """
    model = private.unwrapped(transformer)
    _check_model(model)
    if isinstance(path_or_state_dict, Mapping):
        checkpoint = Checkpoint(path_or_state_dict)
    else:
        checkpoint = Checkpoint(read_checkpoint(pathlib.Path(path_or_state_dict).expanduser()))
    processors = [_processor(block.attn1, checkpoint.layer, options) for block in model.blocks]
    weights = {name: x for name, x in model.named_parameters() if ".processor." not in name}
    for number, processor in enumerate(processors):
        weights |= dict(processor.named_parameters(f"blocks.{number}.attn1.processor"))
    checkpoint.check({name: x.shape for name, x in weights.items()})

    for block, processor in zip(model.blocks, processors):
        like = block.attn1.norm_q.weight  # which keeps the type of the arithmetic when Linears are stored in fp8
        if isinstance(processor, VsaProcessor):
            processor.to(like.dtype)
        if not like.is_meta:
            processor.to_empty(device=like.device)
        processor._parallel_config = getattr(block.attn1.processor, "_parallel_config", None)
        block.attn1.set_processor(processor.requires_grad_(like.requires_grad).train(model.training))
    with torch.no_grad():
        for name, parameter in list(model.named_parameters()):
            weight = checkpoint.weight(name, parameter.shape)
            if parameter.is_meta:
                owner, _, leaf = name.rpartition(".")
                filled = nn.Parameter(weight.to(parameter.dtype, copy=True), parameter.requires_grad)
                setattr(model.get_submodule(owner), leaf, filled)
            else:
                parameter.copy_(weight)
    if checkpoint.layer == GATE:
        send_the_grid(model)
    return transformer


def _processor(attn: Any, layer: str, options: Mapping[str, Any]) -> SlaProcessor | VsaProcessor:
    width = attn.inner_dim
    with torch.device("meta"):
        if layer != GATE:
            return SlaProcessor(width // attn.heads, **options)
        keep = options.get("keep")
        keep = keep if keep is not None else 0.1 if width >= WIDTH_OF_14B else 0.2
        return VsaProcessor(width, attn.heads, **{**options, "keep": keep})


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
