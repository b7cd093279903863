"""A call gets the same answer wherever it runs: in a recomputation, a copy, another thread or a graph."""

import contextlib
import contextvars
import copy
import functools
import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from models import skip_inductor, through_aot_autograd
from reference import assert_close, error
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparse_compile as sc
from sparse_compile.kernels.spec import reasons

TOKENS, WIDTH = 384, 8
SPARSE = {"min_tokens": 256, "keep": 0.4, "block_size": (64, 64)}
THREADS = ThreadPoolExecutor(8)  # they last, because torch 2.11 crashes after a thread that compiled has ended


def sdpa(x):
    return F.scaled_dot_product_attention(x, x.roll(1, 3), x)


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.eye(WIDTH) + torch.randn(WIDTH, WIDTH) / 4), sdpa

    def forward(self, x):
        return self.attend(x)

    def attend(self, x):
        return x + self.function(x @ self.weight)


class Net(nn.Module):
    def __init__(self, count=3):
        super().__init__()
        self.blocks = nn.ModuleList(Attend() for _ in range(count))
        self.calls = [nn.Module.__call__] * count

    def forward(self, x):
        for call, block in zip(self.calls, self.blocks):
            x = call(block, x)
        return x


def layout(model, inputs):
    return [("text", 64), ("video", (5, 8, 8))]


def inputs():
    return torch.randn(1, 1, TOKENS, WIDTH, requires_grad=True)


class OwnCheckpoint(torch.autograd.Function):
    """As DeepSpeed and others write theirs."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(gradient)
        return None, ctx.x.grad


def in_a_thread(function, *args):
    return THREADS.submit(function, *args).result()


def replica(module):
    """As DataParallel makes one, which needs a GPU."""
    twin = module._replicate_for_data_parallel()
    vars(twin).update(module.named_parameters(recurse=False))
    return twin


WRAPPERS = {
    "checkpoint": lambda run: lambda x: checkpoint(run, x, use_reentrant=False),
    "reentrant": lambda run: lambda x: checkpoint(run, x, use_reentrant=True),
    "own checkpoint": lambda run: lambda x: OwnCheckpoint.apply(run, x),
    "thread": lambda run: lambda x: in_a_thread(contextvars.copy_context().run, run, x),
}


def nested(run, names):
    return functools.reduce(lambda inner, name: WRAPPERS[name](inner), names, run)


def results(model, run, x, step):
    """The backward pass runs outside the step and on another thread, as a GPU's does."""
    x = x.detach().requires_grad_()
    with contextlib.nullcontext() if step is None else sc.Steps(3).step(step):
        out = run(x)
    in_a_thread(out.square().sum().backward)
    return [out.detach(), x.grad, *(weight.grad for weight in model.parameters())]


@pytest.mark.parametrize("seed", range(40))
def test_any_nesting_gives_the_plain_run(seed):
    pick, x = random.Random(seed), inputs()
    compiles, has_threads = seed % 5 == 0, seed % 2
    preset = pick.choice(["sla", "h3", "vsa"] + ["auto"] * 2 * (not compiles))
    options = SPARSE | {"preset": preset, "layout": layout, "exclude": pick.choice([(), "blocks.1"])}
    step, plain = pick.choice([None, 0, 1, 1]), sc.enable(Net(), **options)
    model = copy.deepcopy(plain)
    with sc.record() as log:
        want = results(plain, plain, x, step)
    assert sum(call.sparse and call.density < 1 for call in log.calls) >= 2 * (step != 0)

    def some(names):
        """Nothing shows a third party's checkpoint to another thread, so the two are not mixed."""
        found = pick.choices(names, k=pick.randrange(3))
        return [name for name in found if name != ("own checkpoint" if has_threads else "thread")]

    for number, block in enumerate(model.blocks):
        if compiles and number != 1:
            block.function = nested(sdpa, some(["checkpoint"]))  # which the graph recomputes by itself
            block.compile(backend="aot_eager", fullgraph=True)
        else:
            block.function = nested(sdpa, some(["checkpoint", "reentrant", "own checkpoint"]))
        twin = block if compiles else pick.choice([lambda x: x, copy.copy, replica])(block)
        model.calls[number] = lambda _, x, run=nested(twin, some(list(WRAPPERS))): run(x)  # noqa: B008
    run = nested(pick.choice([model, copy.copy(model)]), some(list(WRAPPERS)))
    for got, wanted in zip(in_a_thread(results, model, run, x, step), want, strict=True):
        assert_close(got, wanted, 1e-4)


