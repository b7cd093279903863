"""Reads and runs the layers that were trained beside a model's sparse attention, which ComfyUI's loader drops."""

import collections
import dataclasses
import itertools
import math
import pathlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_compile.integrations.checkpoints import WIDTH_OF_14B
from sparse_compile.integrations.checkpoints.files import read_checkpoint
from sparse_compile.integrations.checkpoints.names import GATE, PROJECTION
from sparse_compile.kernels.methods.tiling import tile_order
from sparse_compile.kernels.methods.vsa import CUBE
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.sdpa.arguments import Attention
from sparse_compile.kernels.sdpa.eager import try_sparse
from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.kernels.spec.settings import Settings
from sparse_compile.nn import SparseLinearAttention, coarse_attention

PRESETS = {GATE: "vsa", PROJECTION: "sla"}
SUFFIXES = {"set_weight": "weight", "scale_weight": "weight_scale"}  # FastH3's LoRAs, and older scaled fp8 files

_KEY = re.compile(rf"(?:^|(?<!refiner)\.)(?:transformer_)?blocks\.(\d+)\.(?:.*\.)?({GATE}|{PROJECTION})\.(\w+)$")

Weights = Mapping[str, Tensor]  # of one Linear


@dataclasses.dataclass(frozen=True)
class Trained:
    """A gate or a projection for each block. They stay on the CPU, and visit the GPU for their own call."""

    kind: str  # GATE or PROJECTION
    keep: float  # as their publishers train them
    layers: Sequence[Any]  # a gate is a function of its layer's input, and a projection is its weights

    @property
    def preset(self) -> str:
        return PRESETS[self.kind]

    @property
    def note(self) -> str:
        what = "gates" if self.kind == GATE else "projections"
        return (
            f"The {len(self.layers)} trained {what} are in use, keeping the trained selection in every step and layer"
        )

    def attend(
        self, index: int, hidden: Tensor, call: Attention, settings: Settings, layout: Layout | None, name: str
    ) -> Tensor | None:
        """Returns None where the call stays dense, which is recorded."""
        dtype = torch.bfloat16 if call.value.is_cuda and call.value.dtype.itemsize > 2 else call.value.dtype
        q, k, v = (x.to(dtype) for x in (call.query, call.key, call.value))  # the GPU kernels take 16 bits
        if self.kind == PROJECTION:
            with torch.device("meta"):
                layer = SparseLinearAttention(v.shape[3], keep=settings.keep, precision=settings.precision)
            layer.proj_l.load_state_dict(_to(self.layers[index], q.device, torch.float32), assign=True)
            with context.updated(module=name):
                return layer(q, k, v).to(call.value.dtype)
        settings = dataclasses.replace(settings, trained=True, min_tokens=0)
        grid = layout.op_grid(layout.tokens) if layout else ()
        out = try_sparse(Attention(q, k, v, call.attn_mask, scale=call.scale), settings, name, grid)
        if out is None or layout is None:
            return None
        coarse = _between_tiles(q, k, v, layout)
        gate = self.layers[index](hidden).view(len(q), -1, q.shape[1], q.shape[3]).transpose(1, 2)
        out = out.clone() if out.requires_grad else out  # the op's backward pass reads it
        return out.addcmul_(gate.to(dtype), coarse).to(call.value.dtype)


def attention_modules(model: Any) -> list[Any]:
    """Lists the self-attention of each block of Wan or MiniMax H3, and nothing for another model."""
    found = [getattr(block, "self_attn", getattr(block, "attn", None)) for block in getattr(model, "blocks", ())]
    return found if all(hasattr(x, "head_dim") and (hasattr(x, "o") or hasattr(x, "out_proj")) for x in found) else []


def gates_of(model: Any) -> Trained | None:
    """ComfyUIs after 0.33 load FastH3's gates into the model."""
    gates = [getattr(module, GATE, None) for module in attention_modules(model)]
    return Trained(GATE, 0.1, gates) if gates and all(gate is not None for gate in gates) else None


