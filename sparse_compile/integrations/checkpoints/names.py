"""Finds each of a model's weights under the name that a checkpoint gives it, and checks them all."""

import collections
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

GATE, PROJECTION = "to_gate_compress", "proj_l"  # FastWan's trained layer, and TurboDiffusion's
OUR_HOLDER = "attn1.processor."  # where a loaded block has that layer
EXTRA_STATE = "_extra_state"  # torch's key for what `get_extra_state` returns
INT8_BLOCK = 128  # TurboDiffusion's quantised weights have one scale for each square of this side

_TRAINED = re.compile(
    rf"(?P<prefix>(?:.*\.)?)blocks\.\d+\.(?P<holder>(?:(?:self_attn|attn1)\.(?:.*\.)?)?)(?P<layer>{GATE}|{PROJECTION})\."
)
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")  # at any depth

# From diffusers' names to those of Wan's own repository, applied in this order.
_WANS_NAMES = {
    r"^condition_embedder\.(time|text)_embedder\.linear_1\.": r"\1_embedding.0.",
    r"^condition_embedder\.(time|text)_embedder\.linear_2\.": r"\1_embedding.2.",
    r"^condition_embedder\.time_proj\.": "time_projection.1.",
    r"^condition_embedder\.image_embedder\.": "img_emb.",
    r"^img_emb\.norm1\.": "img_emb.proj.0.",
    r"^img_emb\.ff\.net\.0\.proj\.": "img_emb.proj.1.",
    r"^img_emb\.ff\.net\.2\.": "img_emb.proj.3.",
    r"^img_emb\.norm2\.": "img_emb.proj.4.",
    r"^img_emb\.pos_embed": "img_emb.emb_pos",
    r"^proj_out\.": "head.head.",
    r"^scale_shift_table": "head.modulation",
    r"\.scale_shift_table": ".modulation",
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.to_([qkv])\.": r".\1.",
    r"\.to_out\.0\.": ".o.",
    r"\.add_([kv])_proj\.": r".\1_img.",
    r"\.norm_added_k\.": ".norm_k_img.",
    r"\.norm2\.": ".norm3.",
    r"\.ffn\.net\.(\d)(\.proj)?\.": r".ffn.\1.",
}
# Likewise to those of FastVideo's modules.
_FASTVIDEOS_NAMES = {
    r"\.time_embedder\.": ".time_embedder.mlp.",
    r"\.time_proj\.": ".time_modulation.linear.",
    r"\.(linear_1|net\.0\.proj)\.": ".fc_in.",
    r"\.(linear_2|net\.2)\.": ".fc_out.",
    r"\.to_out\.0\.": ".to_out.",
    r"\.attn1\.": ".",
    r"^(blocks\.\d+)\.norm2\.": r"\1.self_attn_residual_norm.norm.",
}


