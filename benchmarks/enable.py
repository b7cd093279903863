"""What `sc.enable` adds to a step of Wan 1.3B that stays dense: `python -m benchmarks.enable`. Weights are random."""

import argparse
import copy
from typing import Any

import torch
from diffusers import WanTransformer3DModel

import sparse_compile as sc
from benchmarks.timing import milliseconds, print_machine


def overhead(model: Any, frames: int, height: int, width: int, turns: int) -> None:
    """The sizes are in tokens."""
    latents, text = (
        torch.randn(shape, device=model.device, dtype=model.dtype)
        for shape in ((1, 16, frames, 2 * height, 2 * width), (1, 512, model.config.text_dim))
    )
    inputs = latents, torch.tensor([500], device=model.device), text
    enabled = sc.enable(copy.deepcopy(model, {id(weight): weight for weight in model.parameters()}), min_tokens=1024)

    def dense_step() -> Any:
        with sc.Steps(2).step(0):
            return enabled(*inputs)

    with sc.record() as log:
        dense_step()
    if len(log.calls) != 2 * len(model.blocks) or any(call.sparse for call in log.calls):
        raise SystemExit(f"enable should have seen every attention, and left it dense:\n{log}")
    plain, ours = milliseconds({"plain": lambda: model(*inputs), "enabled": dense_step}, turns).values()
    print(f"{frames * height * width:,} tokens: plain {plain:.1f} ms, enabled {ours:.1f} ms, {ours / plain - 1:+.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="the same 30 layers, 16 wide, on the CPU: the host's share")
    is_tiny = parser.parse_args().tiny
    device = "cpu" if is_tiny else "cuda"
    print_machine(device)
    torch.manual_seed(0)
    tiny = dict(num_attention_heads=1, attention_head_dim=16, ffn_dim=16, text_dim=16)
    with torch.device(device):
        wan = WanTransformer3DModel(num_layers=30, **(tiny if is_tiny else dict(num_attention_heads=12, ffn_dim=8960)))
    wan = wan.to(device, torch.float32 if is_tiny else torch.bfloat16).eval()
    with torch.no_grad():
        for size in [(1, 32, 32)] if is_tiny else [(21, 30, 52), (5, 30, 52)]:  # 81 and 17 frames at 480p
            overhead(wan, *size, turns=8)
