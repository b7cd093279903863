"""The forward kernels on what only `auto` uses: key blocks of 32, summaries and their slope. Patterns are drawn."""

import math
import random

import pytest
import torch
from reference import assert_close, attention, causal, error, with_summaries

from sparse_compile.kernels.planning.reference.summarise import summarise
from sparse_compile.kernels.runtime import dense, dispatch
from sparse_compile.kernels.spec.masks import Mask
from sparse_compile.kernels.spec.pattern import FULL, SUMMARY, cdiv
from sparse_compile.kernels.spec.precision import INT8, NATIVE
from sparse_compile.kernels.spec.problem import Problem
from sparse_compile.kernels.spec.summaries import by_cluster

BLOCK = (128, 32)


def drawn(path, n_q, n_k, dim, kind="plain", heads=(2, 1), precision=NATIVE, value_dim=None):
    """A problem, and what each query may see. Its rows keep from none to all of their blocks."""
    q, k = path.randn(1, heads[0], n_q, dim), path.randn(1, heads[1], n_k, dim)
    v = path.randn(1, heads[1], n_k, value_dim or dim)
    visible = {
        "plain": None,
        "causal": causal(n_q, n_k, path.device),
        "padded": path.put(torch.arange(n_k) < n_k * 0.8)[None, None, None],
        "holes": path.put((torch.rand(1, 1, n_q, n_k) > 0.5) | (torch.arange(n_k) > 100)),
    }[kind]
    mask = Mask(causal=True) if kind == "causal" else Mask(visible)
    shape = (1, heads[0], cdiv(n_q, 128), cdiv(n_k, 32))
    states = mask.block_states(n_q, n_k, BLOCK, path.device).expand(shape)
    dropped = (torch.rand(shape) < torch.rand(*shape[:3], 1) * 1.4 - 0.2).to(path.device) & (states == FULL)
    blocks = states.masked_fill(dropped, SUMMARY).contiguous()
    problem = Problem(q, k, v, dim**-0.5, mask, blocks, BLOCK, precision=precision)
    slope = None if mask.depends_on_query else path.randn(1, heads[1], dim, v.shape[3]) * 0.02
    problem.summaries = summarise(problem, None, None, None).summaries._replace(slope=slope)
    problem.shares = torch.full(q.shape[:3], torch.nan, device=path.device)
    return problem, visible


def solved(problem):
    out, lse = dense.empty_output(problem.q, problem.v)
    dispatch.forward(problem, out.fill_(torch.nan), lse)
    return out, lse


def expected(problem, visible, part=0):
    keys, values, log_weights = (by_cluster(x, *problem.q.shape[1:3]) for x in problem.summaries[:3])
    summaries = keys, values, log_weights.double() * math.log(2)
    return with_summaries(problem.q, problem.k, problem.v, problem.blocks, BLOCK, summaries, problem.slope, visible)[
        part
    ]


@pytest.mark.parametrize("kind", ["plain", "causal", "padded", "holes"])
@pytest.mark.parametrize("dim", [64, 128])
def test_gathered_blocks_and_the_slope(path, kind, dim):
    lengths = {"interpreter": (260, 530), "cpu": (400, 2200)}.get(path.name, (1500, 4300))
    problem, visible = drawn(path, *lengths, dim, kind)
    assert_close(solved(problem)[0], expected(problem, visible))
    assert_close(problem.shares, expected(problem, visible, 1), 1e-4)
    if problem.slope is not None:
        problem.summaries, want = problem.summaries._replace(slope=None), expected(problem, visible)
        assert error(solved(problem)[0], want) > 0.1, "the slope must matter here, or nothing tested it"
        assert_close(solved(problem)[0], expected(problem, visible))


@pytest.mark.parametrize("seed", range(6))
def test_any_length_and_head_size(path, seed):
    pick = random.Random(seed)
    n_q, n_k, dim = pick.randint(1, 300), pick.randint(129, 400), [24, 40, 72, 128, 200, 64][seed]
    problem, visible = drawn(path, n_q, n_k, dim, heads=(1, 1), value_dim=48 if seed == 5 else None)
    assert_close(solved(problem)[0], expected(problem, visible))


@pytest.mark.parametrize(("kind", "dim"), [("padded", 128), ("causal", 64)])
def test_int8_has_a_scale_for_each_gathered_block(path, kind, dim):
    problem, visible = drawn(path, 260, 530 if path.name == "interpreter" else 4300, dim, kind, precision=INT8)
    problem.k *= path.put(torch.rand(cdiv(problem.k.shape[2], 32)) + 0.1).repeat_interleave(32)[
        : problem.k.shape[2], None
    ]
    problem.summaries = summarise(problem, None, None, None).summaries._replace(slope=problem.slope)
    assert 1e-3 < error(solved(problem)[0], expected(problem, visible)) < 0.02


@pytest.mark.parametrize("dim", [64, 128])
def test_only_the_active_heads_are_written(path, dim):
    problem, visible = drawn(path, 300, 530, dim, heads=(3, 1))
    problem.active = path.put(torch.tensor([[False, True, False]]))
    out = solved(problem)[0]
    assert out[:, ::2].isnan().all()
    assert_close(out[:, 1], expected(problem, visible)[:, 1])


def test_the_log_sum_exp_counts_each_summary_32_times(path):
    problem, _ = drawn(path, 130, 512, 64)
    problem.k = problem.k[:, :, ::32].repeat_interleave(32, 2)  # so that a summary loses nothing
    problem.summaries = summarise(problem, None, None, None).summaries
    assert_close(solved(problem)[1], attention(problem.q, problem.k, problem.v, return_lse=True)[1], 1e-4)
