"""Stores what a user of a release could have saved: `python tests/released/store.py FOLDER`, at that release.

The files of a past release are never made again. A new release gets a new folder.
"""

import pathlib
import sys

import torch
import torch.nn.functional as F

import sparse_compile as sc

GRID = (4, 8, 16)
PROGRAMS = {
    "auto": {"target_error": 0.1},
    "auto_keep": {"keep": 0.75, "block_size": (64, 64), "protect": [(0, 9)]},
    "sla": {"preset": "sla", "keep": 0.3},
    "sla_int8": {"preset": "sla", "keep": 0.3, "precision": "int8"},
    "h3": {"preset": "h3", "keep": 0.3, "protect": [(0, 9)], "references": [(64, 256)], "ref_keep": 0.3},
    "vsa": {"preset": "vsa", "keep": 0.3, "grid": GRID},
    "veda": {"preset": "veda", "keep": 0.5, "grid": GRID},
}
LENGTHS = {"static": 512, "dynamic": 600}  # at which the results are stored


class Attend(torch.nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


def layers():
    return {
        "sla": sc.nn.SparseLinearAttention(8, "elu", keep=0.3),
        "vsa": sc.nn.VideoSparseAttention(8, 1, keep=0.3),
    }


def inputs(stored, tokens):
    return [x[:, :, :tokens].float() for x in stored]


def run_layer(name, layer, stored):
    q, k, v = inputs(stored, 512)
    return layer(q, k, v) if name == "sla" else layer(q, k, v, q[:, 0], GRID)


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    centres = torch.randn(2, 1, 1, 5, 8)[[0, 0, 1]][:, :, :, torch.randint(5, (600,))]
    stored = (1.5 * centres + 0.3 * torch.randn_like(centres)).half()
    results = {"inputs": stored}
    for name, options in PROGRAMS.items():
        for kind, tokens in LENGTHS.items():
            shapes = [{2: torch.export.Dim("tokens", min=512, max=4096)}] * 3 if kind == "dynamic" else None
            example = tuple(x.contiguous() for x in inputs(stored, tokens))
            program = sc.rewrite(torch.export.export(Attend(), example, dynamic_shapes=shapes), min_tokens=0, **options)
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)
            program.example_inputs = None
            torch.export.save(program, folder / f"{name}_{kind}.pt2")
            results[f"{name}_{kind}"] = program.module()(*example)
    for name, layer in layers().items():
        for parameter in layer.parameters():
            parameter.normal_()
        torch.save(layer.state_dict(), folder / f"{name}_state.pt")
        torch.save(layer, folder / f"{name}_layer.pt")
        results[f"{name}_layer"] = run_layer(name, layer, stored)
    torch.save({name: x.clone() for name, x in results.items()}, folder / "results.pt")


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
