"""Whole models through the backend, against plain Inductor."""

import argparse
import copy
import functools
import statistics
from typing import Any

import torch
from torch import Tensor, nn

import sparse_compile as sc
from benchmarks.inputs import DINOV2, cosine, photograph
from benchmarks.timing import chosen_cases, milliseconds, print_machine, print_ratios


def dinov2(arguments: argparse.Namespace) -> None:
    """Pretrained, with default settings. Short lengths, with `min_tokens` lifted, show the break-even."""
    from transformers import AutoModel

    dtype = torch.bfloat16 if arguments.device == "cuda" and not arguments.fp32 else torch.float32
    model = AutoModel.from_pretrained(arguments.dinov2, dtype=dtype).to(arguments.device)
    for patches in arguments.patches:
        torch.compiler.reset()
        image = photograph("astronaut", patches).to(arguments.device, dtype)
        calls = {
            "Inductor": torch.compile(model, mode=arguments.mode),
            "sparse_attn": torch.compile(
                model, backend="sparse_attn", options={"min_tokens": 0, "mode": arguments.mode}
            ),
        }
        times = milliseconds({name: functools.partial(call, image) for name, call in calls.items()}, turns=3)
        print_ratios(f"DINOv2-small, {patches**2 + 1:,} tokens", times)
        with sc.record() as log:
            dense, sparse = (call(image).last_hidden_state.clone() for call in calls.values())
        density = f", density {statistics.mean(call.density for call in log.calls):.3f}" if log.calls else ""
        print(f"  cosine {cosine(sparse, dense):.4f}{density}", flush=True)


def _wan(large: bool = False) -> tuple[nn.Module, dict[str, Any]]:
    """Random weights, which show speed and never quality, and 81 frames of noise: 1.3B at 480p, or 14B at 720p.

    The 14B model has 4 of its 40 blocks, which are all alike.
    """
    from diffusers import WanTransformer3DModel

    heads, hidden, layers, size = (40, 13824, 4, (90, 160)) if large else (12, 8960, 30, (60, 104))
    with torch.device("cuda"):
        torch.set_default_dtype(torch.bfloat16)
        model = WanTransformer3DModel(num_attention_heads=heads, ffn_dim=hidden, num_layers=layers).eval()
        inputs = {
            "hidden_states": torch.randn(1, 16, 21, *size),
            "encoder_hidden_states": torch.randn(1, 512, 4096),
            "timestep": torch.tensor([500]),
        }
        torch.set_default_dtype(torch.float32)
    return model, inputs


def _wan_step(title: str, large: bool, keeps: list[float]) -> None:
    """The blocks are compiled one by one, as diffusers advises."""
    torch.compiler.reset()
    (model, inputs), calls = _wan(large), {}
    for keep in (None, *keeps):
        own: Any = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        sparse = {"backend": "sparse_attn", "options": {"keep": keep}}
        own.compile_repeated_blocks(fullgraph=True, **(sparse if keep else {}))
        calls[f"keep {keep}" if keep else "Inductor"] = functools.partial(own, **inputs)
    print_ratios(f"{title}, one step", milliseconds(calls, turns=2))


def wan(arguments: argparse.Namespace) -> None:
    _wan_step("Wan 1.3B, 32,760 tokens", False, arguments.keep)


def wan_14b(arguments: argparse.Namespace) -> None:
    _wan_step("Wan 14B, 75,600 tokens", True, arguments.keep)


def wan_pipeline(arguments: argparse.Namespace) -> None:
    """Twenty steps without guidance, planning afresh on every step and reusing the order."""
    from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline

    model, inputs = _wan()
    pipe = WanPipeline(None, None, None, scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0), transformer=model)
    pipe.set_progress_bar_config(disable=True)

    def generate(steps: int) -> Tensor:
        return pipe(
            prompt_embeds=inputs["encoder_hidden_states"], latents=inputs["hidden_states"], guidance_scale=1.0,
            num_inference_steps=steps, output_type="latent",
        ).frames  # fmt: skip

    def sparse(refresh_steps: int) -> Tensor:
        sc.compile_pipeline(pipe, dense_steps=0, refresh_steps=refresh_steps, keep=0.125)
        return generate(20)

    calls = {"afresh": functools.partial(sparse, 1), "reusing the order": functools.partial(sparse, 4)}
    times = milliseconds(calls, turns=2)
    print_ratios("Wan 1.3B, 20 steps, auto, keep 0.125", times)


if __name__ == "__main__":
    parser, cases = chosen_cases(__doc__, [dinov2, wan, wan_14b, wan_pipeline])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dinov2", default=DINOV2, help="the model's name or folder")
    parser.add_argument("--patches", type=int, nargs="+", default=[128, 192], help="along each side of the photograph")
    parser.add_argument("--keep", type=float, nargs="+", default=[0.2, 0.1], help="for Wan")
    parser.add_argument("--fp32", action="store_true", help="for dinov2: as it loads with no dtype")
    parser.add_argument("--mode", help="Inductor's mode, for both sides")
    parsed = parser.parse_args()
    print_machine(parsed.device)
    for case in parsed.cases:
        torch.manual_seed(0)
        with torch.no_grad():
            cases[case](parsed)
