"""Every long attention of the real model families goes sparse, and equals eager with every block kept."""

import pytest
import torch
import zoo
from models import rewriting_backend, sparse
from reference import assert_close
from torch.utils._pytree import tree_leaves

import sparse_compile as sc

OPTIONS = {"keep": 1.0, "min_tokens": 512}
LONG = dict.fromkeys(zoo.ZOO, 2) | {"llava": 4, "llama_decode": 0, "llama_static_decode": 0, "mha_need_weights": 0}
LONG |= {name: 1 for name in zoo.ZOO if name.startswith(("mha_eval", "mha_train", "encoder_layer"))}


def check(name, compile_model):
    with torch.set_grad_enabled(name.endswith("train")):
        model, args, kwargs = zoo.ZOO[name]()
        want = tree_leaves(model(*args, **kwargs))[0]
        model, args, kwargs = zoo.ZOO[name]()
        with sc.record() as log:
            got = tree_leaves(compile_model(model)(*args, **kwargs))[0]
    assert sum(call.sparse for call in log.calls) == LONG[name]
    assert_close(got, want, 1e-4)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_compiled_whole(name):
    graphs = []
    check(name, lambda model: torch.compile(model, backend=rewriting_backend(graphs, **OPTIONS)))
    for site in (site for graph in graphs for site in graph.meta["sparse_attn"].sites if not site.rewritten):
        assert site.reason.startswith(("short", "decoding", "its weights are returned")), site
    if name.startswith(("llama", "bert")) and LONG[name]:
        shapes = [
            getattr(node.meta.get("example_value"), "shape", ()) for graph in graphs for node in graph.graph.nodes
        ]
        assert not any(len(shape) > 1 and min(shape[-2:]) >= zoo.SEQ for shape in shapes), "a square mask is stored"


def slow_unless(quick, names):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


# A block's graph gets its mask as an input, so one model for each kind of mask stands for the rest.
@pytest.mark.parametrize(
    "name",
    slow_unless(
        ("wan", "qwen_image", "llama_prefill", "llama_left_padded", "llama_static_prefill"),
        (name for name in zoo.ZOO if not name.startswith(("mha", "encoder"))),
    ),
)
def test_compiled_by_repeated_blocks(name):
    def by_blocks(model):
        backend = rewriting_backend([], **OPTIONS)
        if hasattr(model, "compile_repeated_blocks"):
            model.compile_repeated_blocks(backend=backend)
        else:
            for layers in (module for module in model.modules() if isinstance(module, torch.nn.ModuleList)):
                for layer in layers:
                    layer.compile(backend=backend)
        return model

    check(name, by_blocks)


@pytest.mark.parametrize("name", ["dinov2", "hunyuan_video", "bert_padded", "encoder_layer_padded"])
def test_with_symbolic_sizes(name):
    """An image's token count is a product of quotients, and its strides are larger expressions still."""
    check(name, lambda model: torch.compile(model, backend=rewriting_backend([], **OPTIONS), dynamic=True))


@pytest.mark.parametrize("name", ["llama_left_padded", "encoder_layer_padded", "mha_train"])
@pytest.mark.slow
def test_through_inductor(name):
    check(name, lambda model: sparse(model, **OPTIONS))


@pytest.mark.parametrize(
    ("name", "grid"),
    [("wan", [0, 5, 12, 18]), ("hunyuan_video", [0, 5, 12, 18]), ("dinov2", [1, 1, 30, 36]), ("flux", None)],
)
def test_the_grid_is_read_from_the_graph(name, grid):
    (model, args, kwargs), graphs = zoo.ZOO[name](), []
    with torch.no_grad():
        torch.compile(model, backend=rewriting_backend(graphs, preset="vsa", min_tokens=512))(*args, **kwargs)
    found = [node for g in graphs for node in g.graph.nodes if node.target is torch.ops.sparse_attn.attention.default]
    assert [list(node.args[9]) for node in found] == ([grid] * 2 if grid else [])
    assert grid or "needs the option 'grid'" in graphs[-1].meta["sparse_attn"].sites[-1].reason
