"""The schedule, through sampling loops of one's own."""

import dataclasses
import logging
import math

import numpy as np
import pytest
import torch
from reference import attention, centred_errors, clustered
from torch import nn

import sparse_compile as sc
from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.runtime import context, reuse
from sparse_compile.kernels.runtime.observers import Detail, Log
from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.schedule.steps import Generation, NoReuseWarning, Schedule
from sparse_compile.schedule.windows import MOST_WINDOWS, Windows

OPTIONS = {"min_tokens": 0, "keep": 0.3}


def scene(device, tokens=1024):
    return device.put(*clustered(1, 1, tokens, 32))


def nearly(tensors):
    return [x + 0.1 * x.std() * torch.randn_like(x) for x in tensors]


def attend(tensors):
    return sc.attention(*tensors, **OPTIONS)


def advice(tensors, module="", trained=None, **options):
    return context.current().advise(module, dataclasses.replace(parse(OPTIONS | options), trained=trained), *tensors)


def test_branches_share_an_order_in_two_calls_and_in_one_batch(device):
    first = scene(device)
    second = nearly(first)
    steps = sc.Steps(3, dense_steps=0)
    with steps.step(0, "conditional"):
        one = attend(first)
    with steps.step(0, "unconditional"):
        two = attend(second)
    with sc.Steps(3, dense_steps=0).step(0):
        both = attend([torch.cat(pair) for pair in zip(first, second)])
    assert torch.equal(both, torch.cat([one, two]))
    assert torch.equal(one, attend(first)) and not torch.equal(two, attend(second))


def test_other_tokens_get_their_own_order(device):
    """Two videos in one batch, and context windows that move on at each step."""
    videos = [torch.cat(pair) for pair in zip(scene(device), scene(device))]
    clip, steps = scene(device, 2304), sc.Steps(3, dense_steps=0)
    want = attend(videos)
    with steps.step(0):
        assert torch.equal(attend(videos), want)
    for index in range(3):
        for window in range(2):
            tensors = [x[:, :, 1024 * window + 100 * index :][:, :, :1024] for x in clip]
            want = attend(tensors)
            with steps.step(index, window):
                assert torch.equal(attend(tensors), want)


def test_a_window_finds_its_state_again_and_few_are_kept(device):
    windows, steps = [scene(device, 256) for _ in range(MOST_WINDOWS + 1)], sc.Steps(9, dense_steps=0)

    def store(index, tensors):
        with steps.step(index):
            return advice(nearly(tensors)).slot.store

    stores = [store(0, tensors) for tensors in windows]
    assert len(set(map(id, stores))) == len(windows)
    assert store(1, windows[2]) is stores[2] and store(1, windows[1]) is stores[1]
    assert store(1, windows[0]) is not stores[0]
    assert store(5, windows[2]) is not stores[2]


@pytest.fixture
def compared(monkeypatch):
    """The step of each run that waited to be recognised."""
    found, recognised = [], Windows.recognised

    def as_on_a_gpu(*run):
        return Windows.assumed(*run) or found.append(run[-1]) or recognised(*run)

    monkeypatch.setattr(Windows, "recognised", as_on_a_gpu)
    monkeypatch.setattr(reuse, "_waiting_costs", lambda _: True)
    return found


def test_a_second_window_is_right_though_the_first_was_assumed(device, compared):
    first, second, steps = scene(device, 1500), scene(device, 1500), sc.Steps(8, dense_steps=0, refresh_steps=8)
    for index in range(8):
        for tensors in (first, second)[: 1 + (index >= 4)]:
            with steps.step(index), sc.record() as log:
                out = sc.attention(*tensors, min_tokens=0)
            assert centred_errors(out, attention(*tensors)) < 0.065
            assert (log.calls[0].density > 0.9) == (index == 4 and tensors is second)
    assert compared == [0, 1, 5, 6, 6, 7, 7]


@pytest.mark.parametrize(("options", "branches"), [({"keep": 0.3}, [1, 1, 1, 1]), ({}, [2, 2, 1, 2])])
def test_nothing_is_assumed_of_plans_that_are_not_measured_or_of_another_batch(device, compared, options, branches):
    tensors, steps = scene(device), sc.Steps(4, dense_steps=0)
    for index, count in enumerate(branches):
        with steps.step(index):
            sc.attention(*(torch.cat([x] * count) for x in tensors), min_tokens=0, **options)
    assert compared == [0, 1, 2, 3]