@pytest.mark.parametrize("kind", ["checkpoint", "reentrant"])
@pytest.mark.parametrize("preset", ["auto", "h3"])
def test_a_chain_of_steps_is_differentiated_after_its_last_step(kind, preset):
    def gradient(wrap):
        x, steps = start.detach().requires_grad_(), sc.Steps(3)
        out = x
        for index in range(3):
            with steps.step(index):
                out = wrap(lambda x: x + sc.attention(x, x, x, preset=preset, **SPARSE) / 8)(out)
        out.square().sum().backward()
        return x.grad

    start = inputs()
    assert_close(gradient(WRAPPERS[kind]), gradient(lambda run: run))


@pytest.mark.parametrize("around", ["blocks", "model"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_recomputes_as_it_ran_whatever_was_switched_since(is_reentrant, around):
    model, x, results = Net(), inputs(), []
    checkpointed = functools.partial(checkpoint, use_reentrant=is_reentrant)
    for is_checkpointed in (False, True):
        model.calls = [checkpointed if is_checkpointed and around == "blocks" else nn.Module.__call__] * 3
        run, loss = functools.partial(checkpointed, model) if is_checkpointed and around == "model" else model, 0
        for options in (None, SPARSE | {"exclude": "blocks.1"}, SPARSE | {"keep": 0.7}, None, SPARSE):
            sc.enable(model, **options) if options else sc.disable(model)
            loss = loss + run(x).square().mean()
        x.grad = None
        loss.backward()
        results.append(x.grad)
        with sc.record() as log:
            model(x)
        assert [call.sparse for call in log.calls] == [True] * 3
    assert_close(*results)


@pytest.mark.parametrize("make", [copy.copy, copy.deepcopy, replica])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_copy_runs_its_own_attributes(make, compiles):
    model, x = sc.enable(Attend(), **SPARSE), inputs()
    twin = make(model)
    twin.function = lambda x: -sdpa(x)
    with sc.record() as log:
        got = (torch.compile(twin, backend="eager") if compiles else twin)(x)
    assert_close(got - x, x - model(x))
    assert [call.sparse for call in log.calls] == [True]
    assert error(sc.disable(twin)(x) - x, x - model(x)) > 0.01


@pytest.mark.parametrize(
    "call", [nn.Module.__call__, lambda block, x: block.forward(x), lambda block, x: block.attend(x)]
)
@pytest.mark.parametrize("how", ["exclude", "include", "disable"])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_part_stays_dense_however_it_is_called(call, how, compiles):
    model, x = Net(2), inputs()
    model.calls, names = [call] * 2, set(vars(model.blocks[0]))
    want = model.blocks[1](x + sc.attention(*[(y := x @ model.blocks[0].weight), y.roll(1, 3), y], **SPARSE))
    sc.enable(model, **SPARSE, **{"exclude": {"exclude": "blocks.1"}, "include": {"include": "*.0"}}.get(how, {}))
    if how == "disable":
        sc.disable(model.blocks[1])
    assert_close((torch.compile(model, backend="eager", fullgraph=True) if compiles else model)(x), want)
    assert [set(vars(block)) for block in sc.disable(model).blocks] == [names] * 2


@pytest.mark.parametrize("step", [0, 1])
def test_one_graph_with_checkpointed_modules(step):
    plain, x = sc.enable(Net(), **SPARSE, layout=layout, exclude="blocks.1"), inputs()
    model = copy.deepcopy(plain)
    model.calls = [lambda block, x: checkpoint(block, x, use_reentrant=False)] * 3
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for got, want in zip(results(model, compiled, x, step), results(plain, plain, x, step), strict=True):
        assert_close(got, want, 1e-4)


def test_the_branches_of_a_compiled_cond_are_caught():
    model, x = sc.enable(Attend(), **SPARSE).requires_grad_(False), inputs().detach()
    want, model.function = model(x), lambda x: torch.cond(x.square().sum() > 0, sdpa, lambda x: -sdpa(x), (x,))
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), want)