def read_trained(path: pathlib.Path, model: Any) -> Trained | None:
    """Returns None for a file with no such layers, and raises a ValueError if they are another model's."""
    found: dict[str, dict[int, dict[str, Tensor]]] = collections.defaultdict(lambda: collections.defaultdict(dict))
    for key, tensor in _tensors(read_checkpoint(path)):
        if match := _KEY.search(key):
            if found[match[2]][int(match[1])].setdefault(SUFFIXES.get(match[3], match[3]), tensor) is not tensor:
                raise ValueError(f"{path.name} holds several models: {key!r} is the second of its kind")
    if not found:
        return None
    (kind, blocks), modules = next(iter(found.items())), attention_modules(model)
    if not modules:
        raise ValueError(f"the layers in {path.name} are for Wan or MiniMax H3, and this is a {type(model).__name__}")
    if sorted(blocks) != list(range(len(modules))):
        counts = f"{len(blocks)} blocks, up to number {max(blocks)}, and this model has {len(modules)}"
        raise ValueError(f"{path.name} has {kind!r} for {counts}")
    output = getattr(modules[0], "o", None) or modules[0].out_proj
    shape = (output.in_features, output.out_features) if kind == GATE else (modules[0].head_dim,) * 2
    for index, weights in blocks.items():
        if fault := _fault(weights, shape, kind):
            raise ValueError(f"{kind!r} of block {index} in {path.name} {fault}")
    if kind == PROJECTION:
        return Trained(PROJECTION, 0.1, [blocks[index] for index in range(len(modules))])
    is_small_wan = hasattr(modules[0], "o") and shape[1] < WIDTH_OF_14B
    return Trained(GATE, 0.2 if is_small_wan else 0.1, [_gate(blocks[index], shape) for index in range(len(modules))])


def _tensors(state: Mapping[Any, Any]) -> Iterator[tuple[str, Tensor]]:
    """A trainer nests the weights, beside an optimiser's state under the same names."""
    for key, value in state.items():
        if isinstance(value, Tensor):
            yield str(key), value
        elif isinstance(value, Mapping) and "optim" not in str(key):
            yield from _tensors(value)


def _fault(weights: Weights, shape: tuple[int, int], kind: str) -> str | None:
    if missing := {"weight", *(["bias"] if kind == PROJECTION else [])} - weights.keys():
        return f"has no {missing.pop()}"
    weight = weights["weight"]
    is_packed = "comfy_quant" in weights and kind == GATE  # 4 bits take half the columns
    if weight.shape != shape and not (is_packed and weight.shape == (shape[0], shape[1] // 2)):
        return f"has shape {tuple(weight.shape)}, and this model needs {shape}"
    if "bias" in weights and weights["bias"].shape != shape[:1]:
        return f"has a bias of shape {tuple(weights['bias'].shape)}, and this model needs {shape[:1]}"
    if not is_packed and not (weight.is_floating_point() and weights.get("weight_scale", weight[0, 0]).numel() == 1):
        return f"holds {weight.dtype} and does not say how it was quantised: choose a file in 16 bits"
    return None


def _to(weights: Weights, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    moved = {name: weights[name].to(device).to(dtype) for name in ("weight", "bias") if name in weights}
    return moved | {"weight": moved["weight"] * float(weights["weight_scale"])} if "weight_scale" in weights else moved


def _gate(weights: Weights, shape: tuple[int, int]) -> Callable[[Tensor], Tensor]:
    if "comfy_quant" not in weights:
        return lambda x: F.linear(x, **_to(weights, x.device, x.dtype))
    import comfy.ops

    layer = comfy.ops.mixed_precision_ops(full_precision_mm=True).Linear(shape[1], shape[0], "bias" in weights)
    layer.load_state_dict(dict(weights), strict=False)
    return layer


def _between_tiles(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    """Attends between the tiles' means. Each segment around the video, such as H3's text, has tiles of its own."""
    grid: Any = layout.grid
    start, size, device = layout.grid_start, math.prod(CUBE), q.device
    spans = (0, start), (start + math.prod(grid), layout.tokens), *layout.protect, *layout.references
    tiles = [tile_order([(0, grid, CUBE)], math.prod(grid), device)[0, 0]]
    tiles[0] = tiles[0].where(tiles[0] < 0, tiles[0] + start)
    for first, end in itertools.pairwise(sorted({edge for span in spans for edge in span})):
        if first != start:
            tokens = torch.arange(first, end, dtype=torch.int32, device=device)
            tiles.append(F.pad(tokens, (0, (first - end) % size), value=-1))
    return coarse_attention(q, k, v, torch.cat(tiles)[None, None], layout.tokens, q.dtype)
