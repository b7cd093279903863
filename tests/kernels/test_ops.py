"""The ops' registrations and their stored form."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline
from models import Block, run_rewritten
from reference import random_index

import sparse_compile as sc
from sparse_compile.kernels import ops
from sparse_compile.kernels.methods import decode, parse
from sparse_compile.kernels.runtime import backward
from sparse_compile.kernels.sdpa import flash
from sparse_compile.kernels.spec import reasons, settings


def tensors(device, requires_grad=True):
    q = device.randn(2, 300, 4, 64).transpose(1, 2)
    return [x.requires_grad_(requires_grad) for x in (q, device.randn(2, 2, 300, 64), device.randn(2, 2, 300, 64))]


@pytest.mark.parametrize(
    "options",
    [{"keep": 0.8}, {"preset": "sla"}, {"preset": "vsa", "grid": (3, 9, 10), "keep": 0.5}],
    ids=["auto", "sla", "vsa"],
)
def test_opcheck_attention(device, options):
    text, mask = parse({"min_tokens": 0, **options}).encode(), device.put(torch.rand(2, 1, 1, 300) < 0.9)
    torch.library.opcheck(ops.attention, (*tensors(device), mask, None, None, None, False, text))


def test_opcheck_block_sparse_attention_and_backward(device):
    text = parse({"preset": "sla", "min_tokens": 0}).encode()
    index = device.put(random_index(2, 4, 3, 5, 2))
    torch.library.opcheck(ops.block_sparse_attention, (*tensors(device), None, index, None, 0.1, False, text))
    inputs = tensors(device, requires_grad=False)
    out, lse, blocks = ops.block_sparse_attention(*inputs, None, index, None, 0.1, False, text)
    torch.library.opcheck(
        ops.attention_backward, (*inputs, None, None, None, 0.1, False, text, None, blocks, None, out, out, lse, lse)
    )


def test_opcheck_token_scores(device):
    kept = device.put(torch.randint(90, (2, 1, 30)))
    torch.library.opcheck(ops.token_scores, (device.randn(2, 1, 90, 48), device.randn(2, 1, 7, 48), kept, 0.1))


def test_schemas_only_grow():
    """Exported graphs hold these. A change may add arguments with defaults at the end, and nothing else."""
    names = ("attention", "block_sparse_attention", "attention_backward", "token_scores")
    assert_expected_inline(
        "\n".join(str(getattr(torch.ops.sparse_attn, name).default._schema) for name in names),
        """\