def test_a_module_with_two_names_is_excluded_by_either():
    model = Net(2)
    model.alias = model.blocks[1]
    with sc.record() as log:
        sc.enable(model, **SPARSE, exclude="alias")(inputs())
    assert [type(call.reason) for call in log.calls] == [type(None), reasons.Excluded]


def test_a_record_holds_its_own_calls_and_their_recomputations():
    model, x = sc.enable(Attend(), **SPARSE), inputs()
    with sc.record() as own, sc.record(all_threads=True) as every:
        in_a_thread(model, x)
        first, second = (checkpoint(model, x, use_reentrant=False).sum() for _ in range(2))
        in_a_thread(first.backward)
    second.backward()
    assert (len(own.calls), len(every.calls)) == (3, 4)


def test_a_backward_pass_keeps_nothing_alive():
    model = sc.enable(Attend(), **SPARSE)
    gc.disable()
    try:
        out = checkpoint(model, x := inputs(), use_reentrant=True)
        alive = weakref.ref(x)
        del x, out
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("min_tokens", [256, 1000])
@pytest.mark.parametrize("model", [Attend, lambda: nn.TransformerEncoderLayer(WIDTH, 1, 8, 0.0, batch_first=True)])
@pytest.mark.filterwarnings("ignore:sparse_attn left all")
def test_another_patch_of_sdpa_acts_once(model, min_tokens, monkeypatch):
    original, model, x = F.scaled_dot_product_attention, model(), inputs()
    x = x if isinstance(model, Attend) else x[0]
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, *rest, **named: original(2 * q, *rest, **named))
    want = model(x)
    with sc.record(verify=True) as log:
        assert_close(sc.enable(model, keep=1.0, min_tokens=min_tokens)(x), want, 1e-4)
    (call,) = log.calls
    assert call.sparse == (min_tokens < TOKENS) and max(call.error, call.estimated_error) < 1e-4


@pytest.mark.parametrize("run", [lambda x: x, sc.enable, functools.partial(torch.compile, backend="aot_eager")])
def test_our_function_in_place_of_sdpa(run, monkeypatch):
    model, x = Attend(), inputs()
    short, long = model(x[:, :, :100]), sc.enable(copy.deepcopy(model), **SPARSE)(x)
    monkeypatch.setattr(F, "scaled_dot_product_attention", functools.partial(sc.attention, **SPARSE))
    assert_close((model := run(model))(x), long)
    assert_close(model(x[:, :, :100]), short)


def test_a_thread_that_is_not_given_the_context_is_in_no_step():
    model, x, seen = sc.enable(Attend(), **SPARSE), inputs(), []

    def serve():
        with sc.record() as log:
            model(x)
        seen.extend(log.calls)

    with sc.Steps(2).step(0):
        (thread := threading.Thread(target=serve)).start()
        thread.join()
    assert [(call.step, call.sparse) for call in seen] == [(None, True)]


@pytest.mark.parametrize("step", [0, 1])
def test_the_backend_recomputes_in_the_step_of_its_forward_pass(step, monkeypatch):
    skip_inductor(monkeypatch, through_aot_autograd)
    plain, x = Net(2), inputs()
    model = copy.deepcopy(plain)
    model.calls = [lambda block, x: checkpoint(block, x, use_reentrant=False)] * 2
    compiled = torch.compile(model, backend="sparse_attn", options=SPARSE, fullgraph=True)
    want = results(plain, sc.enable(plain, **SPARSE), x, step)
    for got, wanted in zip(results(model, compiled, x, step), want, strict=True):
        assert_close(got, wanted, 1e-4)
