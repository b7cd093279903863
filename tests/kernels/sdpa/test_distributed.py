"""Two real gloo processes give what one process gives. Run as a script, this file starts the two."""

import copy
import functools
import itertools
import os
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch._inductor.compile_fx
import torch.distributed as dist
import torch.nn.functional as F
import zoo
from models import Block, rewriting_backend, sparse, through_aot_autograd
from reference import assert_close, attention, clustered, error, gradients
from test_lse import merged
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import register_sharding
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import sparse_compile as sc
from sparse_compile.integrations.diffusers.layouts import find_arrangement
from sparse_compile.kernels.spec.pattern import token_flags

OPTIONS = {"keep": 0.4, "min_tokens": 512}


def shard_sdpa_by(*places):
    """On the CPU torch has no rule for sharding SDPA, which Dynamo needs before the pass sees it. CUDA has one."""

    @register_sharding(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default)
    def _(*arguments, attn_mask=None, **_):
        mask = [] if attn_mask is None else [Replicate()]
        return [([place] * 2, [place] * 3 + [None] * (len(arguments) - 3) + mask) for place in places]


def dtensor(mesh):
    def attend(q, k, v, mask):
        return sc.attention(q, k, v, mask, **OPTIONS)

    def sdpa(q, k, v, mask=None):
        return F.scaled_dot_product_attention(q, k, v, mask)

    tensors, mask = clustered(2, 2, 1024, 32), torch.zeros(2, 1, 1, 1024)
    mask[1, ..., 900:] = -torch.inf
    want = gradients(lambda *xs: attend(*xs, mask), tensors, tensors[0])
    assert error(want[0], sdpa(*tensors, mask)) > 1e-3
    shard_sdpa_by(Replicate(), Shard(0), Shard(1))
    for place in (Shard(0), Shard(1), Replicate()):
        *shards, whole_mask = *(distribute_tensor(x, mesh, [place]) for x in tensors), distribute_tensor(mask, mesh)
        for run in (attend, sparse(attend), sparse(sdpa, **OPTIONS)):
            got = gradients(lambda *xs, run=run, mask=whole_mask: run(*xs, mask), shards, shards[0])
            assert got[0].placements == (place,)
            for own, expected in zip(got, want):
                assert_close(own.full_tensor(), expected)
        lse = sc.attention(*shards, whole_mask, return_lse=True, **OPTIONS)[1]
        assert lse.placements == (place,)
        assert_close(lse.full_tensor(), sc.attention(*tensors, mask, return_lse=True, **OPTIONS)[1])

    (site,) = sc.explain(sdpa, **OPTIONS)(*(distribute_tensor(x, mesh, [Shard(2)]) for x in tensors)).sites
    assert "only shards of the batch or the heads" in site.reason

    shard_sdpa_by(Replicate())  # later code was traced against SDPA's placement, whatever that is
    tensors = clustered(1, 2, 640, 32)
    local = sparse(lambda *xs: sdpa(*xs).to_local(), **OPTIONS)
    assert_close(local(*(distribute_tensor(x, mesh, [Shard(1)]) for x in tensors)), attend(*tensors, None))


def tensor_parallel(mesh):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.out = (nn.Linear(128, 128) for _ in range(4))

        def forward(self, x):
            q, k, v = (linear(x).unflatten(2, (-1, 32)).transpose(1, 2) for linear in (self.q, self.k, self.v))
            return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    shard_sdpa_by(Replicate(), Shard(0), Shard(1))
    alone, x = Attention(), torch.randn(1, 1024, 128)
    want = gradients(sparse(alone, preset="sla", **OPTIONS), [x], x)
    for local in (True, False):
        plan = dict.fromkeys("qkv", ColwiseParallel(use_local_output=local)) | {"out": RowwiseParallel()}
        split = parallelize_module(copy.deepcopy(alone), mesh, plan)
        with sc.record() as log:
            got = gradients(sparse(split, preset="sla", **OPTIONS), [x], x)
        assert [call.head_density.shape for call in log.calls] == [(1, 2)]
        for own, expected in zip(got, want):
            assert_close(own, expected)


def fsdp(mesh):
    from torch.distributed.fsdp import fully_shard

    alone, x = nn.Sequential(Block(), Block()), torch.randn(2, 1024, 128)
    shared = copy.deepcopy(alone)
    for block in (*alone, *shared):
        block.compile(backend="sparse_attn", options=OPTIONS)
    for module in (*shared, shared):
        fully_shard(module, mesh=mesh)
    with sc.record() as log:
        for model, batch in ((alone, x), (shared, x.chunk(2)[dist.get_rank()])):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(2):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
    assert len(log.calls) == 8 and all(call.density < 0.5 for call in log.calls)
    for own, expected in zip(shared.parameters(), alone.parameters()):
        assert_close(own.grad.full_tensor(), expected.grad, 1e-3)


def parallel_wan(backend, model=None, **degrees):
    from diffusers import ContextParallelConfig

    torch.compiler.reset()
    model = model or zoo.ZOO["wan"]()[0]
    model.set_attention_backend(backend)
    with mock.patch("torch.accelerator.device_count", lambda: 1):  # diffusers divides by it
        model.enable_parallelism(config=ContextParallelConfig(**degrees))
    return model


def recorded(model, inputs):
    """The output, and the calls that were sparse."""
    with sc.record() as log:
        return model(**inputs)[0], [call for call in log.calls if call.sparse]


