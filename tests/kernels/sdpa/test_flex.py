"""FlexAttention under `enable` and under the pass."""

import random

import pytest
import torch
from models import EXACT, rewriting_backend, skip_inductor, through_aot_autograd
from reference import assert_close, attention, clustered, error, gradients
from torch.nn.attention.flex_attention import (
    BlockMask,
    and_masks,
    create_block_mask,
    create_mask,
    flex_attention,
    or_masks,
)

import sparse_compile as sc
from sparse_compile.kernels.sdpa import flex
from sparse_compile.kernels.spec.masks import Mask

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")


def causal(b, h, i, j):
    return j <= i


class Model(torch.nn.Module):
    def __init__(self, attend=flex_attention, **arguments):
        super().__init__()
        self.attend, self.arguments = attend, arguments

    def forward(self, q, k, v):
        return self.attend(q, k, v, **self.arguments)


WAYS = {
    "enable": lambda arguments, options: sc.enable(Model(**arguments), **options),
    "enable, compiled inside": lambda arguments, options: sc.enable(
        Model(torch.compile(flex_attention, backend="aot_eager", fullgraph=True), **arguments), **options
    ),
    "pass": lambda arguments, options: torch.compile(
        Model(**arguments), backend=rewriting_backend([], **options), fullgraph=True
    ),
}


def run(model, *tensors):
    with sc.record() as log, torch.no_grad():
        return model(*tensors), log.calls


