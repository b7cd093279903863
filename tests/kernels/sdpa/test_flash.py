"""flash-attn's ops and torch's `varlen_attn`: what they mean, and what the pass makes of them."""

import itertools
import random
import re
import sys

import pytest
import torch
from flash_ops import FlashAttnFunc, batched, packed, reference, released_third, sage, third, xformers
from models import EXACT, rewriting_backend, run_rewritten, skip_inductor, sparse, through_aot_autograd
from reference import assert_close, clustered, error
from torch.nn.attention.varlen import varlen_attn

import sparse_compile as sc
from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.sdpa import flash


def edges(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def lowered(op, *args, options=EXACT, **kwargs):
    call, settings = flash.Flash.of(op, args, kwargs), parse(options)
    assert flash.reason_to_stay_dense(call, settings, False) is None
    return flash.sparse_flash(call, settings, True)


def assert_same_results(got, want):
    assert len(got) == len(want) and got[1].shape == want[1].shape
    assert_close(got[0], want[0])
    torch.testing.assert_close(got[1], want[1], atol=2e-2 if got[1].is_cuda else 1e-4, rtol=0)


def random_call(rng, device):
    """An op and its arguments. Some packings look like a batch, and some only seem to."""
    causal, window = rng.random() < 0.3, rng.choice([(-1, -1)] * 4 + [(40, -1), (-1, 7), (9, 30), (sys.maxsize, 0)])
    lengths = rng.choice([[200], [150, 150], [190, 10], [140, 10, 100, 50], [20, 150, 80, 50], [7, 0, 130, 60]])
    key_lengths = rng.choice([lengths, lengths, lengths[::-1], [n // 2 for n in lengths], [n + 70 for n in lengths]])
    shapes = [(sum(lengths),), (sum(key_lengths),)]
    if is_batch := rng.random() < 0.3:
        shapes = [(2, lengths[0]), (2, key_lengths[0])]
    q, (k, v) = device.randn(*shapes[0], 4, 32), device.randn(2, *shapes[1], rng.choice([1, 2, 4]), 32)
    named = {"softmax_scale": 0.3, "causal": causal, "window_size_left": window[0], "window_size_right": window[1]}
    if not is_batch:
        named |= {"cu_seqlens_q": edges(lengths, q.device), "cu_seqlens_k": edges(key_lengths, q.device)}
        for side, given in (("q", lengths), ("k", key_lengths)):
            named[f"max_seqlen_{side}"] = rng.choice([max(given), sum(given)])
    if rng.random() < 0.5:
        return third, (q, k, v), named
    named |= {"dropout_p": 0.0, "softcap": 0.0, "alibi_slopes": None, "return_softmax": False}
    return batched if is_batch else packed, (q, k, v), named


def test_random_calls_keep_their_meaning(device):
    rng = random.Random(0)
    for _ in range(50):
        op, args, named = random_call(rng, device)
        assert_same_results(lowered(op, *args, **named), op(*args, **named))


@pytest.mark.parametrize("lengths", [[2048], [2048, 2048], [2000, 48], [2000, 48, 1900, 148]], ids=str)
def test_video_models_packings_are_reordered(device, lengths):
    """Shuffled clusters are sparse only once they are put in order."""
    samples = sum(lengths) // 2048
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in device.put(*clustered(samples, 1, 2048, 64)))
    args = (q, k, v, *[edges(lengths, q.device)] * 2, 2048, 2048, 0.0, 0.125, False)
    with sc.record() as log:
        out = lowered(packed, *args, options={"min_tokens": 0})[0]
    want, padding = packed(*args)[0], slice(len(q) - lengths[-1], None)
    assert log.calls[0].density < 0.6 and 1e-4 < error(out, want) < 0.07
    if lengths[-1] < 2048:
        assert_close(out[padding], want[padding])


def test_keys_after_the_one_sequence_are_not_seen():
    args = (*torch.randn(3, 200, 2, 16), edges([200]), edges([150]), 200, 200, 0.0, 0.25, False)
    assert_same_results(lowered(packed, *args), packed(*args))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_pass_takes_them(device, dynamic):
    rng = random.Random(dynamic)
    for _ in range(2 if dynamic else 6):
        torch.compiler.reset()
        op, args, named = random_call(rng, device)
        got, (site,), (graph,) = run_rewritten(
            lambda op, args, named: op(*args, **named)[:2], op, args, named, dynamic=dynamic, **EXACT
        )
        assert site.rewritten and "ops.flash_attn" not in graph.code, site
        want = op(*args, **named)[:2]
        assert_same_results(got, want)
        assert [x.stride() for x in got] == [x.stride() for x in want]


def test_real_tokens_and_padding_in_one_graph(device):
    def attend(q, k, v, ends):
        return packed(q, k, v, ends, ends, 100, 100, 0.0, 0.2, False)[0].view(2, 100, -1)

    tensors = device.randn(3, 200, 2, 32)  # Inductor's C++ compiler would take half a minute
    compiled = (
        sparse(attend, keep=1.0) if tensors.is_cuda else torch.compile(attend, backend=rewriting_backend([], **EXACT))
    )
    for lengths in ([90, 10, 70, 30], [100, 0, 20, 80]):
        with sc.record() as log:
            got = compiled(*tensors, ends := edges(lengths, tensors.device))
        assert [call.sparse for call in log.calls] == [True]
        assert_close(got, attend(*tensors, ends))


def test_torchs_varlen_attn_trains(device):
    tensors = [device.randn(200, 2, 32).requires_grad_() for _ in range(3)]
    ends = edges([120, 30, 50], tensors[0].device)
    out, (site,), _ = run_rewritten(lambda *xs: varlen_attn(*xs, ends, ends, 120, 120), *tensors, **EXACT)
    want = reference(*tensors, ends, ends)[0]
    assert site.rewritten
    for got, wanted in zip(*([x, *torch.autograd.grad(x.float().square().sum(), tensors)] for x in (out, want))):
        assert_close(got, wanted, 3e-2 if got.is_cuda else 1e-4)


def test_flash_attns_own_backward_keeps_its_own_forward():
    q = torch.randn(1, 100, 2, 16)
    assert run_rewritten(lambda q: FlashAttnFunc.apply(q, q * 2, q * 3), q, **EXACT)[1][0].rewritten
    (site,) = run_rewritten(lambda q: FlashAttnFunc.apply(q, q * 2, q * 3), q.requires_grad_(), **EXACT)[1]
    assert "own backward" in site.reason


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda q: batched(q, q, q, 0.0, 0.2, False, -1, -1, 0.0, q[0, 0, :, 0], False)[0], "ALiBi"),
        (lambda q: third(q, q, q)[3], "its own backward"),
        (lambda q: third(q[:, :10], q, q)[0], "short"),
        (lambda q: sage(q), "SageAttention.*Have the model call"),
        (lambda q: xformers(q), "xformers.*Have the model call"),
    ],
)
def test_what_stays_dense_is_listed_with_the_reason(function, reason):
    _, (site,), (graph,) = run_rewritten(function, torch.randn(1, 100, 2, 16), min_tokens=50)
    assert re.search(reason, site.reason.with_remedy()) and "sparse_attn" not in graph.code


