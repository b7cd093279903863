"""FlexAttention under `enable` and under the pass."""

import pytest
import torch
from models import EXACT, rewriting_backend, skip_inductor, through_aot_autograd
from reference import assert_close, attention, clustered, error, gradients
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask, flex_attention

import sparse_compile as sc
from sparse_compile.kernels.sdpa import flex

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")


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


def causal(b, h, i, j):
    return j <= i


def unchanged(score, b, h, i, j):
    return score
