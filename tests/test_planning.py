"""Each planning kernel beside its plain twin, on the same inputs."""

import dataclasses
import math
import random

import pytest
import torch
from reference import assert_close, clustered

from sparse_compile.kernels import backends
from sparse_compile.kernels.planning.reference import features as plain_features
from sparse_compile.kernels.spec.masks import Mask
from sparse_compile.kernels.spec.pattern import WHOLE, to_slots
from sparse_compile.kernels.spec.planning import Description, Ends, Pins, Ranking
from sparse_compile.kernels.spec.problem import Problem

PLAIN, DIM, ENDS = backends.load("plain").planner, 64, Ends(2, 5)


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
        self.statistics = PLAIN.sample_statistics(self.q, self.k, self.real, self.real, True)
        self.mask = Mask() if self.real is None else Mask(self.real[:, :, None])
        if self.order is not None:
            self.mask = self.mask.reordered(self.order, self.q.shape[1], has_gaps=False)

    def both(self, stage, *arguments):
        return (getattr(planner, stage)(*arguments) for planner in (self.ours, PLAIN))

    def pooled(self, planner, block):
        return planner.pool_keys(self.k, self.v, self.statistics, self.order, self.real, DIM**-0.5, block)

    def states(self, block):
        return self.mask.block_states(self.q.shape[2], self.k.shape[2], (128, block), self.q.device)

    def ranking(self, planner, block):
        keys = self.pooled(planner, block)
        means = planner.pool_queries(self.q, self.statistics, self.order, self.real, ENDS)[0]
        pins = Pins(keys.pinned, None, 1, lag=block // 128)
        return planner.rank_blocks(means, keys, self.states(block), pins, DIM**-0.5, (128, block))


@pytest.fixture
def ours(path):
    if path.kernels != "portable":
        pytest.skip("only the portable backend has planning kernels")
    return backends.load("portable").planner


@pytest.fixture(params=["plain", "padded and ordered"])
def case(ours, path, request):
    if path.name == "interpreter" and request.param == "plain":
        pytest.skip("too slow to interpret both")
    tokens, key_heads = (4500, 2) if path.device == "cuda" else (650, 1)
    q, k, v = path.put(*clustered(1, 2 * key_heads, tokens, DIM, key_heads=key_heads, shuffle=False, sharpness=2))
    if request.param == "plain":
        return Case(q, k, v, None, None)
    moved = torch.arange(tokens).roll(-77).int().repeat(1, key_heads, 1)
    return Case(q, k, v, *path.put(torch.arange(tokens)[None, None] >= 77, moved))


def test_statistics(case):
    """A call that reuses an order asks for no covariances, and must plan as the call that made the order did."""
    arguments = ("sample_statistics", case.q, case.k, case.real, case.real)
    whole, without_covariances = list(case.both(*arguments, True)), case.both(*arguments, False)
    for got, want in zip(*whole):
        for rows in (slice(-2), -2, -1):
            assert_close(got[:, :, rows], want[:, :, rows], 0.01)
    for tables, smaller in zip(whole, without_covariances):
        assert all(torch.equal(x[:, :, -2:], y[:, :, -2:]) for x, y in zip(tables, smaller))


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
    description = Description("qk", 8) if case.real is None else Description("qk", 16, (2, 16, tokens // 32 - 1), 9)
    arguments = (case.q, case.k, case.statistics, case.real)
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


def test_pool_queries_and_pick_rows(case):
    case.q[:, :, 200:207] *= -4
    (means, oddness), (want_means, want) = case.both(
        "pool_queries", case.q, case.statistics, case.order, case.real, ENDS
    )
    assert_close(means, want_means, 0.005)
    torch.testing.assert_close(oddness, want, rtol=0.02, atol=0.01)
    for got, expected in zip(*case.both("pick_rows", oddness, ENDS, 60)):
        torch.testing.assert_close(got, expected)
    first = 0 if case.real is None else 77
    exact = set((PLAIN.pick_rows(oddness, ENDS, 60).exact[0, 0] + first).tolist())
    assert exact >= {first, first + 1, *range(200, 207), *range(case.q.shape[2] - 5, case.q.shape[2])}


@pytest.mark.parametrize(("length", "odd", "capacity"), [(1, 0, 0), (130, 3, 9), (4097, 30, 64), (9001, 400, 513)])
def test_pick_rows_at_any_length(ours, path, length, odd, capacity):
    oddness = 1 + 0.1 * torch.rand(1, 3, -(-length // 16) * 16)
    oddness[:, :, length:] = torch.inf  # nothing has written there
    oddness[0, 0, torch.randperm(length)[:odd]] = 100
    oddness[0, 1, : length // 2] = oddness[0, 2, :length] = -1  # padding
    oddness = oddness.to(path.device)[..., :length]
    got, want = (planner.pick_rows(oddness, ENDS, capacity) for planner in (ours, PLAIN))
    torch.testing.assert_close(got, want)
    assert (got.exact[0] >= 0).sum(1).tolist() == [odd, 0, 0]


@pytest.mark.parametrize("block", [32, 128])
def test_pool_keys_and_slope(case, block):
    got, want = (case.pooled(planner, block) for planner in (case.ours, PLAIN))
    assert torch.equal(got.k, want.k) and torch.equal(got.v, want.v) and torch.equal(got.pinned, want.pinned)
    whole = case.states(min(block, 64))[0, 0, 0, : want.summaries[0].shape[2]] == WHOLE
    for found, expected in zip(got.summaries, want.summaries):
        assert_close(found[:, :, whole], expected[:, :, whole])
    assert_close(got.means, want.means, 0.005)
    for name in ("log_masses", "log_stakes"):
        torch.testing.assert_close(getattr(got, name), getattr(want, name), rtol=0, atol=0.02)
    if block == 32:
        assert_close(*case.both("fit_slope", want, case.states(block), 0.125), 0.02)


@pytest.mark.parametrize("tokens", [4100, 6200, 16400])
def test_programs_that_share_a_slope(ours, path, tokens):
    """On a card they finish in any order, so a missing fence would show here."""
    heads, repeats = (48, 8) if path.device == "cuda" else (1, 1)
    k = path.randn(1, heads, tokens, DIM)
    v = k.roll(1, 3) + torch.randn_like(k)
    keys = PLAIN.pool_keys(k, v, PLAIN.sample_statistics(k, k, None, None, False), None, None, 1.0, 32)
    states = Mask().block_states(tokens, tokens, (128, 32), k.device)
    slopes = [ours.fit_slope(keys._replace(v=v * 2**i), states, 1.0) / 2**i for i in range(repeats)]
    assert_close(slopes[0], PLAIN.fit_slope(keys, states, 1.0), 0.01)
    assert all(torch.allclose(slope, slopes[0], rtol=0, atol=1e-7) for slope in slopes)


@pytest.mark.parametrize("block", [32, 128])
def test_rank_probe_and_keep(case, block):
    if case.q.is_cpu:  # the interpreter takes a second for every ten probes
        case = dataclasses.replace(case, q=case.q[:, :1])
    got, want = (case.ranking(planner, block) for planner in (case.ours, PLAIN))
    assert (got.ranks.int() - want.ranks).abs().max() <= 1
    assert torch.equal(got.histogram[0, 0, 1:], got.ranks[0, 0].flatten().bincount(minlength=256)[1:].int())

    keys, states = case.pooled(PLAIN, block), case.states(block)
    problem = Problem(case.q, keys.k, keys.v, DIM**-0.5, case.mask, want.ranks, (128, block), case.order)
    problem.slope = PLAIN.fit_slope(keys, states, 1.0) if block == 32 else None  # too steep, so that it matters
    probes = torch.randint(570, (*case.q.shape[:2], 128)).int().to(case.q.device)
    for target in (0.03, 0.01, 0.003, 0.001):  # the first that the lowest density does not meet
        if (want_shares := PLAIN.choose_share(problem, want, probes, target)).min() > 0.02:
            break
    shares = case.ours.choose_share(problem, want, probes, target)
    assert 0.02 < want_shares.min() < 1
    assert (shares / want_shares).log().abs().max() < 0.14  # at most one level apart

    patterns = [p.keep_best(Ranking(want.ranks.clone(), want.histogram), states, shares) for p in (case.ours, PLAIN)]
    assert (patterns[0] != patterns[1]).float().mean() < 1e-3


def test_block_moments_and_marking(case):
    got, want = case.both(
        "block_moments", case.k, 64, None if case.order is None else case.order[:, :1], case.real, True
    )
    assert_close(got.means, want.means, 1e-5)
    assert_close(got.powers, want.powers, 1e-5)
    index = torch.randint(-2, 9, (1, 2, 3, 5)).int().to(case.k.device)
    states = torch.randint(3, (1, 1, 3, 7)).byte().to(case.k.device)
    assert torch.equal(*case.both("mark_index", index, index[..., 0], states))
