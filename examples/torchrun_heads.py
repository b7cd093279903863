"""Attention sharded by head over several processes, on GPUs where there are enough and on the CPU otherwise.

torchrun --nproc-per-node 2 examples/torchrun_heads.py
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

import sparse_compile as sc

ranks = int(os.environ["WORLD_SIZE"])
on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device, dtype = ("cuda", torch.bfloat16) if on_gpus else ("cpu", torch.float32)
if on_gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if on_gpus else "gloo")
mesh, options = dist.init_device_mesh(device, (ranks,)), {"keep": 0.25, "min_tokens": 0}

torch.manual_seed(0)
tensors = torch.randn(3, 1, 2 * ranks, 2048, 64).to(device, dtype)
with sc.record() as log:
    out = sc.attention(*(distribute_tensor(x, mesh, [Shard(1)]) for x in tensors), **options).full_tensor()
if dist.get_rank() == 0:
    print(f"density {log.calls[0].density:.3f} on rank 0")
    print(f"largest difference from one process: {(out - sc.attention(*tensors, **options)).abs().max():.1e}")
dist.barrier()  # a rank that exits while gloo's threads still hold its tensors aborts
dist.destroy_process_group()