def test_atens_fused_op_gives_its_log_sum_exp():
    op, tensors = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, torch.randn(3, 1, 2, 100, 16)
    got, (site,), _ = run_rewritten(lambda *xs: op(*xs, is_causal=True), *tensors, **EXACT)
    assert site.rewritten
    assert_same_results(got, op(*tensors, is_causal=True))
    (site,) = run_rewritten(lambda *xs: sc.attention(*xs, return_lse=True), *tensors)[1]
    assert site.reason.startswith("short")


@pytest.mark.parametrize("is_compiled", [False, True])
def test_flash_attention_3_as_it_was_released(device, is_compiled):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            ends = {"cu_seqlens_q": cu, "cu_seqlens_k": cu, "max_seqlen_q": 200, "max_seqlen_k": 200}
            return released_third(q, k, v, **ends, is_causal=True, is_rotary_interleaved=True, num_splits=1)

    tensors, cu = device.randn(3, 300, 2, 32), edges([100, 200], device.device)
    want, model = Model()(*tensors), sc.enable(Model(), **EXACT)
    with sc.record() as log, torch.no_grad():
        got = (torch.compile(model, backend=rewriting_backend([], **EXACT)) if is_compiled else model)(*tensors)
    assert [call.sparse for call in log.calls] == [True]
    assert_same_results(got, want)


class Released(torch.nn.Module):
    def forward(self, x):
        return x + released_third(x.sin(), x.cos(), x * 2)[0]


@pytest.mark.filterwarnings("error::sparse_compile.NothingRewrittenWarning")
def test_the_backend_takes_the_release_of_flash_attention_3_between_its_graphs(monkeypatch):
    skip_inductor(monkeypatch, through_aot_autograd)
    model, x = torch.nn.Sequential(Released(), Released()), torch.randn(1, 512, 2, 16)
    options = {"keep": 0.5, "min_tokens": 0, "exclude": "0"}
    dense = model(x)
    with sc.record() as log:
        assert torch.equal(torch.compile(model, backend="aot_eager")(x), dense) and not log.calls
        got = torch.compile(model, backend="sparse_attn", options=options)(x)
    assert [(call.module, call.sparse) for call in log.calls] == [("0", False), ("1", True)]
    assert [(site.module, site.rewritten) for site in sc.explain(model, **options)(x).sites] == [
        ("0", False),
        ("1", True),
    ]
    assert 0 < sc.compare(model, **options)(x).runs[0].error == pytest.approx(error(got, dense), rel=1e-3)
    assert torch.equal(got, sc.enable(model, **options)(x))