@pytest.mark.gpu
def test_a_settled_generation_never_drains_the_gpu():
    tensors = [x.cuda().bfloat16().repeat(2, 1, 1, 1) for x in clustered(1, 2, 4096, 64)]
    steps = sc.Steps(10, dense_steps=0)
    try:
        for turn, index in enumerate([0, 1, 2, *range(10)]):  # the first three test the kernels
            torch.cuda.set_sync_debug_mode("error" if turn > 4 else "default")
            with steps.step(index), context.observed_by(log := Log(Detail.NONE)):
                out = sc.attention(*tensors, min_tokens=0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert log.calls[0].sparse and centred_errors(out, attention(*tensors)).max() < 0.065


class Layer(nn.Module):
    def forward(self, tensors):
        return attend(tensors)


def test_layers_and_experts_keep_their_own_state_when_some_are_skipped(device):
    """All see values that are alike, and each has its own queries and keys."""
    values, steps = scene(device)[2], sc.Steps(4, dense_steps=0)
    layers = [(Layer(), [*scene(device)[:2], values]) for _ in range(4)]
    want = [attend(tensors) for _, tensors in layers]
    for index, chosen in enumerate([(0, 1, 2), (0, 2), (3,)]):
        with steps.step(index):
            assert all(torch.equal(layers[i][0](layers[i][1]), want[i]) for i in chosen)


def test_skipping_layers_that_have_no_name_ends_all_reuse_with_one_warning(device):
    tensors, steps, slots = scene(device, 256), sc.Steps(5, dense_steps=0), []
    with pytest.warns(NoReuseWarning) as caught:
        for index, count in enumerate([3, 3, 2, 3, 1]):
            with steps.step(index):
                slots.append({advice(tensors).slot is None for _ in range(count)})
    assert slots == [{False}] * 3 + [{True}] * 2 and len(caught) == 1


def strictness(total, sigmas):
    steps, found = sc.Steps(total, sigmas=sigmas), []
    for index in range(total):
        with steps.step(index):
            found.append(advice(torch.zeros(3, 1, 1, 8, 8)).hints.strictness)
    return found


def test_steps_that_weigh_more_aim_lower():
    """The weights are 1, 1/2, 1/3 and 1/4."""
    flow = [1, 0.75, 0.5, 0.25]
    want = [(4 * weight) ** -0.25 for weight in (1, 1 / 2, 1 / 3, 1 / 4)]
    assert strictness(4, flow) == strictness(4, torch.tensor([*flow, 0])) == pytest.approx(want)
    assert strictness(4, np.array([1e9, 3, 1, 1 / 3])) == pytest.approx(want)
    assert strictness(5, [*flow, 0.001]) == pytest.approx([*want, 1], rel=1e-3)
    assert strictness(4, None) == [1] * 4
    assert strictness(3, [1, 1, 0.5]) == pytest.approx([1, 2**-0.25, 1])


@pytest.mark.parametrize(
    ("sigmas", "options", "is_dense"),
    [([1, 0.5], {}, False), (None, {}, True), ([1, 0.5], {"keep": 0.3}, True), ([1, 0.5], {"preset": "sla"}, True)],
)
def test_the_first_step_is_dense_unless_it_can_aim_lower(sigmas, options, is_dense):
    with sc.Steps(2, sigmas=sigmas).step(0), sc.record() as log:
        sc.attention(*clustered(1, 1, 512, 32), min_tokens=0, **options)
    assert log.calls[0].sparse != is_dense


def test_a_stricter_step_keeps_more(device):
    tensors, densities = device.put(*clustered(1, 1, 2048, 64, clusters=40)), []
    for sigmas in (None, [1, 0.02]):
        with sc.Steps(2, sigmas=sigmas, dense_steps=0).step(0), sc.record() as log:
            sc.attention(*tensors, min_tokens=0, target_error=0.05)
        densities.append(log.calls[0].density)
    assert densities[0] < densities[1]


@pytest.mark.parametrize("sigmas", [[1, 0.5], [1, 0.5, math.nan], [1, 0, -1], "abc", [[1], [0.5], [0]], 3])
def test_bad_sigmas(sigmas):
    with pytest.raises(ValueError, match="'sigmas' must be 3 or 4"):
        sc.Steps(3, sigmas=sigmas)


def test_numpy_numbers():
    steps, reasons = sc.Steps(np.int64(5), dense_steps=np.float32(0.2), dense_last_steps=np.int32(1)), []
    for index in np.arange(5):
        with steps.step(index):
            reasons.append(advice(torch.zeros(3, 1, 1, 8, 8)).reason)
    assert [bool(reason) for reason in reasons] == [True, False, False, False, True]


def test_a_sigma_is_bracketed_and_a_part_of_a_schedule_has_only_its_own_ends():
    generation = Generation(Schedule(1, 1), 3, [0.9, 0.6, 0.3, 0], starts=False)
    assert [generation.step_at(x) for x in (1, 0.9, 0.7, 0.6001, 0.6, 0.45, 0.3, 0)] == [0, 0, 0, 1, 1, 1, 2, 2]
    assert list(generation.sparse) == [0, 1] and list(Generation(Schedule(1, 1), 3, ends=False).sparse) == [1, 2]


def test_a_layout_gives_the_grid_and_the_spans_to_the_calls_that_it_fits():
    layout, x = Layout(70, 6, (1, 8, 8), ((0, 6),)), torch.randn(3, 1, 1, 70, 8)
    with Generation(Schedule(0), 2).run(0), context.updated(layout=layout):
        found = advice(x)
        assert (found.hints.grid, found.hints.grid_start, found.settings.protect) == ((1, 8, 8), 6, ((0, 6),))
        assert advice(x, protect=[(0, 2)]).settings.protect == ((0, 2),)
        assert advice(x[..., :64, :]).hints.grid is None and advice(x, trained=True).settings.protect == ()


def test_one_line_after_the_last_branch_of_the_last_step(device, caplog):
    tensors = scene(device)
    with caplog.at_level(logging.INFO, "sparse_compile"):
        steps = sc.Steps(3)
        for index in range(3):
            for branch in range(2):
                assert not caplog.messages
                with steps.step(index, branch):
                    attend(tensors)
    (line,) = caplog.messages
    assert "4 of 6" in line and "density 0." in line and "estimated error 0." in line
