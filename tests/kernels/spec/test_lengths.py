"""What goes sparse when `min_tokens` is not given."""

import types

import pytest
import torch
import torch.nn.functional as F
from flash_ops import packed
from models import run_rewritten
from reference import EPSILON, attention, clustered, error, gradients

import sparse_compile as sc
from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.runtime.calls import Call
from sparse_compile.kernels.sdpa import decide, flash, sharded
from sparse_compile.kernels.sdpa.arguments import Attention
from sparse_compile.kernels.spec import lengths

CARDS = {"H100": (9, 0, 132), "A100": (8, 0, 108), "RTX 4090": (8, 9, 128), "B200": (10, 0, 148)}


@pytest.fixture
def why(monkeypatch):
    """The reason for one size on the CPU, or on a card that is given by name."""

    def find(where, heads, tokens, dim=128, queries=None, by_row=False, is_causal=False, alone=False, **options):
        if where in CARDS:
            card = types.SimpleNamespace(**dict(zip(("major", "minor", "multi_processor_count"), CARDS[where])))
            monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
            monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        device = torch.device("cpu" if where == "cpu" else "cuda")
        monkeypatch.setattr(decide, "why_short", lengths.why_short.__wrapped__)  # it remembers the card before
        lengths.card_speed.cache_clear()
        size = lengths.Size(device, heads, queries or tokens, tokens, dim, by_row, is_causal)
        reason = decide.too_short(size, parse(options))
        reason = reason or (lengths.why_short_alone.__wrapped__(size, parse(options)) if alone else None)
        monkeypatch.undo()
        lengths.card_speed.cache_clear()
        assert reason is None or (reason.startswith("short") and "min_tokens" in reason)
        assert Call("", reason is None, reason=reason).is_short == bool(reason)
        return reason

    return find


def test_a_gpu_needs_both_the_length_and_the_work(why):
    assert not why("H100", 40, 8192) and not why("H100", 12, 16384)
    assert "too little work" in why("H100", 6, 16384, 64) and "too little work" in why("H100", 12, 8192)
    assert "4096 queries are fewer" in why("H100", 4000, 4096)


def test_probes_that_serve_one_call_need_more_queries(why):
    assert "outside a generation" in why("H100", 12, 16384, alone=True) and not why("H100", 12, 24576, alone=True)
    assert why("H100", 32, 24576, is_causal=True, alone=True) and not why("H100", 32, 32768, is_causal=True, alone=True)
    assert not why("H100", 6, 36865, 64, alone=True) and not why("cpu", 1, 8192, alone=True)
    assert why("H100", 12, 32760, queries=4680, alone=True) and not why("H100", 12, 32760, queries=4680)
    assert not any(why("H100", 12, 32760, queries=4680, alone=True, **x) for x in ({"keep": 0.15}, {"min_tokens": 9}))


