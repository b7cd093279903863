"""What only a card can show: no host sync, CUDA graphs, workspace, and no compile for each length."""

import pytest
import torch
from reference import clustered

import sparse_compile as sc
from sparse_compile.kernels import backends
from sparse_compile.kernels.runtime import dispatch, first_call
from sparse_compile.kernels.spec.planning import Description

pytestmark = pytest.mark.gpu
CALLS = {
    "auto": {},
    "keep_int8": {"keep": 0.3, "precision": "int8"},
    "causal": {"is_causal": True},
    "padded_protected": {"protect": [(5, 90)], "attn_mask": True},
    "h3": {"preset": "h3", "protect": [(0, 70)], "references": [(200, 900)]},
    "vsa": {"preset": "vsa", "grid": (5, 20, 30)},
    "veda": {"preset": "veda", "grid": (5, 20, 30), "protect": [(0, 9)]},
}


def on_card(tensors):
    return [x.to("cuda", torch.bfloat16) for x in tensors]


def arguments(name):
    mask = {"attn_mask": torch.rand(1, 3100, device="cuda") < 0.9} if "attn_mask" in CALLS[name] else {}
    return CALLS[name] | mask | {"min_tokens": 0}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("warm_ups", [1, 2], ids=["taped", "replayed"])
def test_a_cuda_graph_on_a_side_stream_redoes_the_selection(name, warm_ups):
    options = arguments(name)
    static, graph = on_card(clustered(1, 2, 3100, 64)), torch.cuda.CUDAGraph()
    for _ in range(warm_ups):
        sc.attention(*static, **options)
    with torch.cuda.graph(graph):  # capture fails on any host sync
        out = sc.attention(*static, **options)
    for _ in range(5):
        for old, new in zip(static, on_card(clustered(1, 2, 3100, 64))):
            old.copy_(new)
        graph.replay()
        assert torch.equal(out, sc.attention(*static, **options))
    assert not any(dispatch.verdicts.values())


@pytest.mark.parametrize(
    ("heads", "tokens", "dim", "calls", "options"),
    [
        (4, 131072, 128, 50, {"target_error": 1.0}),
        (4, 131072, 128, 2, {"preset": "sla"}),
        (2, 2**20, 128, 1, {"keep": 0.02, "is_causal": True}),
        (1, 2**20, 64, 1, {"target_error": 1.0}),
    ],
)
def test_the_workspace_is_bounded_and_flat(heads, tokens, dim, calls, options):
    qkv = torch.randn(3, 1, heads, tokens, dim, dtype=torch.bfloat16, device="cuda")
    sc.attention(*qkv, **options)  # a first call rehearses, which holds every buffer at once
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(calls):
        assert sc.attention(*qkv, **options)[0, :, -1].isfinite().all()
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() - before - qkv[0].nbytes <= min(
        2 * qkv.nbytes, max(640 * 2**20, 2 * qkv.nbytes / heads)
    )


def test_new_lengths_compile_nothing(monkeypatch):
    import triton

    def run(lengths):
        for tokens in lengths:
            x = torch.randn(1, 2, tokens, 64, dtype=torch.bfloat16, device="cuda")
            sc.attention(x, x, x, min_tokens=0)

    run([4096, 4101, 4400, 4500])  # Triton tells strides that 16 divides from those that it does not
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **found: compiled.append(found["repr"]))
    run(range(4200, 4940, 37))
    assert not compiled


@pytest.mark.parametrize("name", ["padded_protected", "vsa"])
def test_a_rehearsal_finds_every_kernel_of_a_first_call(name, monkeypatch):
    import triton

    compiled, prepare = [], first_call.prepare

    def prepare_then_watch(*given):
        prepare(*given)
        monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **found: compiled.append(found))

    monkeypatch.setattr(first_call, "prepare", prepare_then_watch)
    options, tensors = arguments(name), on_card(clustered(1, 2, 3100, 56))  # a head size that no other test has
    assert torch.equal(sc.attention(*tensors, **options), sc.attention(*tensors, **options))
    assert [found["repr"] for found in compiled] == []


def test_the_first_call_of_a_generation_compiles_for_its_later_steps(monkeypatch):
    import triton

    tensors, steps, compiled = on_card(clustered(1, 2, 3100, 88)), sc.Steps(4, dense_steps=0), []
    for index in range(4):
        with steps.step(index):
            sc.attention(*tensors, min_tokens=0)
        monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **found: compiled.append(found))
    assert [found["repr"] for found in compiled] == []


def test_the_order_is_the_same_on_a_full_card():
    """Its programs wait for each other, so a missing fence would show here."""
    q, k = torch.randn(2, 2, 20, 40000, 64, dtype=torch.bfloat16, device="cuda")
    planner = backends.load("portable").planner
    first, *others = (planner.content_order(q, k, None, None, Description("qk", 8)) for _ in range(8))
    assert (first.sort().values == torch.arange(40000, device="cuda")).all()
    assert all(torch.equal(first, other) for other in others)


def test_kernels_have_readable_names_in_the_profiler():
    tensors = on_card(clustered(1, 1, 2048, 64))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        sc.attention(*tensors, min_tokens=0).cpu()
    assert {"sparse_attn_rank", "sparse_attn_pool_keys"} <= {event.name for event in profile.events()}
