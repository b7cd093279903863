"""Self-attention for diffusers' Wan through the trained layers of `sc.nn`."""

import functools
import json
from typing import Any

import torch
from torch import Tensor, nn

from sparse_compile.integrations.checkpoints.names import EXTRA_STATE
from sparse_compile.kernels.methods import parse
from sparse_compile.nn import SparseLinearAttention, VideoSparseAttention


def read_options(saved: Any) -> dict[str, Any]:
    """The inverse of `get_extra_state`. ASCII survives a script that casts a whole state dict to 16 bits."""
    try:
        return dict(json.loads(bytes(saved.to(torch.uint8).tolist())))
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        advice = f"drop the keys that end in {EXTRA_STATE!r}, and give `keep`"
        raise ValueError(f"the options that were saved with this model are damaged: {advice}") from error


class _Processor:
    """What diffusers calls in place of its `WanAttnProcessor`. Its subclasses are modules, so they own weights."""

    _parallel_config: Any = None  # diffusers sets it when it splits the tokens among ranks
    options: dict[str, Any]

    def trained_options(self) -> dict[str, Any]:
        """The options that are part of the model. Others, such as `precision`, belong to a run."""
        settings = parse(self.options)
        return {"keep": settings.keep, "block_size": settings.block_size}

    def get_extra_state(self) -> Tensor:
        """JSON as a tensor of bytes, so that every way of saving a state dict takes it along."""
        return torch.tensor(list(json.dumps(self.trained_options()).encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        saved = read_options(state)
        if "feature_map" in saved:
            self.feature_map = saved.pop("feature_map")
        self.options = self.options | saved

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        state.setdefault(prefix + EXTRA_STATE, self.get_extra_state())  # weights alone leave the options as they are
        super()._load_from_state_dict(state, prefix, *args)  # type: ignore[misc]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, hidden_states: Tensor, rotary_emb: Any) -> Tensor:
        raise NotImplementedError

    def forward(
        self, attn: Any, hidden_states: Tensor, encoder_hidden_states: None, attention_mask: None, rotary_emb: Any
    ) -> Tensor:
        if self._parallel_config is not None:
            raise ValueError("a trained checkpoint selects among all tokens, so it cannot run with context parallelism")
        if encoder_hidden_states is not None or attention_mask is not None:
            raise ValueError("a trained checkpoint's layers do self-attention with no mask")
        if attn.fused_projections:
            q, k, v = attn.to_qkv(hidden_states).chunk(3, 2)
        else:
            q, k, v = attn.to_q(hidden_states), attn.to_k(hidden_states), attn.to_v(hidden_states)
        q, k, v = (x.unflatten(2, (attn.heads, -1)) for x in (attn.norm_q(q), attn.norm_k(k), v))
        q, k = _rotated(q, *rotary_emb[:2]), _rotated(k, *rotary_emb[:2])
        # The GPU kernels take 16 bits, as the publishers' do, and dense attention would be another model.
        dtype = torch.bfloat16 if v.is_cuda and v.dtype.itemsize > 2 else v.dtype
        q, k, v = (x.transpose(1, 2).to(dtype) for x in (q, k, v))
        out = self.attend(q, k, v, hidden_states, rotary_emb).transpose(1, 2).flatten(2)
        return attn.to_out[1](attn.to_out[0](out.type_as(hidden_states)))


class SlaProcessor(_Processor, SparseLinearAttention):  # type: ignore[misc]
    def trained_options(self) -> dict[str, Any]:
        return super().trained_options() | {"feature_map": self.feature_map}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, hidden_states: Tensor, rotary_emb: Any) -> Tensor:
        return SparseLinearAttention.forward(self, q, k, v)


class VsaProcessor(_Processor, VideoSparseAttention):  # type: ignore[misc]
    def attend(self, q: Tensor, k: Tensor, v: Tensor, hidden_states: Tensor, rotary_emb: Any) -> Tensor:
        return VideoSparseAttention.forward(self, q, k, v, hidden_states, tuple(rotary_emb[2].shape[:3]))


def send_the_grid(model: Any) -> None:
    """Wan's blocks are not told the grid, so it travels beside the rotary embedding, as an empty tensor's shape.

    Kept on a module, it would be wrong for two threads, and for a block that is run again in a backward pass.
    """
    model.rope.register_forward_hook(functools.partial(_with_grid, model.blocks[0].attn1))


def _with_grid(attn: Any, rope: nn.Module, inputs: tuple[Tensor], rotary_emb: Any) -> Any:
    if not isinstance(attn.processor, VsaProcessor):  # it has been replaced since
        return rotary_emb
    patch: Any = rope.patch_size
    return *rotary_emb[:2], inputs[0].new_empty(*(size // step for size, step in zip(inputs[0].shape[2:], patch)), 0)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each pair of neighbouring channels. The tables give every angle twice."""
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return (x * cos + turned * sin).type_as(x)