def test_small_heads_and_causality_are_less_work(why):
    heads = -(-lengths.GPU_PAIRS // 16384**2)
    assert not why("H100", heads, 16384) and why("H100", heads, 16384, 64) and not why("H100", 2 * heads, 16384, 64)
    assert why("H100", heads, 16384, is_causal=True) and not why("H100", 2 * heads, 16384, is_causal=True)


def test_a_slower_card_gains_from_less_work(why):
    cards = "RTX 4090", "A100", "H100", "B200"
    fewest = [next(heads for heads in range(1, 999) if not why(card, heads, 8192)) for card in cards]
    assert fewest == sorted(set(fewest))


def test_a_chunk_needs_queries_and_work(why):
    assert not why("H100", 32, 65536, queries=2048, by_row=True)
    assert "work" in why("H100", 32, 8192, queries=2048, by_row=True)
    assert "chunk" in why("H100", 32, 2**20, queries=512, by_row=True)


def test_a_chunk_of_video_needs_no_mask(why):
    for where in ("H100", "RTX 4090", "cpu"):
        assert not why(where, 12, 32760, queries=4680) and not why(where, 12, 32760, queries=4680, keep=0.15)
        assert "chunk" in why(where, 40, 32760, queries=1560)
        assert why(where, 999, 512, queries=32760) and why(where, 999, 32760, queries=512)  # a prompt, either way
        assert why(where, 999, 32760, queries=4680, is_causal=True)
    assert "work" in why("H100", 12, 9360, queries=4680) and not why("RTX 4090", 12, 9360, queries=4680)


def test_a_chunk_on_its_cache_meets_the_target(device):
    q, k, v = device.put(*clustered(1, 2, 2048, 64))
    with sc.record() as log:
        out = sc.attention(q[:, :, -512:], k, v, min_tokens=2048)
    assert log.calls[0].density < 0.7 and error(out, attention(q[:, :, -512:], k, v)) < 0.075


def test_the_cpu_goes_by_the_length(why):
    assert why("cpu", 999, 4096) and not why("cpu", 1, 8192, 16)
    assert "only on one core" in why("cpu", 9, 65536, is_causal=True) and why("cpu", 9, 65536, by_row=True)


@pytest.mark.parametrize(
    ("keep", "is_causal", "tokens"),
    [(0.05, True, 4096), (0.125, True, 4096), (0.25, True, 8192), (0.125, False, 8192), (0.5, False, 16384)],
)
def test_on_the_cpu_a_larger_keep_needs_more_tokens(why, keep, is_causal, tokens):
    options = {"keep": keep, "is_causal": is_causal}
    assert not why("cpu", 9, tokens, **options) and f"({tokens} by default" in why("cpu", 9, tokens - 1, **options)


def test_a_prompt_with_a_small_keep_goes_sparse_with_no_other_option():
    q, k, v = clustered(1, 1, 4300, 16)
    with sc.record() as log:
        out = sc.attention(q, k, v, is_causal=True, keep=0.125)
    (call,) = log.calls
    assert call.sparse and call.density < 0.2
    question = attention(q[:, :, -64:], k, v, torch.ones(64, 4300, dtype=torch.bool).tril(4300 - 64))
    assert error(out[:, :, -64:], question) < EPSILON[out.dtype]


@pytest.mark.parametrize(("where", "tokens"), [("cpu", 4096), ("H100", 16384), ("RTX 4090", 16384)])
def test_a_preset_and_a_given_min_tokens_go_by_the_length_alone(why, where, tokens):
    for options in ({"preset": "sla"}, {"min_tokens": tokens}):
        assert not why(where, 1, tokens, 16, is_causal=True, **options) and why(where, 999, tokens - 1, **options)


def test_a_fake_card_starts_no_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", None)
    assert lengths.card_speed.__wrapped__(torch.device("cuda")) == 1


@pytest.fixture
def little_work(monkeypatch):
    """A GPU's kind of rule on any device: 300 tokens, and the work of four heads of size 16 at 512."""
    monkeypatch.setattr(lengths, "least", least := lambda *_: lengths.Least(300, 300, 4 * 512**2 * (16 + 56)))
    monkeypatch.setattr(decide, "least", least)
    monkeypatch.setattr(lengths, "why_short", uncached := lengths.why_short.__wrapped__)
    monkeypatch.setattr(decide, "why_short", uncached)


def test_one_graph_decides_by_the_work_when_it_runs_and_its_backward_agrees(device, little_work):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    graphs = []
    compiled = torch.compile(attend, backend=lambda g, _: graphs.append(sc.rewrite(g, keep=0.5)) or g, dynamic=True)
    for batch, tokens, is_sparse in ((3, 400, False), (2, 520, True), (4, 400, True), (9, 290, False)):
        tensors = device.put(*clustered(batch, 2, tokens, 16, sharpness=1.0))
        with sc.record() as log:
            got = gradients(compiled, tensors, tensors[0])
        (call,) = log.calls
        assert call.sparse == is_sparse != call.is_short
        assert ("too little work" in (call.reason or "")) == (batch == 3)
        for own, exact in zip(got, gradients(attention, tensors, tensors[0])):
            assert (error(own, exact) > EPSILON[own.dtype]) == is_sparse
    (graph,) = graphs
    assert "**2" in graph.meta["sparse_attn"].sites[0].condition


def test_a_static_graph_and_an_eager_call_count_the_batch_of_broadcast_queries(little_work):
    q, k = torch.randn(1, 2, 512, 16), torch.randn(2, 2, 512, 16)
    sites = [run_rewritten(lambda q, k: F.scaled_dot_product_attention(q, k, k), q, x)[1][0] for x in (q, k)]
    with sc.record() as log:
        sc.attention(q, q, q), sc.attention(q, k, k)
    assert [site.reason for site in sites] == [call.reason for call in log.calls]
    assert "too little work" in sites[0].reason and sites[1].rewritten


def test_packed_sequences_are_weighed_as_they_are_and_not_as_one(little_work):
    def reason(count):
        x, ends = torch.empty(400 * count, 2, 16), 400 * torch.arange(count + 1, dtype=torch.int32)
        call = flash.Flash.of(packed, (x[:-1], x[:-1], x[:-1], ends, ends, 400, 400, 0.0, 0.25, False), {})
        return flash.reason_to_stay_dense(call, parse({"keep": 0.5}), False)

    assert "too little work" in reason(3) and reason(4) is None


def test_a_graph_of_dtensors_leaves_the_work_to_each_rank(little_work, monkeypatch):
    call = Attention(*torch.empty(3, 1, 1, 512, 16))
    assert "too little work" in decide.reason_to_stay_dense(call, torch.float32, parse({}), False, False)
    monkeypatch.setattr(sharded, "is_sharded", lambda _: True)
    monkeypatch.setattr(sharded, "reason_to_stay_dense", lambda _: None)
    assert decide.reason_to_stay_dense(call, torch.float32, parse({}), False, False) is None
    assert "rank" in decide.length_condition(call, parse({}))
