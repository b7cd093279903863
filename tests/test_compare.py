"""`sc.compare`, its page, and `python -m sparse_compile`."""

import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from reference import clustered, error
from torch import nn

import sparse_compile as sc

HOSTILE = "<script>alert(1)</script>"


class Attend(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({HOSTILE: Attend(), "short": Attend()})

    def forward(self, q, k, v, seen):
        seen.append(None)
        return {"long": self.parts[HOSTILE](q, k, v), "short": self.parts["short"](q[:, :, :8], k, v)}


def test_a_sweep_and_its_page(device, tmp_path, capsys):
    tensors, seen = device.put(*clustered(1, 2, 2048, 64, clusters=100)), []
    comparison = sc.compare(Model(), target_error=[0.03, 0.3], min_tokens=1024)(*tensors, seen=seen)
    assert "2/2" in capsys.readouterr().err and not seen

    tight, loose = comparison.runs
    sparse, dense = sc.attention(*tensors, target_error=0.3, min_tokens=0), Attend()(*tensors)
    assert loose.error == pytest.approx(error(sparse, dense), rel=0.02)
    assert loose.calls[0].error == pytest.approx(loose.error, rel=0.1)
    assert tight.error < loose.error and tight.calls[0].density > loose.calls[0].density
    assert loose.speedup == comparison.dense.seconds / loose.seconds
    assert loose.peak_memory > comparison.dense.peak_memory >= dense.nbytes
    assert all(text in str(comparison) for text in ("target_error 0.3", "true error", "short: 8 queries"))

    comparison.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 5


def test_masked_logits_are_no_error(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graph.forward)

    def logits(q, k, v):
        return F.pad(Attend()(q, k, v), (0, 1), value=-torch.inf)

    tensors, options = clustered(1, 1, 1024, 32), {"keep": 0.3, "min_tokens": 0}
    (run,) = sc.compare(logits, **options)(*tensors).runs
    assert run.error == pytest.approx(error(sc.attention(*tensors, **options), Attend()(*tensors)), rel=1e-3)


def test_the_bug_report():
    printed = subprocess.check_output([sys.executable, "-m", "sparse_compile"], text=True)
    assert f"torch: {torch.__version__.split('+')[0]}" in printed
    assert re.search("kernel path: (hopper|portable|plain)\nself-test: passed", printed)
