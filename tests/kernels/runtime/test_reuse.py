"""Plans that last through a generation, and calls that must never lose to dense attention."""

import contextlib

import pytest
import torch
from reference import assert_close, attention, centred_errors, clustered

import sparse_compile as sc
from sparse_compile.kernels.methods import auto
from sparse_compile.kernels.runtime import chunks, context, dispatch, replay, reuse
from sparse_compile.kernels.spec import reasons


@pytest.fixture
def planned(monkeypatch):
    """The number of key heads in each new plan. No call is replayed, so that all are seen."""
    counts, select = [], auto._selected

    def counted(request, *rest):
        if request.k.shape[2] != 2048 and not dispatch.warming_up.get():  # the self-test's length
            counts.append(request.k.shape[:2].numel())
        return select(request, *rest)

    monkeypatch.setattr(auto, "_selected", counted)
    monkeypatch.setattr(replay, "LARGEST", 0)
    return counts


def attend(steps, index, tensors, branch=None, **options):
    with steps.step(index, branch), sc.record() as log:
        return sc.attention(*tensors, min_tokens=0, enable_gqa=True, **options), log.calls[0]


def test_one_plan_serves_four_steps_and_both_branches(device, planned):
    tensors, steps, made = device.put(*clustered(1, 1, 1500, 64)), sc.Steps(6, dense_steps=0), []
    for index in range(6):
        for branch in range(2):
            near = [x + 0.02 * torch.randn_like(x) for x in tensors]
            out, call = attend(steps, index, near, branch)
            assert call.density < 0.4 and centred_errors(out, attention(*near)) < 0.065
            made.append(sum(planned))
    assert made == [1] * 8 + [2] * 4


@pytest.mark.parametrize("masked", [False, True])
def test_a_head_whose_input_has_changed_plans_again_in_that_call(device, planned, masked):
    first, other = (device.put(*clustered(2, 4, 1500, 64, key_heads=2)) for _ in range(2))
    mask = device.put(torch.arange(1500) < torch.tensor([1500, 1300])[:, None, None, None]) if masked else None
    changed = [x.clone() for x in first]
    changed[0][1, 2:], changed[1][1, 1] = other[0][1, 2:], other[1][1, 1]  # the values say that it is one window
    steps = sc.Steps(4, dense_steps=0)
    before = attend(steps, 0, first, attn_mask=mask)[0]
    for index in (1, 2):
        out, call = attend(steps, index, changed, attn_mask=mask)
        assert call.head_density.max() < 0.45 and centred_errors(out, attention(*changed, mask)).max() < 0.065
        assert sum(planned) == 5 and torch.equal(out[0], before[0])


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("masked", [False, True])
def test_once_plans_have_held_a_failed_head_is_exact_and_the_next_step_plans(device, monkeypatch, masked, recorded):
    monkeypatch.setattr(reuse, "_waiting_costs", lambda _: True)
    first, other = (device.put(*clustered(1, 2, 1500, 64)) for _ in range(2))
    mask = device.put(torch.arange(1500)[None] < 1300) if masked else None
    changed, steps, errors = [x.clone() for x in first], sc.Steps(8, dense_steps=0, refresh_steps=8), []
    changed[0][0, 1], changed[1][0, 1] = other[0][0, 1], other[1][0, 1]
    for index, tensors in enumerate([first] * 5 + [changed] * 2 + [first]):  # enough for a replay
        with steps.step(index), sc.record() if recorded else contextlib.nullcontext() as log:
            out = sc.attention(*tensors, mask, min_tokens=0)
        errors.append(centred_errors(out, attention(*tensors, mask))[0])
        assert not recorded or (log.calls[0].head_density[0] > 0.99).tolist() == [False, index == 5]
        if index == 5:
            assert_close(out[:, 1], attention(*tensors, mask)[:, 1])
    assert torch.stack(errors).max() < 0.065


