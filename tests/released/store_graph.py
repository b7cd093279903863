"""Adds to `store.py`, from 6fb5b7d on, a pickled graph module with its report: `python store_graph.py FOLDER`."""

import pathlib
import sys

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import sparse_compile as sc


def main(folder):
    trace = make_fx(lambda q, k, v: F.scaled_dot_product_attention(q, k, v), tracing_mode="fake", pre_dispatch=True)
    graph = trace(*(torch.zeros(1, 1, 512, 8) for _ in "qkv"))
    torch.save(sc.rewrite(graph, preset="sla", keep=0.5, min_tokens=0), folder / "graph_module.pt")


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
