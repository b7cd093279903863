"""The pass's time against the size of the graph, from Wan 14B's up to ten times that. It needs no GPU."""

import argparse
import gc
import time

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from torch import Tensor, nn
from torch.fx import GraphModule

import sparse_compile as sc

WAN_14B_LAYERS = 40


def wan(layers: int) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Narrow, which changes no node."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64}
    model = WanTransformer3DModel(**sizes, num_layers=layers).eval()
    return model, (torch.randn(1, 16, 4, 24, 32), torch.tensor([500]), torch.randn(1, 12, 32))


class Handwritten(nn.Module):
    """What costs the pass most: a shared mask, repeated heads, hand-written attention, and sums in place."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        position, x = torch.arange(x.shape[2]), x.clone()
        mask = position <= position[:, None]
        for _ in range(self.layers):
            k = x[:, :1].repeat_interleave(2, 1)
            x += F.scaled_dot_product_attention(x, k, k, mask)
            x += (x @ x.mT / 4).masked_fill(~mask, -torch.inf).softmax(-1) @ x
            x += (x + x.tanh() @ weight).softmax(-1).exp()
        return x


def handwritten(layers: int) -> tuple[nn.Module, tuple[Tensor, ...]]:
    return Handwritten(layers), (torch.randn(1, 2, 768, 16), torch.randn(16, 16))


class Measured(BaseException):
    """Leaves the compile, so that the model need not run."""


def measure(model: nn.Module, inputs: tuple[Tensor, ...], preset: str) -> str:
    def backend(graph: GraphModule, _: object) -> None:
        gc.freeze()  # a collection would walk all that Dynamo has made
        nodes, traced = len(graph.graph.nodes), time.process_time()
        sites = sc.rewrite(graph, preset=preset, min_tokens=512).meta["sparse_attn"].sites
        seconds, rewritten = time.process_time() - traced, sum(site.rewritten for site in sites)
        raise Measured(
            f"{nodes:>7,} nodes, {rewritten:>5,} rewritten: {seconds:6.2f} s, {1e6 * seconds / nodes:4.0f} us a node, "
            f"{seconds / (traced - start):4.0%} of Dynamo's time"
        )

    torch.compiler.reset()
    start = time.process_time()
    try:
        torch.compile(model, backend=backend, fullgraph=True)(*inputs)
    except Measured as result:
        return str(result)
    raise RuntimeError("the backend was not called")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--multiples", type=int, nargs="+", default=[1, 3, 10], help="of Wan 14B's layers")
    multiples = parser.parse_args().multiples
    torch.set_grad_enabled(False)
    measure(*handwritten(1), "auto")  # imports and caches
    for build, preset in ((wan, "vsa"), (handwritten, "auto")):  # vsa has the pass find the grid too
        for multiple in multiples:
            print(
                f"{build.__name__:<11} x{multiple:<2} {measure(*build(WAN_14B_LAYERS * multiple), preset)}", flush=True
            )
