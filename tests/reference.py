"""Attention in fp64 on whole matrices, and the inputs and comparisons that the tests share."""

import dataclasses
import math

import torch
import torch.nn.functional as F

from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.runtime import dense, dispatch
from sparse_compile.kernels.spec.masks import Mask
from sparse_compile.kernels.spec.request import Hints, Request

EPSILON = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}


def error(got, want):
    got, want = got.detach().double(), want.detach().double()
    return float((got - want).norm() / want.norm().clamp(min=1e-30))


def head_errors(got, want):
    return (got.double() - want.double()).norm(dim=(-2, -1)) / want.double().norm(dim=(-2, -1))


def centred_errors(got, want):
    """For each head, relative to how much its output varies."""
    mean = want.double().mean(-2, keepdim=True)
    return head_errors(got - mean, want - mean)


def assert_close(got, want, tolerance=None):
    assert got.shape == want.shape
    assert (found := error(got, want)) <= (tolerance or EPSILON[got.dtype]), f"the relative error is {found:.3g}"


def for_query_heads(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def attention(q, k, v, mask=None, scale=None, return_lse=False):
    """`mask` is boolean or a bias. A row with no key gives zeros."""
    q, k, v = q.double(), for_query_heads(k, q).double(), for_query_heads(v, q).double()
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        logits = logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask
    empty = logits.isneginf().all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    out = (logits.softmax(-1) @ v).masked_fill(empty, 0)
    return (out, logits.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)) if return_lse else out


def causal(queries, keys, device="cpu"):
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril()


def pairs_of(blocks, block_size, queries, keys):
    return blocks.repeat_interleave(block_size[0], -2).repeat_interleave(block_size[1], -1)[..., :queries, :keys]


def listed_blocks(index, counts, columns):
    used = torch.ones_like(index, dtype=torch.bool)
    if counts is not None:
        used = torch.arange(index.shape[-1], device=index.device) < counts[..., None]
    return ((index[..., None] == torch.arange(columns, device=index.device)) & used[..., None]).any(-2)


def random_index(batch, heads, rows, columns, kept):
    return torch.rand(batch, heads, rows, columns).argsort(-1)[..., :kept].int()


def solved(q, k, v, mask=None, is_causal=False, hints=Hints(), trains=False, **options):  # noqa: B008
    """The output of one chunk, and the plan behind it."""
    settings = dataclasses.replace(parse({"min_tokens": 0, **options}), trains=trains)
    mask = Mask.of(mask, None, None, is_causal, k.shape[2])
    request = dispatch.completed(Request(q, k, v, q.shape[3] ** -0.5, mask, settings, hints=hints, carries=True))
    out, lse = dense.empty_output(q, v)
    return out, dispatch.solve(request, out, lse)[0]


