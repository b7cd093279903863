"""The manual's table of what goes sparse, row by row."""

import pathlib
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from flash_ops import batched, released_third, sage, xformers
from models import Block, skip_inductor
from reference import assert_close, error
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import sparse_compile as sc

TOKENS = 512
OPTIONS = {"keep": 0.5, "min_tokens": TOKENS}
ENDS, BIAS = torch.tensor([0, TOKENS], dtype=torch.int32), nn.Parameter(torch.eye(TOKENS))


def by_token(x):
    return [x.transpose(1, 2)] * 3


def written_out(x):
    weights = (x @ x.mT).exp()
    return weights / weights.sum(-1, keepdim=True) @ x


@torch.compiler.disable
def foreign_kernel(x):
    return torch.from_numpy(x.numpy().copy())


# By the first words of each row. A class stands for a layer of torch's.
FORMS = {
    "`scaled_dot_product_attention`": lambda x: F.scaled_dot_product_attention(x, x, x, x[:, :1, None, :, 0] > -1),
    "A chunk": lambda x: F.scaled_dot_product_attention(x[:, :, -128:], x, x),
    "`nn.MultiheadAttention`": nn.MultiheadAttention,
    "`nn.TransformerEncoderLayer`": nn.TransformerEncoderLayer,
    "The fused ops": lambda x: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)[0],
    "A product": lambda x: (x @ x.mT / 4).softmax(-1) @ x,
    "A softmax that": written_out,
    "A softmax with": lambda x: torch.cat([x @ x.mT, x[..., :1]], -1).softmax(-1)[..., :-1] @ x,
    "A softcap": lambda x: (9 * (x @ x.mT / 36).tanh()).softmax(-1) @ x,
    "A bias": lambda x: F.scaled_dot_product_attention(x, x, x, x[:, :, None, :, 0].sin()),
    "A learned bias": lambda x: F.scaled_dot_product_attention(x, x, x, BIAS),
    "flash-attn": lambda x: batched(*by_token(x), 0.0, 0.25, True, 400, -1, 0.0, None, False)[0],
    "FlashAttention 3": lambda x: released_third(*by_token(x))[0],
    "torch's `varlen_attn`": lambda x: varlen_attn(*(y[0] for y in by_token(x)), ENDS, ENDS, TOKENS, TOKENS),
    "FlexAttention,": lambda x, blocks: flex_attention(x, x + 1, x + 2, block_mask=blocks),
    "FlexAttention whose": lambda x: flex_attention(x, x + 1, x + 2, lambda s, b, h, i, j: 9 * (s / 9).tanh()),
    "FlexAttention with": lambda x: flex_attention(x, x + 1, x + 2, lambda score, b, h, i, j: score + j / 99),
    "SageAttention": lambda x: sage(x),
    "xformers": lambda x: xformers(x),
    "A kernel": foreign_kernel,
}


class Model(nn.Module):
    def __init__(self, name):
        super().__init__()
        form = FORMS[name]
        self.form = form(16, 2, batch_first=True).eval() if isinstance(form, type) else form
        self.more = (
            [create_block_mask(lambda b, h, i, j: j <= i, 1, 1, TOKENS, TOKENS, "cpu")]
            if name == "FlexAttention,"
            else []
        )

    def forward(self, x):
        if isinstance(self.form, nn.MultiheadAttention):
            return self.form(x[0], x[0], x[0], need_weights=False)[0]
        return self.form(x[0] if isinstance(self.form, nn.Module) else x, *self.more)


def table():
    page = (pathlib.Path(__file__).parents[1] / "docs/dense.md").read_text(encoding="utf-8")
    return re.findall(r"^\| (.*) \| (.*) \| (.*) \|$", page.partition("## Coverage")[2].partition("\n#")[0], re.M)[1:]


def test_every_row_has_its_form():
    assert len(table()) == len(FORMS) and all(row[0].startswith(name) for row, name in zip(table(), FORMS))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FORMS)
def test_the_manual_says_what_happens(name, monkeypatch):
    (promised,) = [cells for words, *cells in table() if words.startswith(name)]
    model, x = Model(name), torch.randn(1, 2, TOKENS, 16)
    skip_inductor(monkeypatch)
    with torch.no_grad(), sc.record() as compiled:
        torch.compile(model, backend="sparse_attn", options=OPTIONS)(x)
    with torch.no_grad(), sc.record() as eager:
        sc.enable(model, **OPTIONS)(x)
    for cell, log in zip(promised, (compiled, eager)):
        is_sparse = any(call.density < 1 for call in log.calls)
        assert cell.startswith(
            "Sparse" if is_sparse else "Listed" if any(x.reason for x in log.all_calls) else "Not seen"
        )


@pytest.mark.slow
def test_an_aotinductor_package_loads_in_another_process(tmp_path):
    model, x = Block(32).eval(), torch.randn(1, TOKENS, 32)
    with torch.no_grad():
        dense, program = model(x), sc.rewrite(torch.export.export(model, (x,)), **OPTIONS)
        want = program.module()(x)
        torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    torch.save(x, tmp_path / "x.pt")
    load = "torch._inductor.aoti_load_package(sys.argv[1] + '/model.pt2')"
    script = f"import sys, torch, sparse_compile; x = sys.argv[1] + '/x.pt'; torch.save({load}(torch.load(x)), x)"
    subprocess.check_call([sys.executable, "-c", script, tmp_path], cwd=pathlib.Path(__file__).parents[1])
    assert_close(torch.load(tmp_path / "x.pt"), want)
    assert error(want, dense) > 1e-4
