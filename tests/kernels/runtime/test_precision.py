"""Which calls run in 8 bits, on a card where that is faster."""

import copy
import dataclasses
import json

import pytest
from reference import attention, centred_errors, clustered

import sparse_compile as sc
from sparse_compile.kernels import backends
from sparse_compile.kernels.methods import decode, parse
from sparse_compile.kernels.primitives import card
from sparse_compile.kernels.runtime import context, dispatch, fp32, reuse
from sparse_compile.kernels.spec.precision import NATIVE
from sparse_compile.kernels.spec.reasons import NoGain

plain = backends.load("plain")


@pytest.fixture
def ran(geforce, monkeypatch):
    """Puts the reference in the portable kernels' place. Returns the precisions in which it has attended to a head."""

    def forward(problem, out, lse):
        if problem.q.shape[2] != 656 and (problem.active is None or problem.active.any()):  # not in the self-test
            seen.add(problem.precision)
        plain.forward(problem, out, lse)

    seen, loaded = set(), {"portable": dataclasses.replace(plain, name="portable", forward=forward), "plain": plain}
    monkeypatch.setattr(dispatch, "verdicts", {})
    monkeypatch.setattr(backends, "available", lambda *_: ("portable", "plain"))
    monkeypatch.setattr(backends, "load", loaded.get)
    monkeypatch.setattr(fp32, "gains_in_16_bits", lambda _: False)
    return seen


def attend(q, k, v, **options):
    return sc.attention(q, k, v, min_tokens=0, replay=False, **options)


def test_the_default_is_8_bits_and_meets_the_target(ran, geforce):
    q, k, v = clustered(1, 2, 1024, 64)
    assert centred_errors(attend(q, k, v), attention(q, k, v)).max() < 0.055
    assert ran == {geforce.eight_bits}


@pytest.mark.parametrize("options", [{"precision": "native"}, {"keep": 0.5}, {"preset": "sla"}], ids=str)
def test_rounding_that_is_not_measured_is_no_default(ran, options):
    attend(*clustered(1, 1, 1024, 64), **options)
    attend(*clustered(1, 1, 128, 64))
    assert ran == {NATIVE}


def test_a_head_that_the_second_product_would_spoil_stays_in_16_bits(ran, geforce):
    """Its queries and keys round well. One token that no query wants takes all of the values' range."""
    q, k, v = clustered(1, 2, 1024, 64)
    q[..., 0], k[:, :, 500, 0], v[:, 1, 500] = 2, -60, 1e6
    want = attention(q, k, v)
    assert centred_errors(attend(q, k, v, keep=1.0, precision="int8"), want)[0, 1] > 0.1
    ran.clear()
    with sc.record() as log:
        assert centred_errors(attend(q, k, v), want).max() < 0.055
    (call,) = log.calls
    assert (call.precision, call.head_bits.tolist()) == (geforce.eight_bits.name, [[8, 16]])
    assert f"{call.precision} in 50% of heads" in str(log)
    assert ran == {geforce.eight_bits, NATIVE}


@pytest.mark.parametrize(("precision", "rests"), [(None, False), ("native", True)])
def test_8_bits_count_against_a_faster_dense_kernel(ran, monkeypatch, precision, rests):
    """In 16 bits this density would lose to the user's kernel."""
    monkeypatch.setattr(reuse, "CALL_QUERIES", 0)
    tensors, steps = clustered(1, 1, 1024, 64), sc.Steps(3, dense_steps=0)
    with sc.record() as log:
        attend(*tensors, precision=precision)
    with sc.record() as later, context.updated(dense_speed=1.4 / log.calls[0].density):
        for index in range(3):
            with steps.step(index):
                attend(*tensors, precision=precision)
    assert isinstance(later.calls[-1].reason, NoGain) == rests


def test_training_stays_in_16_bits(ran):
    q, k, v = clustered(1, 1, 1024, 64)
    attend(q.requires_grad_(), k, v).sum().backward()
    assert ran == {NATIVE} and q.grad.any()


def test_a_card_where_8_bits_are_no_faster_keeps_16(ran, monkeypatch):
    monkeypatch.setattr(card, "current", lambda: card.CARDS[90])
    attend(*clustered(1, 1, 1024, 64))
    assert ran == {NATIVE}


@pytest.mark.parametrize("fault", ["the kernel crashes", "the kernel is wrong", "the probes crash"])
def test_16_bits_take_over_with_one_warning(ran, monkeypatch, fault):
    def forward(problem, out, lse):
        if problem.precision.quantizes and fault == "the kernel crashes":
            raise RuntimeError("no such instruction")
        sound.forward(problem, out, lse)
        out *= 2 if problem.precision.quantizes and fault == "the kernel is wrong" else 1

    def choose(problem, *arguments):
        if problem.precision.quantizes and fault == "the probes crash":
            raise RuntimeError("no such instruction")
        return plain.planner.choose(problem, *arguments)

    sound, (q, k, v) = backends.load("portable"), clustered(1, 1, 1024, 64)
    (planner := copy.copy(plain.planner)).choose = choose
    faulty = dataclasses.replace(sound, forward=forward, planner=planner)
    monkeypatch.setattr(backends, "load", {"portable": faulty, "plain": plain}.get)
    with pytest.warns(dispatch.FallbackWarning, match="16 bits take over") as caught, sc.record() as log:
        outs = [attend(q, k, v) for _ in range(2)]
    assert len(caught) == 1 and ran == {NATIVE}
    assert all(call.sparse and (call.path, call.precision) == ("portable", "native") for call in log.calls)
    assert centred_errors(outs[1], attention(q, k, v)).max() < 0.055


@pytest.mark.parametrize("given", [None, "int8"])
def test_a_graph_stored_by_an_earlier_release_keeps_its_precision(given):
    options = {"preset": "auto", "target_error": 0.05} | ({"precision": given} if given else {})
    assert decode(json.dumps({"format": 1, **options})).precision == (given or "native")
    assert decode(parse(options).encode()).precision == given
