"""The log-sum-exp of `sc.attention`, and of the fused ops that ring attention calls."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from models import run_rewritten
from reference import assert_close, attention, causal, clustered, error, gradients
from torch.nn.attention.bias import causal_lower_right

import sparse_compile as sc
from sparse_compile.idle import NothingRewrittenWarning
from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.sdpa import lse as fused_ops


def merged(q, k, v, attend):
    """Attention over two shards of the keys, as a ring merges them."""
    outs, lses = map(torch.stack, zip(*(attend(q, *shard) for shard in zip(k.chunk(2, 2), v.chunk(2, 2)))))
    return (outs * lses.softmax(0)[..., None]).sum(0).to(q.dtype)


def with_lse(**options):
    return lambda *tensors: sc.attention(*tensors, return_lse=True, **options)


def test_it_counts_the_summary_keys(device):
    q, k, v = (device.randn(1, 2, 2048, 64) for _ in "qkv")
    q = q / 4  # nearly flat attention, so the dropped keys hold most of the weight
    with sc.record() as log:
        out, lse = sc.attention(q, k, v, keep=0.25, min_tokens=0, return_lse=True)
    assert log.calls[0].density < 0.5 and lse.dtype == torch.float32
    assert torch.equal(out, sc.attention(q, k, v, keep=0.25, min_tokens=0))
    assert (lse - attention(q, k, v, return_lse=True)[1]).abs().max() < 0.15  # the kept keys alone are log 4 short


def test_sparse_shards_merge(device):
    q, k, v = device.put(*clustered(1, 2, 4096, 64))
    k[:, :, 2048:] *= 1.2  # so that the shards do not weigh the same
    with sc.record() as log:
        out = merged(q, k, v, with_lse(target_error=0.05, min_tokens=0))
    assert len(log.calls) == 2 and max(call.density for call in log.calls) < 0.7
    assert error(out, F.scaled_dot_product_attention(q, k, v)) < 0.06


@pytest.mark.parametrize(
    "options", [pytest.param({}, marks=pytest.mark.dense), {"keep": 1.0, "min_tokens": 0}], ids=["short", "every block"]
)
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_merged_shards_have_the_gradients_of_the_whole(device, options, backend):
    def attend(q, k, v):
        return merged(q, k, v, with_lse(**options))

    tensors = [device.randn(1, 2, 300, 64) for _ in "qkv"]
    run = torch.compile(attend, backend=backend, fullgraph=True) if backend else attend
    for got, want in zip(gradients(run, tensors, tensors[0]), gradients(attention, tensors, tensors[0])):
        assert_close(got, want)


def test_a_dense_step_and_a_symbolic_length_under_min_tokens(device):
    run = torch.compile(with_lse(preset="sla", min_tokens=256), backend="aot_eager", dynamic=True, fullgraph=True)
    with sc.record() as log:
        for tokens, dense_steps in ((300, 1), (200, 0)):
            tensors = [device.randn(2, 3, tokens, 64) for _ in "qkv"]
            with sc.Steps(2, dense_steps=dense_steps).step(0):
                for got, want in zip(run(*tensors), attention(*tensors, return_lse=True)):
                    assert_close(got, want, 1e-2 if device.device == "cuda" else None)
    assert [call.sparse for call in log.calls] == [False, False]


def _dense_cases(q):
    bias, hidden = torch.randn(70, 90, device=q.device), causal(70, 90, q.device).tril(-1)
    return {  # SDPA's arguments, and the mask that they amount to
        "causal training": ({"is_causal": True}, causal(70, 90, q.device)),
        "learned bias": ({"attn_mask": bias.to(q.dtype).requires_grad_()}, bias.to(q.dtype)),
        "dropout": ({"dropout_p": 0.5, "attn_mask": hidden}, hidden),
        "CausalBias": ({"attn_mask": causal_lower_right(70, 90)}, torch.ones_like(hidden).tril(20)),
    }


@pytest.mark.parametrize("reason", _dense_cases(torch.zeros(())))
def test_a_call_that_stays_dense(device, reason):
    q, k, v = device.randn(2, 4, 70, 64).requires_grad_(), device.randn(2, 4, 90, 64), device.randn(2, 4, 90, 64)
    arguments, mask = _dense_cases(q)[reason]
    with sc.record() as log:
        out, lse = sc.attention(q, k, v, **arguments, min_tokens=0, return_lse=True)
    want_out, want = attention(q, k, v, mask, return_lse=True)
    assert [reason in call.reason for call in log.calls] == [True]
    assert torch.equal(lse.isneginf(), want.isneginf())
    assert_close(lse.nan_to_num(neginf=0), want.nan_to_num(neginf=0), 1e-3)
    assert (error(out.nan_to_num(), want_out) < 0.01) == (reason != "dropout")


@pytest.mark.dense
@pytest.mark.parametrize("dim", [16, 300], ids=["the op", "a head too wide for it"])
def test_other_ranks_grouped_heads_and_no_keys(device, dim):
    q, k = torch.randn(2, 3, 4, 20, dim, device=device.device), torch.randn(1, 3, 2, 30, dim, device=device.device)
    logits = q.double() @ k.double().repeat_interleave(2, 2).mT * -0.1
    assert_close(sc.attention(q, k, k, scale=-0.1, enable_gqa=True, return_lse=True)[1], logits.logsumexp(-1))
    q, k = q[0, 0, 0], k[0, 0, 0]
    assert_close(sc.attention(q, k, k, scale=-0.1, return_lse=True)[1], logits[0, 0, 0].logsumexp(-1))
    assert sc.attention(q, k[:0], k[:0], return_lse=True)[1].tolist() == [-math.inf] * 20


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("flash_attention_for_cpu", (0.0, True)),
        ("flash_attention", (0.0, True)),
        ("cudnn_attention", (None, True, 0.0, True)),
        ("efficient_attention", (None, True, 0.0, True)),
    ],
)
def test_a_fused_op_keeps_the_shapes_and_the_values_of_its_results(device, name, arguments):
    op, tensors = getattr(torch.ops.aten, f"_scaled_dot_product_{name}"), [device.randn(1, 2, 200, 64) for _ in "qkv"]
    call, settings = fused_ops.Fused.of(op, (*tensors, *arguments), {"scale": 0.2}), parse({"keep": 1, "min_tokens": 0})
    assert fused_ops.is_fused(op) and fused_ops.reason_to_stay_dense(call, settings, False) is None
    ours = fused_ops.sparse_fused(call, settings, True)
    runs_here = (device.device == "cpu") == name.endswith("cpu")
    theirs = op(*(x if runs_here else x.to("meta") for x in tensors), *arguments, scale=0.2)
    assert len(ours) == len(theirs) and [x.shape for x in ours[:2]] == [x.shape for x in theirs[:2]]
    out, lse = attention(*tensors, causal(200, 200, device.device), 0.2, return_lse=True)
    for results in (ours, theirs) if runs_here else (ours,):
        assert_close(results[0], out)
        assert_close(results[1].flatten(2)[..., :200], lse, 1e-3)


def test_the_pass_lists_it_with_its_module():
    class Shard(torch.nn.Module):
        def forward(self, x):
            return with_lse(preset="sla", min_tokens=256)(x, x, x)[1], with_lse()(x, x, x)[1]

    model, x = torch.nn.Sequential(Shard()), torch.randn(1, 1, 300, 8)
    with sc.record() as log:
        got, (sparse, short), _ = run_rewritten(model, x)
    assert (sparse.module, sparse.rewritten, short.rewritten) == ("0", True, False) and "min_tokens" in short.reason
    assert [(call.module, call.sparse) for call in log.calls] == [("0", True), ("0", False)]
    torch.testing.assert_close(got, model(x))


def test_an_enabled_model_does_not_take_its_dense_call_again():
    class Wide(torch.nn.Module):
        def forward(self, x):
            return with_lse()(x, x, x)

    with sc.record() as log, warnings.catch_warnings():
        warnings.simplefilter("ignore", NothingRewrittenWarning)
        sc.enable(Wide())(torch.randn(1, 1, 8, 300))
    assert ["head size" in call.reason for call in log.calls] == [True]
