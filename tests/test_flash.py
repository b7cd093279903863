"""flash-attn's ops and torch's `varlen_attn`: what they mean, and what the pass makes of them."""

import itertools
import random
import sys

import pytest
import torch
from flash_ops import batched, packed, third
from models import EXACT
from reference import assert_close, clustered, error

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
    for _ in range(80):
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
