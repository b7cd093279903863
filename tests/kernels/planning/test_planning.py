"""Each planning kernel beside its plain twin, on the same inputs."""

import dataclasses
import math
import random

import pytest
import torch
from reference import assert_close, clustered

from sparse_compile.kernels import backends
from sparse_compile.kernels.planning.reference import features as plain_features
from sparse_compile.kernels.planning.reference import statistics as plain_statistics
from sparse_compile.kernels.planning.reference.priorities import counted
from sparse_compile.kernels.planning.segments import find_segments
from sparse_compile.kernels.spec.masks import Mask
from sparse_compile.kernels.spec.pattern import SUMMARY, to_slots
from sparse_compile.kernels.spec.planning import (
    LARGEST_POSITION_WEIGHT,
    RISK_PRIORITY,
    Aim,
    Budget,
    Description,
    Pins,
    Ranking,
    Reads,
    Sloped,
)
from sparse_compile.kernels.spec.precision import INT8
from sparse_compile.kernels.spec.problem import Problem

PLAIN, DIM = backends.load("plain").planner, 64


@dataclasses.dataclass
class Case:
    """Inputs, with what each stage of both planners needs first."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    real: torch.Tensor | None
    order: torch.Tensor | None

    def __post_init__(self):
        self.ours = backends.load("portable").planner
        self.reads = Reads(2, 5, None if self.real is None else self.real.cumsum(2, dtype=torch.int32))
        self.budget = Budget(7, 8, 60)

    def both(self, stage, *arguments):
        return (getattr(planner, stage)(*arguments) for planner in (self.ours, PLAIN))

    def unordered(self, block):
        return Problem(self.q, self.k, self.v, DIM**-0.5, Mask(), None, (128, block), self.order)

    def summarised(self, block):
        """The problem in order, what the reference made it from, and the states of its blocks."""
        problem = self.unordered(block)
        found = PLAIN.summarise(problem, self.order, self.real, Sloped(self.real))
        problem.k, problem.v, problem.summaries = found[:3]
        if self.real is not None:
            problem.mask = Mask(self.real[:, :, None]).reordered(self.order, self.q.shape[1], has_gaps=False)
        return problem, found, problem.mask.block_states(self.q.shape[2], self.k.shape[2], (128, block), self.q.device)

    def scored(self, planner, block, sub=16):
        problem, found, states = self.summarised(block)
        means, odd = planner.pool_queries(problem, found.clusters, self.reads, sub, RISK_PRIORITY)
        keys = planner.pool_keys(problem, found.clusters, self.order, sub)
        return planner.rank_blocks(problem, means, keys, states, Pins(None, None, 1, block // 128), sub), odd, keys

    def aim(self, problem, states, target, reads_lse=False):
        padding = None if self.real is None else ~to_slots(self.real.expand_as(self.order), self.order)
        return Aim(torch.tensor([target], device=self.q.device), find_segments(problem, states, padding, 1), reads_lse)

    def with_one_head_if_interpreted(self):
        """The interpreter takes a second for every ten probes."""
        return dataclasses.replace(self, q=self.q[:, :1]) if self.q.is_cpu else self


@pytest.fixture
def ours(path):
    if path.kernels != "portable":
        pytest.skip("only the portable backend has planning kernels")
    return backends.load("portable").planner


@pytest.fixture(params=["plain", "padded and ordered"])
def case(ours, path, request):
    if path.name == "interpreter" and request.param == "plain":
        pytest.skip("too slow to interpret both")
    tokens, key_heads = (8500, 2) if path.device == "cuda" else (650, 1)
    q, k, v = path.put(*clustered(1, 2 * key_heads, tokens, DIM, key_heads=key_heads, shuffle=False, sharpness=2))
    if request.param == "plain":
        return Case(q, k, v, None, None)
    moved = torch.arange(tokens).roll(-77).int().repeat(1, key_heads, 1)
    return Case(q, k, v, *path.put(torch.arange(tokens)[None, None] >= 77, moved))


def assert_alike(got, want):
    """Priorities, which rounding may move by one."""
    assert (got.levels != want.levels).float().mean() < 0.02
    assert torch.equal(got.counts, counted(got.levels.long()).counts)
    assert want.levels.any()


def test_statistics(case):
    from sparse_compile.kernels.planning.portable import statistics

    for got, want in zip(*(x.sample_statistics(case.q, case.k, case.real) for x in (statistics, plain_statistics))):
        for rows in (slice(-1), -1):
            assert_close(got[:, :, rows], want[:, :, rows], 0.01)
    description = Description("qk", 16, (4, 16, case.k.shape[2] // 64), 9, DIM**-0.5)
    got, want = (
        x.position_weights(case.q[:, ::2], case.k, case.real, description) for x in (statistics, plain_statistics)
    )
    assert_close(got, want, 0.01)
    assert ((want > 0) & (want < LARGEST_POSITION_WEIGHT)).all(), "a clamped weight would hide a wrong locality"


@pytest.mark.parametrize("seed", range(8))
def test_cubes_of_any_grid(ours, path, seed):
    pick = random.Random(seed)
    grid, start = tuple(pick.choice([1, 2, 3, 5, 8, 21]) for _ in range(3)), pick.choice([0, 1, 300])
    k = path.randn(1, 1, start + math.prod(grid) + pick.choice([0, 77]), 1)
    assert torch.equal(ours.cube_order(grid, start, k), PLAIN.cube_order(grid, start, k))


def test_runs_of_the_cube_order_are_cubes():
    order = PLAIN.cube_order((4, 8, 12), 5, torch.empty(1, 1, 391, 1))[0, 0]
    places = torch.stack(torch.unravel_index(order[:384] - 5, (4, 8, 12)))
    for side in (2, 4):
        cubes = (places // side).view(3, -1, side**3)
        assert (cubes == cubes[:, :, :1]).all()
    assert order[384:].tolist() == [0, 1, 2, 3, 4, 389, 390]


def test_features_and_order(case):
    """The two start their searches apart, so distances are compared, and how tight the blocks come out."""
    from sparse_compile.kernels.planning.portable.features import describe_tokens

    tokens = case.k.shape[2]
    description = (
        Description("qk", 8) if case.real is None else Description("qk", 16, (2, 16, tokens // 32 - 1), 9, 0.125)
    )
    arguments = (case.q, case.k, case.real)
    want = plain_features.describe_tokens(*arguments, description)
    got = describe_tokens(*arguments, description, case.k.new_empty(case.k.shape[:3], dtype=torch.int32)).float()
    assert_close(torch.cdist(got[:, :, ::5], got[:, :, ::7]), torch.cdist(want[:, :, ::5], want[:, :, ::7]), 0.05)

    classes = None if case.real is None else (2 - case.real.byte())
    orders = list(case.both("content_order", *arguments, classes, description))
    spreads = [to_slots(want, order[..., : tokens // 32 * 32]).unflatten(2, (-1, 32)).var(3).mean() for order in orders]
    assert (orders[0].sort().values.diff() == 1).all()
    assert spreads[0] < 1.5 * spreads[1] < 0.6 * want.var(2).mean()
    assert case.real is None or (orders[0][..., -58:] < 77).all()


def test_choose_order(case):
    tokens, heads = case.k.shape[2], case.k.shape[1]
    shuffled = torch.randperm(tokens).int().to(case.k.device).repeat(1, heads, 1)
    tight = torch.arange(tokens - 1, -1, -1).int().to(case.k.device).repeat(1, heads, 1)
    for candidates, best in [
        ((shuffled, None, None), tight.flip(2)),
        ((tight, shuffled, None), tight),
        ((shuffled, shuffled.flip(2), tight[:, :1]), tight),
    ]:
        assert all(torch.equal(x, best) for x in case.both("choose_order", case.q, case.k, case.real, *candidates))


@pytest.mark.parametrize("block", [32, 128])
def test_summaries(case, block):
    case.k[..., 3] += 30
    got, want = case.both("summarise", case.unordered(block), case.order, case.real, Sloped(case.real))
    assert torch.equal(got.k, want.k) and torch.equal(got.v, want.v)
    for found, expected in zip((*got.clusters, got.value_norms), (*want.clusters, want.value_norms)):
        assert_close(found, expected, 2e-3)
    assert_close(got.summaries.slope, want.summaries.slope, 0.08)  # the keys' offset multiplies 16-bit rounding
    for found, expected in zip(got.summaries[:2], want.summaries[:2]):
        assert_close(found, expected)
    assert torch.equal(got.summaries.log_weights.isfinite(), want.summaries.log_weights.isfinite())
    assert_close(got.summaries.log_weights.nan_to_num(0, 0, 0), want.summaries.log_weights.nan_to_num(0, 0, 0), 0.005)


@pytest.mark.parametrize("tokens", [2100, 16400])
def test_programs_that_share_a_slope(ours, path, tokens):
    """On a card they finish in any order, so a missing fence would show here."""
    from sparse_compile.kernels.planning.portable.clusters import fit_slope
    from sparse_compile.kernels.planning.reference.clusters import fit_slope as reference

    heads, repeats = (48, 8) if path.device == "cuda" else (1, 1)
    k, centres = path.randn(1, heads, tokens, DIM), path.randn(1, heads, 16, DIM)
    v = k.roll(1, 3) + torch.randn_like(k)
    problems = [Problem(k, k, v * 2**i, 1.0, Mask(), None, (128, 32)) for i in range(repeats)]
    found = [fit_slope(problem, None, None, centres) for problem in problems]
    for got, want in zip(found[0], reference(problems[0], None, None, centres)):
        assert_close(got, want, 0.01)
    assert all(torch.equal(x[0] / 2**i, found[0][0]) for i, x in enumerate(found))


@pytest.mark.parametrize(("length", "odd", "capacity"), [(1, 0, 2), (130, 3, 9), (4097, 30, 64), (9001, 400, 513)])
def test_picking_at_any_length(ours, path, length, odd, capacity):
    levels = torch.randint(5, (1, 3, length)) * torch.tensor([1, 1, 0])[:, None]
    levels[0, 0, chosen := torch.randperm(length)[:odd]] = 13
    priorities, budget = counted(levels.to(path.device)), Budget(2, 48, capacity)
    (got, left), (want, want_left) = (planner.pick(priorities, budget) for planner in (ours, PLAIN))
    count = (got >= 0).sum(2)
    assert torch.equal(got, want) and torch.allclose(left, want_left)
    assert torch.allclose(left[..., 0], 1 - count / priorities.levels.shape[2])
    assert set(got[0, 0].tolist()) >= set(chosen.tolist())
    assert count[0, 1] == min(capacity, 50, int((levels[0, 1] > 0).sum())) and count[0, 2] == 0


@pytest.mark.parametrize(("block", "sub"), [(32, 8), (128, 16)])
def test_scores(case, block, sub):
    case.q[:, :, 200:207] *= -4
    (got, odd, keys), (want, want_odd, want_keys) = (case.scored(x, block, sub) for x in (case.ours, PLAIN))
    assert_alike(odd, want_odd)
    assert_alike(keys.priorities, want_keys.priorities)
    assert torch.equal(keys.pinned, want_keys.pinned)
    assert (got.ranks.int() - want.ranks).abs().max() <= 1
    assert torch.equal(got.histogram[0, 0, 1:], got.ranks[0, 0].flatten().bincount(minlength=256)[1:].int())
    first, tokens = 0 if case.real is None else 77, case.q.shape[2]
    exact = set((case.ours.pick(odd, case.budget)[0][0, 0] + first).tolist())
    assert exact >= {first, first + 1, *range(200, 207), *range(tokens - 5, tokens)}


@pytest.mark.parametrize(("block", "is_rounded"), [(32, False), (128, True)])
def test_choosing_and_keeping(case, block, is_rounded):
    case = case.with_one_head_if_interpreted()
    case.v += 3
    case.q += 0.7 * torch.randn_like(case.q)
    case.k += 0.7 * torch.randn_like(case.k)
    (problem, found, states), (ranking, odd, _) = case.summarised(block), case.scored(PLAIN, block)
    problem.precision = INT8 if is_rounded else problem.precision
    for target in (0.1, 0.05, 0.03, 0.02, 0.01):  # the first that the lowest density does not meet
        arguments = (problem, found, ranking, odd, case.aim(problem, states, target, is_rounded), case.budget)
        if (want := PLAIN.choose(*arguments)).shares[..., 0].min() > 0.05:
            break
    got = case.ours.choose(*arguments)
    assert 0.05 < want.shares[..., 0].min() < 1
    assert (got.shares / want.shares).log().abs().mean() < 0.1
    assert not is_rounded or torch.equal(got.native, want.native)

    shares = torch.rand(ranking.ranks.shape[:3], device=states.device)
    (blocks, bits), (want_blocks, _) = (
        x.keep_best(problem, states, Ranking(ranking.ranks.clone(), ranking.histogram), shares)
        for x in (case.ours, PLAIN)
    )
    assert (blocks != want_blocks).float().mean() < 1e-3
    assert all(torch.equal(x, blocks) for x in case.both("keep_same", problem, states, bits))


def test_watching_and_mending(case):
    case = case.with_one_head_if_interpreted()
    (problem, found, states), (ranking, _, keys) = case.summarised(32), case.scored(PLAIN, 32)
    problem.blocks = PLAIN.keep_best(problem, states, ranking, torch.full_like(case.q[:, :, :1, 0], 0.1).float())[0]
    assert (problem.blocks == SUMMARY).any()
    out, lse = torch.empty_like(case.q), torch.empty(case.q.shape[:3], device=case.q.device)
    problem.shares = torch.empty_like(lse)
    backends.load("plain").forward(problem, out, lse)
    outliers = PLAIN.pick(keys.priorities, Budget(0, 128, 128))[0]
    got, want = case.both("watch", problem, found.clusters, outliers, case.reads, lse)
    assert_alike(got, want)

    problem.exact_rows, aim = PLAIN.pick(want, case.budget)[0], case.aim(problem, states, 0.05, reads_lse=True)
    results = [(out.clone(), lse.clone()) for _ in range(2)]
    errors = [planner.mend(problem, found, aim, *own) for planner, own in zip((case.ours, PLAIN), results)]
    assert_close(*errors, 0.02)
    changed = (results[1][0] != out).any(3)
    assert changed.any() and torch.equal(results[0][0][~changed], out[~changed])
    assert_close(results[0][0][changed], results[1][0][changed])
    assert_close(results[0][1], results[1][1], 1e-5)


def test_block_moments_and_marking(case):
    got, want = case.both(
        "block_moments", case.k, 64, None if case.order is None else case.order[:, :1], case.real, True
    )
    assert_close(got.means, want.means, 1e-5)
    assert_close(got.powers, want.powers, 1e-5)
    index = torch.randint(-2, 9, (1, 2, 3, 5)).int().to(case.k.device)
    states = torch.randint(3, (1, 1, 3, 7)).byte().to(case.k.device)
    assert torch.equal(*case.both("mark_index", index, index[..., 0], states))