def test_a_nan_in_a_dropped_block_is_not_hidden_by_an_old_plan(device):
    tensors, steps = device.put(*clustered(1, 2, 1500, 64)), sc.Steps(3, dense_steps=0)
    attend(steps, 0, tensors)
    tensors[2][0, 1, 777, 3] = torch.nan
    out = attend(steps, 1, tensors)[0]
    assert out[0, 0].isfinite().all() and out[0, 1, :, 3].isnan().all()


def test_a_layer_that_gains_nothing_plans_ever_less(device, planned):
    tensors, steps = device.put(*torch.randn(3, 1, 1, 700, 64)), sc.Steps(62, dense_steps=0)
    calls = [attend(steps, index, tensors)[1] for index in range(62)]
    assert [call.step for call in calls if call.sparse] == [0, 20, 60] and sum(planned) == 3
    assert all(isinstance(call.reason, reasons.NoGain) for call in calls if not call.sparse)


def test_the_second_branch_does_not_pay_for_a_plan_that_gained_nothing(device):
    tensors, steps = device.put(*torch.randn(3, 1, 1, 700, 64)), sc.Steps(2, dense_steps=0)
    first, second = (attend(steps, 0, tensors, branch)[1] for branch in range(2))
    assert first.sparse and isinstance(second.reason, reasons.NoGain)


def test_the_target_is_no_part_of_a_signature(path):
    if path.device == "cpu":
        pytest.skip("the CPU is never replayed, and the interpreter is too slow")
    tensors = path.put(*clustered(1, 1, 1500, 64, clusters=40))
    outs = [sc.attention(*tensors, min_tokens=0, target_error=target) for target in (0.3, 0.2, 0.01)]
    assert [found.valid for found in replay.known.values()] == [True]
    assert centred_errors(outs[2], attention(*tensors)) < 0.015 < centred_errors(outs[0], attention(*tensors))


def short_of_memory(monkeypatch, fits):
    solve = dispatch.solve

    def limited(request, *rest):
        if not fits(request):
            raise torch.OutOfMemoryError("no room")
        return solve(request, *rest)

    monkeypatch.setattr(dispatch, "solve", limited)
    monkeypatch.setattr(replay, "LARGEST", 0)


def test_short_of_memory_it_takes_fewer_heads(device, monkeypatch):
    tensors = device.put(*clustered(1, 4, 700, 64))
    want = sc.attention(*tensors, min_tokens=0)
    monkeypatch.setattr(chunks, "key_heads_at_once", lambda _: 4)
    short_of_memory(monkeypatch, lambda request: request.k.shape[1] == 1)
    assert torch.equal(sc.attention(*tensors, min_tokens=0), want)


def test_then_it_gives_up_what_it_carries_and_then_goes_dense(device, monkeypatch):
    tensors, steps = device.put(*clustered(1, 1, 700, 64)), sc.Steps(4, dense_steps=0)
    attend(steps, 0, tensors)
    with steps.step(0):
        store = context.current().step.generation.windows.recent.copy().popitem()[1][0].store
    assert store.entries
    short_of_memory(monkeypatch, lambda request: not store.entries)
    assert attend(steps, 1, tensors)[1].sparse and attend(steps, 2, tensors)[1].sparse and not store.entries
    short_of_memory(monkeypatch, lambda request: False)
    out, call = attend(steps, 3, tensors)
    assert isinstance(call.reason, reasons.OutOfMemory)
    assert_close(out, attention(*tensors))


@pytest.mark.gpu
def test_a_call_completes_wherever_dense_attention_fits():
    q, k, v = torch.randn(3, 1, 16, 32768, 64, dtype=torch.bfloat16, device="cuda")
    want = sc.attention(q, k, v)[:, :, :64].clone()
    for spare in (3, 1.5):
        torch.cuda.empty_cache()
        room = torch.cuda.memory_reserved() + spare * q.nbytes
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties().total_memory)
        try:
            assert_close(sc.attention(q, k, v)[:, :, :64], want)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