class Checkpoint:
    """A state dict, with the way in which it spells its keys. Errors give keys as the checkpoint spells them."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        candidates = list(_trained_states(state))
        if not candidates:
            raise ValueError(
                f"the checkpoint was not trained for sparse attention: it lacks FastWan's 'blocks.0.{GATE}.weight' "
                f"and TurboDiffusion's 'blocks.0.self_attn.attn_op.local_attn.{PROJECTION}.weight'"
            )
        _, self.state, self.prefix = candidates[0]
        if len(candidates) > 1:
            places = ", ".join(repr(place + prefix) for place, _, prefix in candidates)
            raise ValueError(f"the checkpoint holds several models, under {places}: pass the state dict of one")
        self.keys = {_WRAPPERS.sub("", str(key)): key for key in self.state}
        spellings = collections.Counter(x.group("holder", "layer") for x in map(_TRAINED.match, self.keys) if x)
        self.holder, self.layer = spellings.most_common(1)[0][0]
        votes = collections.Counter(part for key in self.keys for part in key.removeprefix(self.prefix).split("."))
        self.renames: dict[str, str] = {}
        if votes["cross_attn"] > votes["attn2"]:
            self.renames = _WANS_NAMES
        elif votes["fc_in"] + votes["fc_out"] > votes["net"]:
            self.renames = _FASTVIDEOS_NAMES
        if f"{self.prefix}patch_embedding.proj.weight" in self.keys:  # FastVideo's trainer; its converter has no `proj`
            self.renames = self.renames | {r"^patch_embedding\.": "patch_embedding.proj."}

    def name(self, ours: str) -> str:
        """The key of a weight that diffusers calls `ours`."""
        ours = _WRAPPERS.sub("", ours)
        block, trained, rest = ours.partition(f"{OUR_HOLDER}{self.layer}.")
        if trained:
            return f"{self.prefix}{block}{self.holder}{self.layer}.{rest}"
        for pattern, theirs in self.renames.items():
            ours = re.sub(pattern, theirs, ours)
        return self.prefix + ours

    def saved_options(self, block: int) -> Any:
        """What a block's processor wrote into its state dict, or None in a file from elsewhere."""
        return self.state.get(self.keys.get(f"{self.prefix}blocks.{block}.{OUR_HOLDER}{EXTRA_STATE}"))

    def check(self, shapes: Mapping[str, torch.Size]) -> None:
        """Raises a ValueError unless the checkpoint has exactly these weights."""
        wanted: dict[str, tuple[list[torch.Size], torch.dtype | None]] = {}
        for ours, shape in shapes.items():
            name = self.name(ours)
            if parts := self._quantised(name):
                blocks = torch.Size(-(-size // INT8_BLOCK) for size in shape)
                wanted |= {parts[0]: ([shape], torch.int8), parts[1]: ([blocks], None)}
            else:  # TurboDiffusion embeds patches with a Linear, whose columns are in the convolution's order
                flat = [torch.Size((shape[0], shape[1:].numel()))] if ours == "patch_embedding.weight" else []
                wanted[name] = ([shape, *flat], None)
        # Older releases of diffusers saved a norm that Wan never uses, and diffusers ignores it too.
        ignored = ".norm_added_q.", f".{OUR_HOLDER}{EXTRA_STATE}"
        unexpected = [key for name, key in self.keys.items() if not (name in wanted or any(x in name for x in ignored))]
        problems = {
            "missing": [repr(name) for name in wanted if name not in self.keys],
            "unexpected": list(map(repr, unexpected)),
            "wrong": [
                f"{key!r} {fault}"
                for name, key in self.keys.items()
                if name in wanted and (fault := _fault(self.state[key], *wanted[name]))
            ],
        }
        if lines := [f"{kind}: {_some(found)}" for kind, found in problems.items() if found]:
            raise ValueError("\n  ".join(["the checkpoint does not fit this model, which is unchanged", *lines]))

    def weight(self, ours: str, shape: torch.Size) -> Tensor:
        name = self.name(ours)
        if not (parts := self._quantised(name)):
            return self.state[self.keys[name]].reshape(shape)
        integers, scales = (self.state[self.keys[part]] for part in parts)
        scales = scales.float().repeat_interleave(INT8_BLOCK, 0).repeat_interleave(INT8_BLOCK, 1)
        return integers * scales[: shape[0], : shape[1]]

    def _quantised(self, name: str) -> tuple[str, str] | None:
        layer, _, kind = name.rpartition(".")
        parts = f"{layer}.int8_weight", f"{layer}.scale"
        return parts if kind == "weight" and parts[0] in self.keys else None


def _trained_states(state: Mapping[Any, Any], place: str = "") -> Iterator[tuple[str, Mapping[Any, Any], str]]:
    """Each trained model in `state`, however deep a trainer put it: where it is, its dict, and its keys' prefix."""
    matches = (_TRAINED.match(_WRAPPERS.sub("", str(key))) for key, x in state.items() if isinstance(x, Tensor))
    for prefix in dict.fromkeys(match["prefix"] for match in matches if match):
        yield place, state, prefix
    for key, inner in state.items():
        if isinstance(inner, Mapping) and "optim" not in str(key):  # an optimiser's state may go by the same names
            yield from _trained_states(inner, f"{place}{key}/")


def _fault(x: Any, shapes: list[torch.Size], dtype: torch.dtype | None) -> str | None:
    """`dtype` None stands for any floating type."""
    if not isinstance(x, Tensor) or x.is_meta or x.layout != torch.strided or type(x.data) is not Tensor:
        return f"is not an ordinary tensor with data, but a {type(x).__name__} on {getattr(x, 'device', 'no device')}"
    if x.shape not in shapes:
        return f"has shape {tuple(x.shape)}, and the model needs {' or '.join(str(tuple(s)) for s in shapes)}"
    fits = x.dtype == dtype if dtype else x.is_floating_point()
    return None if fits else f"holds {x.dtype}, not {dtype or 'floating-point numbers'}"


def _some(items: list[str], most: int = 12) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
