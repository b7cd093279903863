"""Whole attention calls, selection included, against dense SDPA on a GPU."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import sparse_compile as sc
from benchmarks.timing import (
    chosen_cases,
    dense_cudnn,
    kernel_times,
    milliseconds,
    print_kernel_times,
    print_machine,
    print_ratios,
)
from benchmarks.workloads import video_like

VIDEO = (16, 48, 52)
RIVALS = {"SDPA": F.scaled_dot_product_attention, "default": sc.attention}
# Heads, tokens and causality, at head size 128: the least that go sparse, alone and in a generation, and a longer one.
WORST_ALONE = [(12, 24576, False), (44, 20480, False), (4, 32768, False), (28, 32768, True), (12, 32768, False)]
WORST_IN_A_GENERATION = [(27, 8192, False), (40, 8192, False), (7, 16384, False), (12, 16384, False)]


def randn(heads: int, tokens: int, dim: int = 128) -> Tensor:
    return torch.randn(1, tokens, heads, dim, dtype=torch.bfloat16, device="cuda").transpose(1, 2)


def bound(function: Callable[..., Any], *tensors: Any, **options: Any) -> Callable[[], Any]:
    return functools.partial(function, *tensors, **options)


def peak_bytes(call: Callable[[], Tensor]) -> int:
    """Beyond the inputs and the output."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = call()
    return torch.cuda.max_memory_allocated() - before - out.nbytes


def presets() -> None:
    qkv = [x.transpose(1, 2) for x in video_like(VIDEO, 40)]
    calls = {name: bound(sc.attention, *qkv, preset=name, keep=0.125) for name in ("auto", "sla", "h3")}
    calls |= {name: bound(sc.attention, *qkv, preset=name, keep=0.125, grid=VIDEO) for name in ("vsa", "veda")}
    calls["auto, int8"] = bound(sc.attention, *qkv, keep=0.125, precision="int8")
    calls["auto, 128x128"] = bound(sc.attention, *qkv, keep=0.125, block_size=(128, 128))
    print_ratios("39,936 x 40, keep 0.125", milliseconds({"dense cuDNN": bound(dense_cudnn, *qkv), **calls}))
    print_kernel_times(calls["auto"])


def padding() -> None:
    qkv = [x.transpose(1, 2) for x in video_like(VIDEO, 40)]
    masks = {"no mask": None}
    for padded in (0, 200):
        masks[f"{padded} keys padded"] = torch.arange(39936, device="cuda")[None] >= padded  # type: ignore[assignment]
    for preset in ("auto", "sla"):
        calls = {name: bound(sc.attention, *qkv, mask, preset=preset, keep=0.125) for name, mask in masks.items()}
        print_ratios(f"{preset}, 39,936 x 40, keep 0.125", milliseconds(calls, turns=16))


def worst_case() -> None:
    """Random inputs, on which every head keeps everything: alone, and as 8 layers in 20 steps with guidance."""
    sigmas = [3 * t / (1 + 2 * t) for t in torch.linspace(1, 0.05, 20).tolist()]

    def generation(attend: Callable[[], Tensor]) -> None:
        steps = sc.Steps(len(sigmas), sigmas=sigmas)
        for index, branch in itertools.product(range(len(sigmas)), range(2)):
            with steps.step(index, branch):
                for _ in range(8):
                    attend()

    for cases, where in ((WORST_ALONE, "alone"), (WORST_IN_A_GENERATION, "in a generation")):
        for heads, tokens, causal in cases:
            qkv = [randn(heads, tokens) for _ in range(3)]
            calls = {name: bound(x, *qkv, is_causal=causal) for name, x in RIVALS.items()}
            calls = calls if cases is WORST_ALONE else {name: bound(generation, x) for name, x in calls.items()}
            with sc.record() as log:
                calls["default"]()
            title = f"randn, {tokens:,} x {heads}{', causal' * causal}, {where}{', dense' * (not log.calls[0].sparse)}"
            print_ratios(title, milliseconds(calls, turns=3 if cases is WORST_ALONE else 1, seconds=0.04))


def memory() -> None:
    """At the size of Wan 14B at 720p, which has 40 layers."""
    qkv = [x[:, :75600].transpose(1, 2) for x in video_like((20, 60, 64), 40)]
    sc.attention(*qkv)
    peak = max(peak_bytes(bound(sc.attention, *qkv)) for _ in range(3))
    before, steps = torch.cuda.memory_allocated(), sc.Steps(2, dense_steps=0)
    with steps.step(0):
        sc.attention(*qkv)
    carried = 40 * (torch.cuda.memory_allocated() - before)
    print(f"75,600 x 40: {peak / 2**20:.0f} MiB beyond dense, and {carried / 2**20:.0f} MiB carried", flush=True)


