"""Adds to `store.py`, from 6fb5b7d on, a program whose settings hold marks: `python store_marks.py FOLDER`."""

import pathlib
import sys

import store
import torch

import sparse_compile as sc


class Marked(torch.nn.Module):
    """It has a dense call that is in the op for its log-sum-exp, and a trained layer."""

    def __init__(self):
        super().__init__()
        self.layer = sc.nn.SparseLinearAttention(8, keep=0.3)

    def forward(self, q, k, v):
        out, lse = sc.attention(q, k, v, return_lse=True, replay=False)
        return out * lse[..., None] + self.layer(q, k, v)


@torch.no_grad()
def main(folder):
    example = tuple(x.contiguous() for x in store.inputs(torch.load(folder / "results.pt")["inputs"], 512))
    program = torch.export.export(Marked(), example)
    for node in (node for module in program.graph_module.modules() for node in module.graph.nodes):
        node.meta.pop("stack_trace", None)
    program.example_inputs = None
    torch.export.save(program, folder / "marks.pt2")
    torch.save(program.module()(*example).clone(), folder / "marks_result.pt")


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