@pytest.mark.parametrize("way", WAYS)
def test_with_every_block_kept_it_is_the_same_attention(device, way):
    documents = device.put(torch.arange(300) // torch.tensor([[110], [170]]))

    def mod(b, h, i, j):
        return (documents[b, i] == documents[b, j]) & (j <= i + h) & (i != 7)

    q, (k, v) = device.randn(2, 4, 300, 32), device.randn(2, 2, 2, 300, 32)
    blocks, mask = (make(mod, 2, 4, 300, 300, device.device) for make in (create_block_mask, create_mask))
    arguments = {"block_mask": blocks, "scale": 0.3, "enable_gqa": True, "return_lse": True}
    (out, lse), calls = run(WAYS[way](arguments, EXACT), q, k, v)
    want, want_lse = attention(q, k, v, mask, 0.3, return_lse=True)
    assert [call.sparse for call in calls] == [True]
    assert_close(out, want)
    torch.testing.assert_close(lse.double(), want_lse, atol=2e-2 if q.is_cuda else 1e-4, rtol=0)


@pytest.mark.parametrize("way", ["enable", "backend"])
def test_gradients(device, way, monkeypatch):
    if device.device == "cpu":
        monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)  # it has no kernel
        skip_inductor(monkeypatch, through_aot_autograd)
    tensors, sizes = [device.randn(1, 2, 512, 64) for _ in "qkv"], (1, 1, 512, 512, device.device)
    blocks, mask = (make(lambda b, h, i, j: j // 100 <= i // 100, *sizes) for make in (create_block_mask, create_mask))
    if way == "enable":
        model = sc.enable(Model(torch.compile(flex_attention), block_mask=blocks), **EXACT)
    else:
        model = torch.compile(Model(block_mask=blocks), backend="sparse_attn", options=EXACT)
    with sc.record() as log:
        got = gradients(model, tensors, tensors[0])
    assert [call.sparse for call in log.calls] == [True]
    for own, want in zip(got, gradients(lambda *xs: attention(*xs, mask), tensors, tensors[0])):
        assert_close(own, want)


@pytest.mark.parametrize("way", ["enable", "pass"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_it_goes_sparse_within_its_blocks(way, is_masked):
    q, k, v = clustered(1, 1, 1024, 32)
    listed = torch.tensor([0, 1, 2, 3, 4, 5, 7, 6], dtype=torch.int32).expand(1, 1, 8, 8)
    blocks = BlockMask.from_kv_blocks(torch.full((1, 1, 8), 7, dtype=torch.int32), listed) if is_masked else None
    model = WAYS[way]({"block_mask": blocks}, {"keep": 0.6, "min_tokens": 512})
    out, (call,) = run(model, q, k, v)
    assert call.density < 0.8 and 1e-6 < error(out, flex_attention(q, k, v, block_mask=blocks)) < 0.7
    v[:, :, 768:896] += 100
    assert (error(run(model, q, k, v)[0], out) < 1e-5) == is_masked


@pytest.mark.filterwarnings("ignore::sparse_compile.NothingRewrittenWarning")
@pytest.mark.parametrize("why", ["score_mod", "1 GiB", "short"])
def test_what_stays_dense_is_listed(why, monkeypatch):
    monkeypatch.setattr(flex, "MOST_MASK_BYTES", 256**2)  # one head's
    tensors, options = torch.randn(3, 1, 2, 256, 16), {"keep": 0.5, "min_tokens": 512 * (why == "short")}
    arguments = {"block_mask": create_block_mask(lambda b, h, i, j: j <= i + h, 1, 1, 256, 256, "cpu")}
    model = Model(**arguments, score_mod=(lambda x, b, h, i, j: x + (j - i) / 9) if why == "score_mod" else None)
    want, (site,) = model(*tensors), sc.explain(model, **options)(*tensors).sites
    got, (call,) = run(sc.enable(model, **options), *tensors)
    assert torch.equal(got, want) and call.reason == site.reason and why in call.reason and "Flex" in call.reason


def _mask_mods(ids, real):
    """By name: the function, and whether it can be put as rules."""
    return {
        "causal": (lambda b, h, i, j: i >= j, True),
        "documents": (lambda b, h, i, j: (ids[b][i] == ids[b][j]) & ~(j - h > i) & real[b, j] & (i != 7), True),
        "window": (lambda b, h, i, j: (i - j).abs() < 150, True),
        "sinks": (lambda b, h, i, j: (j <= i) & ((i - j <= 130) | (j < 4) | (i % 100 == 0)), True),
        "frames": (lambda b, h, i, j: i // 90 + 1 > j // 90, True),
        "padding": (lambda b, h, i, j: real[b, j], True),
        "composed": (and_masks(causal, or_masks(lambda b, h, i, j: j + 200 > i, lambda b, h, i, j: j < 9)), True),
        "two ranges": (lambda b, h, i, j: (j < i - 200) | (j == i), False),
        "stride": (lambda b, h, i, j: (i - j) % 3 == 0, False),
    }


@pytest.fixture
def masks_given(monkeypatch):
    """Every mask counts as large. Lists the kinds of mask that the op gets."""
    seen, check = [], Mask.of
    monkeypatch.setattr(flex, "SMALL_MASK_BYTES", 0)
    monkeypatch.setattr(flex, "OUTPUTS_OF_RULES", 0)
    monkeypatch.setattr(Mask, "of", lambda *xs: seen.append(found := check(*xs)) or found)
    return seen


@pytest.mark.parametrize("way", ["enable", "pass"])
@pytest.mark.parametrize("name", _mask_mods(0, 0))
def test_a_large_mask_takes_no_byte_for_each_pair(device, way, name, masks_given):
    ids, real = device.put(torch.arange(420) // torch.tensor([[110], [270]]), torch.rand(2, 420) < 0.9)
    mod, has_rules = _mask_mods(ids, real)[name]
    q, (k, v), sizes = device.randn(2, 2, 400, 32), device.randn(2, 2, 1, 420, 32), (2, 2, 400, 420, device.device)
    model = WAYS[way]({"block_mask": create_block_mask(mod, *sizes), "enable_gqa": True}, EXACT)
    out, (call,) = run(model, q, k, v)
    assert_close(out, attention(q, k, v, create_mask(mod, *sizes)))
    assert call.sparse and all((x.values is None or x.values.shape[2] == 1) == has_rules for x in masks_given)
    assert call.visited == pytest.approx(create_mask(mod, *sizes).float().mean().item(), rel=0.1)  # the method had them


@pytest.mark.parametrize("way", ["enable", "backend"])
@pytest.mark.parametrize("size", [64, 256])
def test_lists_that_were_made_by_hand_hold_beside_the_rules(device, way, size, masks_given, monkeypatch):
    if device.device == "cpu":
        monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    skip_inductor(monkeypatch, through_aot_autograd)
    draw, tokens = random.Random(size), 3 * size - 20
    kinds = device.put(
        torch.tensor([[[1, 0, 0], *([draw.choice([0, 1, 2]) for _ in "123"] for _ in "12")] for _ in "hh"])
    )
    kinds[0, 2], kinds[1, 1] = device.put(torch.tensor([0, 1, 2])), 0
    lists = [((kinds == x).sum(2).int()[None], (kinds != x).byte().argsort(stable=True).int()[None]) for x in (1, 2)]
    blocks = BlockMask.from_kv_blocks(*lists[0], *lists[1], size, causal, seq_lengths=(tokens, tokens))
    pairs = kinds.repeat_interleave(size, 1).repeat_interleave(size, 2)[None, :, :tokens, :tokens]
    mask, tensors = (pairs == 2) | (pairs == 1).tril(), [device.randn(1, 2, tokens, 64) for _ in "qkv"]
    if way == "enable":
        model = sc.enable(Model(torch.compile(flex_attention), block_mask=blocks), **EXACT)
    else:
        model = torch.compile(Model(block_mask=blocks), backend="sparse_attn", options=EXACT)
    for own, want in zip(*(gradients(f, tensors, tensors[0]) for f in (model, lambda *xs: attention(*xs, mask)))):
        assert_close(own, want)
    assert masks_given and all(x.values is None for x in masks_given)


CAPS = {
    "softcap": (lambda x, b, h, i, j: 3.0 * torch.tanh(x / 3.0), True),
    "scaled": (lambda x, b, h, i, j: (x * 0.5).tanh() * 3, True),
    "scale": (lambda x, b, h, i, j: x / 2, True),
    "twice": (lambda x, b, h, i, j: x.tanh().tanh(), False),
    "by head": (lambda x, b, h, i, j: (x / 3).tanh() * (h + 1), False),
    "square": (lambda x, b, h, i, j: x * x, False),
    "inverse": (lambda x, b, h, i, j: 2 / (x * x + 1), False),
}


@pytest.mark.filterwarnings("ignore::sparse_compile.NothingRewrittenWarning")
@pytest.mark.parametrize("way", ["enable", "pass"])
@pytest.mark.parametrize("name", CAPS)
def test_a_score_mod_that_is_a_softcap_goes_sparse(device, way, name):
    (mod, is_taken), tensors = CAPS[name], [2 * device.randn(1, 2, 256, 32) for _ in "qkv"]
    arguments = {"score_mod": mod, "block_mask": create_block_mask(causal, 1, 1, 256, 256, device.device)}
    out, calls = run(WAYS[way](arguments, EXACT), *tensors)
    assert any(call.sparse for call in calls) == is_taken
    if is_taken:
        assert_close(out, Model(**arguments)(*(x.float() for x in tensors)))


@pytest.mark.parametrize("way", WAYS)
@torch._dynamo.config.patch(specialize_float=torch.__version__ >= "2.15")  # it refuses a float that has changed
def test_two_layers_keep_their_own_softcaps(way):
    def layer(cap):
        return {"score_mod": lambda x, b, h, i, j: cap * torch.tanh(x / cap)}

    for cap in (2.0, 5.0, 0.5, 5.0):
        tensors = 2 * torch.randn(3, 1, 1, 128, 16)
        out, (call,) = run(WAYS[way](layer(cap), EXACT), *tensors)
        assert call.sparse
        assert_close(out, flex_attention(*tensors, **layer(cap)))


def test_one_graph_serves_many_lengths_and_a_score_mod_that_does_nothing():
    graphs = []
    compiled = torch.compile(
        flex_attention, backend=lambda g, _: graphs.append(sc.rewrite(g, **EXACT)) or g, dynamic=True
    )
    for tokens in (300, 420):
        x, blocks = torch.randn(1, 2, tokens, 16), create_block_mask(causal, 1, 1, tokens, tokens, "cpu")
        out, calls = run(compiled, x, x + 1, x + 2, unchanged, blocks)
        assert [call.sparse for call in calls] == [True]
        assert_close(out, attention(x, x + 1, x + 2, create_mask(causal, 1, 1, tokens, tokens, "cpu")))
    assert len(graphs) == 1


def unchanged(score, b, h, i, j):
    return score


@pytest.mark.filterwarnings("ignore::sparse_compile.ProfileWarning")
def test_tune_sees_it_beside_other_attention(device):
    class Both(Model):
        def forward(self, q, k, v):
            return super().forward(q, k, v) + torch.nn.functional.scaled_dot_product_attention(
                q, k[:, :, :7], v[:, :, :7]
            )

    model = Both(torch.compile(flex_attention), block_mask=create_block_mask(causal, 1, 1, 1024, 1024, device.device))
    profile = sc.tune(model, error=0.2, min_tokens=512, precision=None)(*device.put(*clustered(1, 1, 1024, 64)))
    assert profile.tokens == [1024] and profile.skipped > 0
