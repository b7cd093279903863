"""Two real gloo processes give what one process gives. Run as a script, this file is one of the two."""

import copy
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
from models import Block, rewriting_backend, sparse
from reference import assert_close, clustered, error, gradients
from torch import nn
from torch._dynamo.backends.registry import lookup_backend
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import register_sharding
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import sparse_compile as sc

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


def ulysses(mesh):
    from diffusers import ContextParallelConfig

    def run(model, inputs):
        torch.compiler.reset()
        graphs = []
        model.compile_repeated_blocks(backend=rewriting_backend(graphs, preset="sla", **OPTIONS))
        with sc.record() as log:
            return model(**inputs)[0], log.calls

    (alone, _, inputs), (split, _, _) = zoo.ZOO["wan"](), zoo.ZOO["wan"]()
    split.set_attention_backend("native")
    with torch.no_grad():
        dense, (want, _) = alone(**inputs)[0], run(alone, inputs)
        with mock.patch("torch.accelerator.device_count", lambda: 1):  # diffusers divides by it
            split.enable_parallelism(config=ContextParallelConfig(ulysses_degree=2))
        got, calls = run(split, inputs)
    assert [call.head_density.shape for call in calls] == [(1, 1)] * 2
    assert error(got, want) < 1e-5 < error(got, dense)
    got, calls = run(split, inputs)  # in training, diffusers' own backward is dense, so the forward must be too
    assert not calls
    assert_close(got, dense)


@pytest.mark.parametrize("case", ["dtensor", "tensor_parallel", "fsdp", "ulysses"])
def test_two_processes(case, tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, __file__, case, f"file://{tmp_path}/store"]
    processes = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [process.wait(400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # AOTAutograd is where sharding and gradients are traced. Inductor's C++ would only add minutes.
    torch._inductor.compile_fx.compile_fx = lambda graph, inputs, **_: lookup_backend("aot_eager")(graph, inputs)
    dist.init_process_group("gloo", init_method=sys.argv[2], rank=int(sys.argv[3]), world_size=2)
    torch.manual_seed(0)
    globals()[sys.argv[1]](dist.init_device_mesh("cpu", (2,)))
    dist.barrier()
    dist.destroy_process_group()
