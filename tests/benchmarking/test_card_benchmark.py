"""`python -m sparse_compile --benchmark`."""

import re

from sparse_compile.__main__ import main
from sparse_compile.reports import card


def test_it_prints_every_row_and_fails_on_a_wrong_kernel(capsys, monkeypatch):
    monkeypatch.setattr(card, "SIZES", dict.fromkeys(("cpu", "cuda"), (2, 2048, 64)))
    monkeypatch.setattr(card.Trial, "median_seconds", lambda trial, call: trial.timed(call)[0])
    assert main(["--benchmark"]) == 0
    printed = capsys.readouterr().out
    assert len(re.findall(r"keep 0\.\d+(?:, INT8)? +(?:hopper|portable|plain) +[\d.]+ +[\d.]+x", printed)) == 4
    native, int8 = map(float, re.findall(r"x +(\d\.\de-\d+)", printed))
    assert native < int8 < 0.02

    listed = card.block_sparse_attention
    monkeypatch.setattr(card, "block_sparse_attention", lambda *xs, index, **kw: listed(*xs, index=index // 2, **kw))
    assert main(["--benchmark"]) == 1
    assert "kernel errors: failed" in capsys.readouterr().out