sparse_attn::attention(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? labels, Tensor? bounds, float? scale, bool is_causal, str settings, SymInt[]? grid=None, str module="", Tensor? prior=None, float? softcap=None) -> (Tensor, Tensor, Tensor, Tensor)
sparse_attn::block_sparse_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor index, Tensor? counts, float? scale, bool is_causal, str settings) -> (Tensor, Tensor, Tensor)
sparse_attn::attention_backward(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? labels, Tensor? bounds, float? scale, bool is_causal, str settings, SymInt[]? grid, Tensor blocks, Tensor? orders, Tensor out, Tensor d_out, Tensor lse, Tensor d_lse, float? softcap=None) -> (Tensor, Tensor, Tensor)
sparse_attn::token_scores(Tensor visual, Tensor text, Tensor kept, float scale) -> Tensor""",
    )


@pytest.mark.parametrize(
    ("rest", "marks"),
    [
        ("", {}),
        (',"replay":false,"trained":true,"with_lse":true', {"trained": True, "with_lse": True}),
        (',"why_dense":"it has dropout (0.1)"', {"why_dense": "it has dropout (0.1)"}),
    ],
)
def test_stored_settings_of_format_1_are_migrated(rest, marks):
    stored = '{"format":1,"preset":"h3","keep":0.2,"min_tokens":0,"block_size":[64,128],"protect":[[0,9]]'
    want = parse({"preset": "h3", "keep": 0.2, "min_tokens": 0, "block_size": (64, 128), "protect": [(0, 9)]})
    got = decode(f"{stored}{rest}}}")
    assert got == dataclasses.replace(want, **marks) == decode(got.encode()) and '"format":2' in got.encode()
    with pytest.raises(ValueError, match="format 3"):
        decode('{"format":3}')


def test_a_stored_reason_keeps_its_type():
    old = decode('{"format":1,"preset":"sla","why_dense":"short: 9 keys"}')
    new = decode(dataclasses.replace(old, why_dense=reasons.Dropout(0.5)).encode()).why_dense
    assert isinstance(old.why_dense, reasons.Short) and old.why_dense == "short: 9 keys"
    assert [(type(x), x) for x in (new, pickle.loads(pickle.dumps(new)))] == [
        (reasons.Dropout, "it has dropout (0.5)")
    ] * 2


@pytest.mark.parametrize("mark", ["auxiliary", "with_lse", "inference", "why_dense"])
def test_a_mark_is_not_an_option(mark):
    with pytest.raises(ValueError, match=f"unknown option '{mark}'"):
        sc.attention(*torch.randn(3, 1, 1, 8, 8), **{mark: True})


@pytest.mark.parametrize("reason", [reasons.OutOfMemory(), reasons.NoGain()])
def test_a_call_that_gives_up_is_dense_with_that_reason(reason, monkeypatch):
    def give_up(*_):
        raise reasons.DenseFallback(reason)

    monkeypatch.setattr("sparse_compile.kernels.runtime.forward.forward", give_up)
    tensors = torch.randn(3, 1, 1, 300, 16)
    with sc.record() as log:
        out = sc.attention(*tensors, min_tokens=0)
    assert torch.equal(out, torch.nn.functional.scaled_dot_product_attention(*tensors))
    assert [type(call.reason) for call in log.calls] == [type(reason)]


def test_numpy_numbers_are_options_like_any_other():
    given = {"keep": np.float32(0.5), "min_tokens": np.int64(0), "protect": [(np.int32(0), np.int64(9))]}
    assert parse(given).encode() == parse({"keep": 0.5, "min_tokens": 0, "protect": [(0, 9)]}).encode()


def packed_batch(x, **options):
    ends, tokens = torch.tensor([0, 100, 128, 200, 256], dtype=torch.int32), x[0].transpose(0, 1)
    call = flash.Flash("flash_attn::_flash_attn_varlen_forward", 4, *[tokens] * 3, None, -1, -1, ends, ends, 128, 128)
    return flash.sparse_flash(call, parse(options), False)[0]


WAYS_TO_TRAIN = {
    "function": lambda x, **options: sc.attention(x, x, x, **options),
    "short with lse": lambda x, **options: sc.attention(x, x, x, return_lse=True, **options | {"min_tokens": 999})[0],
    "listed": lambda x, min_tokens, **options: sc.block_sparse_attention(
        x, x, x, random_index(1, 2, 2, 2, 1), **options
    ),
    "h3": lambda x, **options: sc.h3_attention(x, x, x, **options)[0],
    "veda": lambda x, **options: sc.veda_attention(x, x, x, grid=(4, 8, 8), **options),
    "sla layer": lambda x, **options: sc.nn.SparseLinearAttention(16, **options)(x, x, x),
    "vsa layer": lambda x, **options: sc.nn.VideoSparseAttention(32, 2, **options)(x, x, x, None, (4, 8, 8)),
    "enable": lambda x, **options: sc.enable(Block(16), **options)(x[0]),
    "pass": lambda x, **options: run_rewritten(Block(16), x[0], **options)[0],
    "flash": packed_batch,
}


@pytest.mark.parametrize("way", WAYS_TO_TRAIN)
def test_deterministic_reaches_the_backward_pass(monkeypatch, way):
    seen, run = [], backward.backward
    monkeypatch.setattr(
        backward, "backward", lambda request, *rest: seen.append(request.settings) or run(request, *rest)
    )
    for given in (True, None):
        seen.clear()
        x = torch.randn(1, 2, 256, 16, requires_grad=True)
        WAYS_TO_TRAIN[way](x, min_tokens=0, deterministic=given).sum().backward()
        assert {found.deterministic for found in seen} == {given}


def test_shares_are_counted_in_integers():
    assert settings.share_of(100, 0.29) == 29
    assert settings.share_of(100, 0.07, round_up=True) == 7
