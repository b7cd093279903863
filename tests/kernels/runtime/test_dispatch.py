"""The choice of backend: self-tests, fallbacks, and what a failure may and may not change."""

import dataclasses

import pytest
import torch
from reference import assert_close, attention, random_index

import sparse_compile as sc
from sparse_compile.kernels import backends
from sparse_compile.kernels.methods import method_of, parse
from sparse_compile.kernels.runtime import dispatch, replay
from sparse_compile.kernels.spec.masks import Mask
from sparse_compile.kernels.spec.request import Request

FIRST_BLOCK = torch.zeros(1, 1, 2, 1, dtype=torch.int32)
plain = backends.load("plain")


@pytest.fixture
def offer(monkeypatch):
    """Puts a backend with the given forward kernel in front of the plain one."""

    def install(forward):
        mock = dataclasses.replace(plain, name="hopper", forward=forward)
        monkeypatch.setattr(dispatch, "verdicts", {})
        monkeypatch.setattr(backends, "available", lambda *_: ("hopper", "plain"))
        monkeypatch.setattr(backends, "load", {"hopper": mock, "plain": plain}.get)

    return install


@pytest.mark.parametrize("fault", ["crashes", "ignores_the_pattern", "fails_later"])
def test_a_failing_kernel_is_replaced_with_one_warning(offer, fault):
    def forward(problem, out, lse):
        if fault == "crashes" or (fault == "fails_later" and problem.q.shape[2] == 256):
            raise RuntimeError("out of registers")
        if fault == "ignores_the_pattern":
            problem.blocks = torch.ones_like(problem.blocks)
        plain.forward(problem, out, lse)

    offer(forward)
    with pytest.warns(dispatch.FallbackWarning) as caught, sc.record() as log:
        for dim in (32, 32, 64):
            q, k, v = torch.randn(3, 1, 1, 256, dim)
            assert_close(sc.block_sparse_attention(q, k, v, FIRST_BLOCK), attention(q, k[:, :, :128], v[:, :, :128]))
    (warning,) = caught
    assert ("relative error" if fault == "ignores_the_pattern" else "out of registers") in str(warning.message)
    assert {call.path for call in log.calls} == {"plain"}


def test_auto_goes_dense_with_the_reason_when_its_kernels_fail_and_a_preset_still_runs(offer):
    offer(lambda problem, out, lse: out.zero_())
    q, k, v = torch.randn(3, 1, 1, 512, 32)
    with pytest.warns(dispatch.FallbackWarning), sc.record() as log:
        outs = [sc.attention(q, k, v, min_tokens=0, keep=0.5, preset=preset) for preset in ("auto", "auto", "sla")]
    assert [call.sparse for call in log.calls] == [False, False, True]
    assert all("kernels failed" in call.reason and "relative error" in call.reason for call in log.calls[:2])
    assert_close(outs[0], attention(q, k, v))


def test_an_error_that_every_backend_meets_condemns_none(offer):
    offer(plain.forward)
    x = torch.randn(1, 1, 256, 32)
    with pytest.raises(ValueError, match="on meta"):
        sc.h3_attention(x, x, x, torch.zeros(1, 1, 4, 8, dtype=torch.int32, device="meta"))
    with pytest.raises(RuntimeError):
        dispatch.mark_index(x, FIRST_BLOCK, torch.zeros(7, 7, 7), torch.ones(1, 1, 1, 2, dtype=torch.uint8))
    assert not any(dispatch.verdicts.values())


@pytest.fixture
def kernel_path(path, monkeypatch):
    """The kernels as users get them, with their self-tests."""
    if path.kernels == "plain":
        pytest.skip("this is what the others are tested against")
    monkeypatch.setattr(dispatch, "forced", [])
    monkeypatch.setattr(dispatch, "verdicts", {})
    monkeypatch.setattr(backends, "available", lambda *_: (*dict.fromkeys([path.kernels, "portable"]), "plain"))
    return path


def test_the_self_tests_pass_working_kernels(kernel_path):
    x = kernel_path.randn(1, 1, 300, 64).requires_grad_()
    preset = "sla" if kernel_path.name == "interpreter" else "auto"  # whose self-test takes a minute to interpret
    sc.attention(x, x, x, preset=preset, keep=0.5, min_tokens=0).sum().backward()
    sc.block_sparse_attention(x, x, x, kernel_path.put(random_index(1, 1, 3, 3, 1)), precision="int8", is_causal=True)
    assert list(dispatch.verdicts.values()) == [None] * {"sla": 5, "auto": 7}[preset]


def test_one_failure_leaves_other_calls_their_replay(kernel_path):
    x, index = kernel_path.randn(1, 1, 256, 32), kernel_path.put(FIRST_BLOCK)
    dispatch.verdicts[x.device, kernel_path.kernels, "another kernel"] = "out of registers"
    for _ in range(2):
        sc.block_sparse_attention(x, x, x, index)
    assert [found.valid for found in replay.known.values()] == [True]


@pytest.mark.parametrize("options", [{"keep": 0.4}, {"preset": "vsa", "grid": (3, 9, 10)}], ids=["auto", "vsa"])
def test_a_dense_step_has_dense_gradients_and_no_backward_waits_for_the_card(device, options, monkeypatch):
    q = device.randn(1, 1, 300, 64).requires_grad_()
    with sc.Steps(2).step(0):
        dense = sc.attention(q, q, q, min_tokens=0, **options)
    sparse = sc.attention(q, q, q, min_tokens=0, **options)
    monkeypatch.setattr(torch.Tensor, "isposinf", None)  # how a backward would learn that SDPA ran
    got, other, want = (torch.autograd.grad(x.square().sum(), q)[0] for x in (dense, sparse, attention(q, q, q)))
    assert_close(got, want)
    assert not torch.equal(got, other)


@pytest.mark.parametrize(("keys", "carries"), [(4096, False), (4096, True), (20000, False)])
def test_the_self_test_of_auto_pools_as_the_call_that_it_is_for(keys, carries, monkeypatch):
    planner, subs = backends.load("plain").planner, []
    pool_keys, x = planner.pool_keys, torch.randn(1, 1, keys, 16)
    monkeypatch.setattr(planner, "pool_keys", lambda *given: subs.append(given[-1]) or pool_keys(*given))
    request = dispatch.completed(Request(x, x, x, 0.25, Mask(), parse({}), carries=carries))
    method_of(request.settings).plan(request, planner)
    method_of(request.settings).self_test(planner, request)
    assert len(subs) == 2 and subs[0] == subs[1]