def training() -> None:
    """A forward and a backward pass on clusters of tokens, with the errors of the output and the gradients."""
    members, (of_keys, of_values) = torch.randint(256, (32768,), device="cuda"), (randn(12, 256) for _ in range(2))
    qkv = [(0.8 * x[:, :, members] + 0.45 * randn(12, 32768)).requires_grad_() for x in (of_keys, of_keys, of_values)]
    d_out = randn(12, 32768)

    def both(attend: Callable[..., Tensor], **options: Any) -> list[Tensor]:
        return [out := attend(*qkv, **options), *torch.autograd.grad(out, qkv, d_out)]

    calls = {"SDPA": bound(both, F.scaled_dot_product_attention)}
    calls |= {f"keep {keep}": bound(both, sc.attention, keep=keep) for keep in (0.05, 0.1, 0.2, 0.4)}
    print_ratios("32,768 x 12, forward and backward", milliseconds(calls, turns=2))
    want = calls.pop("SDPA")()
    for name, call in calls.items():
        errors = (f"{(x.float() - y).norm() / y.float().norm():.3f}" for x, y in zip(call(), want))
        print(f"  {name}: errors of out, dq, dk and dv {', '.join(errors)}", flush=True)


def causal() -> None:
    from transformers import LlamaConfig
    from transformers.integrations.sdpa_attention import repeat_kv
    from transformers.masking_utils import create_causal_mask

    q, k, v = randn(32, 65536), randn(8, 65536), randn(8, 65536)
    config, ones = LlamaConfig(attn_implementation="sdpa"), torch.ones(1, 65536, dtype=torch.int64, device="cuda")

    @torch.compile(backend="sparse_attn", options={"keep": 0.125}, fullgraph=True)
    def with_mask(q: Tensor, k: Tensor, v: Tensor, tokenizer_mask: Tensor) -> Tensor:
        mask = create_causal_mask(config, q[:, 0], tokenizer_mask, past_key_values=None)
        assert mask is not None
        return F.scaled_dot_product_attention(q, repeat_kv(k, 4), repeat_kv(v, 4), mask)

    calls = {
        "SDPA": bound(F.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True),
        "is_causal": bound(sc.attention, q, k, v, is_causal=True, enable_gqa=True, keep=0.125),
        "transformers' mask": bound(with_mask, q, k, v, ones),
    }
    print_ratios("causal, 65,536 x 32 on 8, keep 0.125", milliseconds(calls))
    peak = peak_bytes(calls["transformers' mask"])
    print(f"  workspace with the mask: {peak / 2**20:.0f} MiB; the mask as bits would be {65536**2 // 2**23} MiB")


def short() -> None:
    """The host's time counts here."""
    for heads, tokens, dim in ((24, 8192, 128), (12, 16384, 128), (6, 16384, 64)):
        qkv = [randn(heads, tokens, dim) for _ in range(3)]
        auto = bound(sc.attention, *qkv, keep=0.125, min_tokens=0)
        calls = {"dense cuDNN": bound(dense_cudnn, *qkv), "auto": auto, "128x128": bound(auto, block_size=(128, 128))}
        print_ratios(f"{tokens:,} x {heads} x {dim}, keep 0.125", milliseconds(calls, seconds=0.04))


def break_even() -> None:
    """At a density like those that the default target gives at these lengths."""
    for heads, dim in ((6, 64), (12, 128), (40, 128)):
        for tokens in (4096, 8192, 12288, 16384, 24576):
            qkv = [randn(heads, tokens, dim) for _ in range(3)]
            calls = {
                "SDPA": bound(F.scaled_dot_product_attention, *qkv),
                "auto": bound(sc.attention, *qkv, keep=0.2, min_tokens=0),
            }
            print_ratios(f"{tokens:,} x {heads} x {dim}, keep 0.2", milliseconds(calls, turns=3, seconds=0.03))


def scaling() -> None:
    for heads, tokens, dim in [*((12, 4**power, 128) for power in range(6, 10)), (4, 2**20, 128), (1, 2**20, 64)]:
        qkv = [randn(heads, tokens, dim) for _ in range(3)]
        call = bound(sc.attention, *qkv, keep=0.125, min_tokens=0)
        rows = min(tokens, 65536)  # dense time is linear in the queries, so the longest are timed on a part
        times = milliseconds({"dense": bound(dense_cudnn, qkv[0][:, :, :rows], *qkv[1:]), "auto": call}, turns=1)
        print_ratios(f"{tokens:,} x {heads} x {dim}", times | {"dense": times["dense"] * tokens / rows})
        kernels = kernel_times(call)
        planning = 1 - sum(ms for name, ms in kernels.items() if name.endswith("forward")) / sum(kernels.values())
        workspace = max(peak_bytes(call), peak_bytes(bound(sc.attention, *qkv, target_error=1.0, min_tokens=0)))
        print(f"  planning {planning:.0%} of GPU time, workspace {workspace / (3 * qkv[0].nbytes):.2f} x q, k and v")


if __name__ == "__main__":
    parser, cases = chosen_cases(
        __doc__, [presets, padding, worst_case, memory, training, causal, short, break_even, scaling]
    )
    names = parser.parse_args().cases
    print_machine()
    for name in names:
        torch.manual_seed(0)
        cases[name]()