def cluster_of_each(queries):
    """At most 16 clusters, of whole units of 512 queries, or of 128 if there are too few."""
    unit = 512 if queries > 15 * 512 else 128
    units = -(-queries // unit)
    count = min(16, units)
    return sum(torch.arange(queries) // unit >= cluster * units // count for cluster in range(count)) - 1


def with_summaries(q, k, v, blocks, block_size, summaries, slope=None, visible=None):
    """Kept keys exactly, and the given summaries for the dropped ones. Returns the output and their share of it.

    `summaries` are keys, values and natural log weights, each (batch, heads, clusters, key blocks, ...).
    """
    n_q, n_k, scale = q.shape[2], k.shape[2], q.shape[3] ** -0.5
    q, k, v = q.double(), for_query_heads(k, q).double(), for_query_heads(v, q).double()
    visible = (q.new_ones(1, dtype=torch.bool) if visible is None else visible).expand(*q.shape[:3], n_k)
    states = pairs_of(blocks, block_size, n_q, n_k)
    assert visible[states == 3].all(), "a summary stands for a hidden key"
    assert not visible[states == 0].any(), "a visible key is neither kept nor summarised"
    keys, values, log_weights = (x.double()[:, :, :, : blocks.shape[3]] for x in summaries)
    own = F.one_hot(cluster_of_each(n_q)).T.to(q)[..., None]
    far = ((q[:, :, None] @ keys.mT * scale + log_weights.nan_to_num(0, 0, 0)[:, :, :, None]) * own).sum(2)
    near = (q @ k.mT * scale).masked_fill(~visible | (states == 3), -math.inf)
    weights = torch.cat([near, far.masked_fill(states[..., :: block_size[1]] != 3, -math.inf)], 3).softmax(3)
    near, far = weights.nan_to_num(0).split([n_k, blocks.shape[3]], 3)
    out, share = near @ v + (far[:, :, None] * own @ values).sum(2), far.sum(3, keepdim=True)
    return out if slope is None else out + share * (q @ for_query_heads(slope, q).double()), share[..., 0]


def planned_attention(q, k, v, plan, visible=None):
    """What `auto` should give for its own order, clusters, pattern and exact rows, by the definitions."""
    problem, n_k, block, scale = plan.problem, k.shape[2], plan.problem.block_size[1], q.shape[3] ** -0.5
    dense_out = attention(q, k, v, visible)
    q, k, v = q.double(), for_query_heads(k, q).double(), for_query_heads(v, q).double()
    visible = (q.new_ones(1, dtype=torch.bool) if visible is None else visible).expand(*q.shape[:3], n_k)
    if problem.q_order is not None:
        q_order, k_order = (for_query_heads(order, q).long()[..., None] for order in (problem.q_order, plan.k_order))
        q, dense_out = q.take_along_dim(q_order, 2), dense_out.take_along_dim(q_order, 2)
        k, v, visible = (
            k.take_along_dim(k_order, 2),
            v.take_along_dim(k_order, 2),
            visible.take_along_dim(k_order.mT, 3),
        )

    count = int(cluster_of_each(q.shape[2]).max()) + 1
    centres, deviations = (x[:, :, :count, None, None].double() for x in plan.summarised.clusters[:2])
    keys, values, real = (
        F.pad(x, (0, 0, 0, -n_k % block)).unflatten(2, (-1, block))[:, :, None] for x in (k, v, visible[:, :, -1:].mT)
    )
    logits = (centres * keys).sum(5, keepdim=True) * scale
    weights = logits.softmax(4)
    summary_k, summary_v = ((weights * x).sum(4, keepdim=True) for x in (keys, values))
    raised = (weights * (deviations * (keys - summary_k)).square()).sum((4, 5)) * scale**2 / 2
    log_weights = logits.logsumexp((4, 5)) - (centres * summary_k).sum((4, 5)) * scale + raised.clamp(max=2)
    slope = None
    if problem.slope is not None:
        away = (keys - (keys * real).sum(4, keepdim=True) / real.sum(4, keepdim=True).clamp(min=1)) * real
        slope = away.flatten(2, 4).mT @ values.flatten(2, 4) * scale / real.sum((2, 3, 4, 5))[..., None, None]
        summary_v = summary_v - centres @ slope[:, :, None, None]
    summaries = summary_k[..., 0, :], summary_v[..., 0, :], log_weights
    out = with_summaries(q, k, v, problem.blocks, problem.block_size, summaries, slope, visible)[0]
    if problem.exact_rows is not None:
        is_exact = (problem.exact_rows[:, :, None] == torch.arange(q.shape[2], device=q.device)[:, None]).any(3)
        out = dense_out.where(is_exact[..., None], out)
    return out if problem.q_order is None else out.take_along_dim(q_order.argsort(2), 2)


def gradients(function, tensors, d_out):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, d_out.to(out.dtype))]


def assert_as_accurate_as_sdpa(function, exact, tensors, mask):
    """Output and gradients are within twice the error that SDPA has on the same inputs under `mask`.

    `function` runs once, and before `exact`.
    """
    d_out = torch.randn(*tensors[0].shape[:3], tensors[2].shape[3]).to(tensors[0])
    doubles = [x.double() for x in tensors]

    def sdpa(q, k, v):
        return F.scaled_dot_product_attention(q, for_query_heads(k, q), for_query_heads(v, q), mask)

    theirs = zip(gradients(sdpa, tensors, d_out), gradients(lambda *xs: attention(*xs, mask), doubles, d_out))
    ours = zip(gradients(function, tensors, d_out), gradients(exact, doubles, d_out))
    for name, own, yardstick in zip(("out", "dq", "dk", "dv"), ours, theirs):
        assert error(*own) <= 2 * error(*yardstick) + 1e-7, name


def clustered(batch, heads, tokens, dim, clusters=8, shuffle=True, key_heads=None, sharpness=3.0):
    """Peaked attention: each token attends mostly to its own cluster, which `shuffle` scatters over the sequence."""
    member = torch.arange(tokens) * clusters // tokens
    member = member[torch.randperm(tokens)] if shuffle else member
    key_heads = key_heads or heads
    centres = F.normalize(torch.randn(2, batch, key_heads, clusters, dim), dim=-1)[:, :, :, member]
    base = centres[0] * sharpness * dim**0.25
    q = base.repeat_interleave(heads // key_heads, 1) + 0.3 * torch.randn(batch, heads, tokens, dim)
    return q, base + 0.3 * torch.randn_like(base), centres[1] * dim**0.5 + 0.5 * torch.randn_like(base)
