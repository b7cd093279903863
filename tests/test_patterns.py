"""Patterns from FlexAttention's masks, and lists that were made for other inputs."""

import copy
import io

import pytest
import torch
from reference import assert_close, attention, gradients, pairs_of
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

import sparse_compile as sc
from sparse_compile import patterns

DOCUMENTS, LENGTHS = torch.arange(300) // 110, torch.tensor([300, 170])
MODS = {  # each with the shape of its `mask`
    "causal": (lambda b, h, i, j: j <= i, "causal"),
    "whole blocks": (lambda b, h, i, j: i // 128 == j // 128, None),
    "padding": (lambda b, h, i, j: j < LENGTHS[b], (2, 2, 1, 300)),
    "documents": (lambda b, h, i, j: (DOCUMENTS[i] == DOCUMENTS[j]) & (j <= i), (2, 2, 300, 300)),
    "a window for each head": (lambda b, h, i, j: (i - j).abs() <= 20 + 100 * h, (2, 2, 300, 300)),
}


@pytest.mark.parametrize("name", MODS)
def test_a_mask_mod_holds_inside_partial_blocks(fast_path, name, monkeypatch):
    monkeypatch.setattr(patterns, "PAIRS_AT_ONCE", 100_000)
    (mod, form), tensors = MODS[name], [fast_path.randn(2, 2, 300, 64) for _ in "qkv"]
    pattern = sc.to_pattern(create_block_mask(mod, 2, 2, 300, 300, "cpu"))
    assert getattr(pattern.get("mask"), "shape", pattern.get("mask")) == form
    pattern = {key: fast_path.put(x) if torch.is_tensor(x) else x for key, x in pattern.items()}
    mask = fast_path.put(create_mask(mod, 2, 2, 300, 300, "cpu"))
    got = gradients(lambda *xs: sc.block_sparse_attention(*xs, **pattern), tensors, tensors[0])
    for own, want in zip(got, gradients(lambda *xs: attention(*xs, mask), tensors, tensors[0])):
        assert_close(own, want)


def test_a_full_block_is_not_asked_about_and_an_unlisted_one_stays_hidden():
    one, at = torch.ones(1, 1, 1, dtype=torch.int32), torch.tensor([[[[0, 1, 2]]]], dtype=torch.int32)
    given = BlockMask.from_kv_blocks(one, at, one, at.flip(3), mask_mod=lambda b, h, i, j: j % 2 == 0)
    q, (k, v), key = torch.randn(1, 1, 128, 16), torch.randn(2, 1, 1, 384, 16), torch.arange(384)
    got = sc.block_sparse_attention(q, k, v, **sc.to_pattern(given), block_lengths=torch.tensor([128, 128, 100]))
    assert_close(got, attention(q, k, v, ((key < 128) & (key % 2 == 0)) | ((key >= 256) & (key < 356))))


def test_a_used_block_past_the_end_is_never_silent(device):
    x, index = device.randn(1, 1, 256, 64), device.put(torch.tensor([[[[0, -1, 2], [1, 2, 0]]]]))
    want = attention(x, x, x, pairs_of(device.put(torch.eye(2, dtype=torch.bool))[None, None], (128, 128), 256, 256))

    def run(counts):
        return sc.block_sparse_attention(x, x, x, index, counts=counts, return_lse=True)

    counts, compiled = device.put(torch.tensor([[[2, 2]]])), torch.compile(run, backend="aot_eager", fullgraph=True)
    assert_close(run(device.put(torch.tensor([[[2, 1]]])))[0], want)
    assert_close(run(None)[0][:, :, :128], want[:, :, :128])
    if device.device == "cpu":
        with pytest.raises(ValueError, match=r"past the last.* have 2 blocks"):
            run(counts)
    out, lse = (compiled if device.device == "cpu" else run)(counts)
    assert out[:, :, 128:].isnan().all() and lse[:, :, 128:].isnan().all()
    assert_close(out[:, :, :128], want[:, :, :128])


def through_a_file(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("keys", [256, 768])
@pytest.mark.parametrize("move", [torch.clone, torch.Tensor.short, copy.deepcopy, through_a_file])
def test_a_pattern_keeps_its_size_when_it_is_copied(move, keys):
    pattern = sc.to_pattern(torch.eye(2, 4, dtype=torch.bool))
    q, k, index = torch.randn(1, 1, 256, 8), torch.randn(1, 1, keys, 8), move(pattern["index"])

    def run(index, k):
        return sc.block_sparse_attention(q, k, k, index, counts=pattern["counts"])

    with pytest.raises(ValueError, match=rf"\(2, 4\).* {keys} keys"):
        run(index, k)
    if move is torch.clone:
        compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
        assert compiled(index, k).isnan().all() and compiled(index, torch.randn(1, 1, 512, 8)).isfinite().all()


@pytest.mark.parametrize("mask", ["window", torch.zeros(128, 128), torch.ones(100, 128, dtype=torch.bool)])
def test_a_bad_mask_is_refused(mask):
    x = torch.zeros(1, 1, 128, 8)
    with pytest.raises(ValueError, match=r"^mask"):
        sc.block_sparse_attention(x, x, x, torch.zeros(1, 1, 1, 1, dtype=torch.int32), mask=mask)


def test_no_caller_can_claim_a_trained_selection():
    with pytest.raises(ValueError, match="unknown option 'trained'"):
        sc.attention(*torch.zeros(3, 1, 1, 128, 8), trained=True)