def ulysses(mesh):
    def run(model):
        torch.compiler.reset()
        model.compile_repeated_blocks(backend=rewriting_backend([], preset="sla", **OPTIONS))
        return recorded(model, inputs)

    alone, _, inputs = zoo.ZOO["wan"]()
    split = parallel_wan("native", ulysses_degree=2)
    with torch.no_grad():
        dense, (want, _), (got, calls) = alone(**inputs)[0], run(alone), run(split)
    assert [call.head_density.shape for call in calls] == [(1, 1)] * 2
    assert error(got, want) < 1e-5 < error(got, dense)
    got, calls = run(split)  # in training, diffusers' own backward is dense, so the forward must be too
    assert not calls
    assert_close(got, dense)


def ring(mesh):
    options = {"preset": "sla", **OPTIONS}

    def in_halves(query, key, value, **_):
        """What the two ranks compute, from the same blocks."""
        if key.shape != query.shape:
            return attention(query, key, value).float()
        attend = functools.partial(sc.attention, return_lse=True, **options)
        return torch.cat([merged(half, key, value, attend) for half in query.chunk(2, 2)], 2)

    def compiled(model, **options):
        model.compile_repeated_blocks(backend="sparse_attn", options=options)
        return model

    alone, _, inputs = zoo.ZOO["wan"]()
    with torch.no_grad():
        dense = alone(**inputs)[0]
        with mock.patch.object(F, "scaled_dot_product_attention", in_halves):
            want = alone(**inputs)[0]
        # The CPU has no kernel for the op that "_native_flash" calls, so a call that was left to it would raise.
        for switch, backend in itertools.product((compiled, sc.enable), ("native", "_native_flash")):
            got, calls = recorded(switch(parallel_wan(backend, ring_degree=2), **options), inputs)
            assert len(calls) == 4 and all(call.density < 0.5 for call in calls)
            assert error(got, want) < 1e-5 and error(got, dense) > 1e-4

        in_one_process = error(sc.enable(alone, **OPTIONS)(**inputs)[0], dense)
        model, steps = sc.enable(parallel_wan("native", ring_degree=2), **OPTIONS), sc.Steps(3, dense_steps=1)
        for index in range(3):  # `auto`: a dense step, a sparse one, and one that reuses its order
            with steps.step(index):
                got, calls = recorded(model, inputs)
            assert len(calls) == (4 if index else 0)
            assert error(got, dense) < (1.5 * in_one_process if index else 1e-5)

    with pytest.raises(NotImplementedError, match=r"flash_attention.*CPU"):  # in training, the op is left alone
        sc.enable(parallel_wan("_native_flash", ring_degree=2), **options)(**inputs)


def text_stays_exact(mesh):
    """Flux cuts its text and its image apart, and H3 cuts one sequence that holds audio too."""

    def first_attention(model, inputs):
        outputs, attn = [], model.transformer_blocks[0].attn
        with attn.register_forward_hook(lambda *xs: outputs.append(xs[2])), torch.no_grad():
            model(**inputs)
        return torch.cat(outputs[0][::-1], 1) if isinstance(outputs[0], tuple) else outputs[0]

    for name, degree in itertools.product(("flux", "minimax_h3"), ("ring_degree", "ulysses_degree")):
        torch.manual_seed(0)
        model, _, inputs = zoo.ZOO[name]()
        layout = find_arrangement(model, inputs).expected()
        is_text = token_flags(layout.protect, layout.tokens, "cpu")[0, 0]
        parts = is_text.tensor_split([zoo.TEXT] if name == "flux" else [])
        is_text = torch.cat([part.chunk(2)[dist.get_rank()] for part in parts])
        model = sc.enable(parallel_wan("native", model, **{degree: 2}), preset="sla", keep=1.0, min_tokens=256)
        want = first_attention(model, inputs)
        got = first_attention(sc.enable(model, preset="sla", keep=0.2, min_tokens=256), inputs)
        torch.testing.assert_close(got[:, is_text], want[:, is_text], atol=1e-5, rtol=0)
        assert error(got, want) > 1e-3 and (is_text.any() or dist.get_rank())


def trained_checkpoint(mesh):
    from test_checkpoints import checkpoint, run, wan

    trained = sc.load_checkpoint(parallel_wan("native", wan(), ring_degree=2), checkpoint("TurboDiffusion"))
    with pytest.raises(ValueError, match="context parallelism"):
        run(trained)


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param("tensor_parallel,fsdp,dtensor", marks=pytest.mark.slow),
        "text_stays_exact,ulysses,ring,trained_checkpoint",
    ],
)
def test_two_processes(cases, tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # for the helpers in tests/
    subprocess.check_call([sys.executable, __file__, cases, f"file://{tmp_path}/store"], env=environment, timeout=400)


def one_rank(rank, cases, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    for case in cases.split(","):  # several to a process, which is slow to start
        torch.manual_seed(0)
        torch.compiler.reset()
        globals()[case](dist.init_device_mesh("cpu", (2,)))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch._inductor.compile_fx.compile_fx = through_aot_autograd
    zoo.wan()  # imports diffusers once for both ranks, which is half of their time
    torch.multiprocessing.start_processes(one_rank, tuple(sys.argv[1:]), nprocs=2, start_method="fork")
