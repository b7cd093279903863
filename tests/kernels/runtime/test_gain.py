"""Whether it helped: the work that was skipped, the time that this saved, and what to change."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from flash_ops import batched, packed
from models import skip_inductor
from reference import clustered

import sparse_compile as sc
from sparse_compile.kernels.runtime import context, first_call, measure, timing
from sparse_compile.kernels.runtime.calls import MOSTLY_PLANNING, TOO_DENSE, TOO_SMALL, Call, Gain, summary
from sparse_compile.kernels.runtime.observers import Detail, Log
from sparse_compile.kernels.runtime.timing import Work
from sparse_compile.kernels.spec.reasons import Decoding, DenseStep, Short

SPARSE = {"preset": "sla", "keep": 0.25, "block_size": (64, 64), "min_tokens": 256}
SHORT = [Call("text", False, reason=Short("77 keys")), Call("a", False, reason=Decoding())]


@pytest.fixture
def _a_second_a_head(monkeypatch):
    monkeypatch.setattr(timing, "_probe", lambda probe: probe.pairs / 8192**2)


def sparse(module, density, seconds, heads=1, **kind):
    work = Work(torch.device("cpu"), torch.float32, heads, 8192, 8192, 64, **kind)
    return Call(module, True, density, seconds=seconds, work=work, measured=not math.isnan(density))


@pytest.mark.usefixtures("_a_second_a_head")
def test_calls_count_by_their_size_and_take_what_they_lack_from_their_layer():
    calls = [sparse("a", 0.1, 1.0, heads=6), sparse("a", math.nan, math.nan, heads=6), sparse("b", 0.8, 1.5)]
    gain = Gain.of([*calls, Call("b", False, reason=DenseStep(0)), *SHORT])
    assert (gain.skipped, gain.seconds_saved, gain.dense_seconds) == pytest.approx((11 / 14, 9.5, 14))
    assert (gain.headline, gain.advice) == ("Skipped 79% of attention's work, and saved about 9.5 s of SDPA's 14 s", "")


@pytest.mark.usefixtures("_a_second_a_head")
@pytest.mark.parametrize("seed", range(5))
def test_short_calls_and_the_order_change_nothing(seed):
    draw = random.Random(seed)
    calls = [sparse(draw.choice("abc"), draw.random(), draw.random(), draw.randint(1, 9)) for _ in range(20)]
    mixed = calls + SHORT * draw.randint(1, 50)
    draw.shuffle(mixed)
    assert Gain.of(mixed).headline == Gain.of(calls).headline


@pytest.mark.usefixtures("_a_second_a_head")
@pytest.mark.parametrize(
    ("calls", "words"),
    [
        ([sparse("a", 0.9, 1.25)], ["but added about 250 ms to SDPA's 1.0 s", TOO_DENSE]),
        ([sparse("a", 0.1, 0.95)], ["saved about 50 ms", MOSTLY_PLANNING]),
        ([sparse("a", 0.1, 1.05)], ["added about 50 ms", TOO_SMALL]),
        ([sparse("a", 0.1, 0.1), Call("a", False, reason=DenseStep(0))], ["Skipped 45%", DenseStep.remedy]),
        ([Call("a", False, reason=DenseStep(0)), *SHORT * 2], ["Skipped 0% of attention's work. 0 of 1", "step 0"]),
        (SHORT, ["None of 2 attention calls was long enough", Short.remedy]),
        ([sparse("a", 0.1, math.nan)], ["Skipped 90% of attention's work. 1 of 1"]),
    ],
)
def test_the_line_says_what_to_change_and_gives_no_figure_that_it_lacks(calls, words):
    assert [text for text in words if text not in summary(calls)] == []


class Mixed(torch.nn.Module):
    """Three attentions: over all the tokens, over half of them, and over a few."""

    class Attend(torch.nn.Module):
        def __init__(self, dropout=0.0):
            super().__init__()
            self.dropout = dropout

        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x, dropout_p=self.dropout)

    def __init__(self, dropout=0.0):
        super().__init__()
        self.large, self.small, self.text = self.Attend(dropout), self.Attend(), self.Attend()

    def forward(self, x):
        return self.large(x), self.small(x[:, :, ::2]), self.text(x[:, :, :7])


@pytest.mark.parametrize("way", ["backend", "dynamic", "enable, dropout", "dropout", "enable", "enable and compile"])
def test_attention_that_stays_dense_counts_by_its_size(way, monkeypatch):
    skip_inductor(monkeypatch)
    options = SPARSE | ({} if "dropout" in way else {"exclude": ["large", "text"]})
    model = Mixed(0.5 * ("dropout" in way))
    if way.startswith("enable"):
        sc.enable(model, **options)
        model = model if way in ("enable", "enable, dropout") else torch.compile(model, backend="aot_eager")
    else:
        model = torch.compile(model, backend="sparse_attn", options=options, dynamic=way == "dynamic")
    for tokens in (512, 1024) if way == "dynamic" else (512,):
        with sc.record() as log, torch.no_grad():
            model(torch.randn(1, 2, tokens, 16))
        assert log.gain().skipped == pytest.approx(0.75 / 5)
        assert "1 of 2 long attention calls" in str(log) and ("dropout" if "dropout" in way else "exclude") in str(log)


def test_a_causal_call_that_stays_dense_counts_half():
    x = torch.randn(1, 2, 512, 16)
    with sc.record() as log:
        sc.attention(x, x, x, **SPARSE)
        sc.attention(x, x, x, dropout_p=0.5, is_causal=True, **SPARSE)
    assert log.gain().skipped == pytest.approx(0.75 / 1.5)


def test_explain_gives_the_same_report_as_a_record():
    report = sc.explain(Mixed(), **SPARSE, exclude=["large", "text"])(torch.randn(1, 2, 512, 16))
    assert type(report) is Log and report.gain().skipped == pytest.approx(0.75 / 5)
    assert str(report).startswith("Skipped 15%") and str(report).endswith("1 of 3 rewritten")


@pytest.mark.parametrize("detail", [Detail.DENSITY, Detail.HEADS])
@pytest.mark.parametrize(("kind", "visited"), [("packed", 0.375), ("window", 0.23), ("sdpa", 1)])
def test_a_kernel_that_skips_hidden_blocks_is_timed_on_the_others(kind, visited, detail, monkeypatch):
    monkeypatch.setattr(timing, "_probe", lambda probe: probe.pairs / 2048**2 * (3 if probe.is_masked else 1))
    x, edges = torch.randn(1, 2048, 1, 16), torch.tensor([0, 512, 1024, 2048], dtype=torch.int32)
    window = (torch.arange(2048) - torch.arange(2048)[:, None]).abs() <= 256

    class Model(torch.nn.Module):
        def forward(self, x):
            if kind == "packed":
                return packed(x[0], x[0], x[0], edges, edges, 1024, 1024, 0.0, 0.25, False)
            if kind == "window":
                return batched(x, x, x, 0.0, 0.25, False, 256, 256, 0.0, None, False)
            return F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, window)

    with context.observed_by(log := Log(detail)):
        sc.enable(Model(), **SPARSE)(x)
    assert log.gain().dense_seconds == pytest.approx(3 if kind == "sdpa" else visited, rel=0.15)
    assert " about " in log.gain().headline


def test_every_sparse_call_is_timed_and_sdpa_runs_only_for_the_report(device, monkeypatch):
    tensors, probes = device.put(*clustered(1, 2, 512, 64)), []
    monkeypatch.setattr(timing, "_probe", lambda probe: probes.append(probe) or timing._time_sdpa(probe))
    with context.observed_by(Log()):
        sc.attention(*tensors, **SPARSE)
    with context.observed_by(log := Log.sampling()):
        for _ in range(3):
            sc.attention(*tensors, **SPARSE)
    assert all(call.seconds > 0 and call.work.pairs == 2 * 512**2 for call in log.calls) and not probes
    gain = log.gain()
    assert gain.dense_seconds > 0 and gain.skipped == pytest.approx(0.75)
    spent = sum(call.seconds for call in log.calls) - gain.compile_seconds
    assert gain.seconds_saved == pytest.approx(gain.dense_seconds - spent)


@pytest.mark.parametrize("all_threads", [False, True])
def test_a_records_own_dense_run_is_not_in_the_time(all_threads, monkeypatch):
    now, true_error = [0], measure.true_error
    monkeypatch.setattr(timing.Stopwatch, "_now", lambda _: now.append(now[-1] + 1) or now[-1])
    monkeypatch.setattr(measure, "true_error", lambda *x: now.append(now[-1] + 100) or true_error(*x))
    with sc.record(verify=True, all_threads=all_threads) as log:
        sc.attention(*clustered(1, 1, 512, 16), **SPARSE)
    assert log.calls[0].seconds == 1 and now[-1] > 100


def test_a_call_that_compiles_counts_as_its_layers_others(monkeypatch):
    monkeypatch.setattr(first_call, "prepared", set())
    monkeypatch.setattr(first_call, "prepare", lambda job, *_: first_call.prepared.add(job))
    with sc.record() as log:
        for _ in range(2):
            sc.attention(*clustered(1, 1, 512, 16), **SPARSE)
    assert [call.has_compiled for call in log.calls] == [True, False]
    assert log.gain().dense_seconds - log.gain().seconds_saved == pytest.approx(2 * log.calls[1].seconds)


@pytest.mark.usefixtures("_a_second_a_head")
def test_a_stall_is_left_out_of_the_saving_and_is_named():
    line = summary([sparse("a", 0.1, seconds) for seconds in (0.25, 12.25, 0.25, 0.25)])
    assert "saved about 3.0 s of SDPA's 4.0 s" in line and line.endswith("Compiling kernels took another 12 s")


def test_a_report_that_is_read_inside_an_enabled_model_adds_no_call_and_draws_no_number():
    class Reads(torch.nn.Module):
        def forward(self, *tensors):
            torch.nn.functional.scaled_dot_product_attention(*tensors)
            return log.gain()

    timing._probe.cache_clear()
    tensors = clustered(1, 1, 512, 16)
    state = torch.get_rng_state()
    with sc.record() as log:
        assert sc.enable(Reads(), **SPARSE)(*tensors).dense_seconds > 0
    assert len(log.calls) == 1 and torch.equal(torch.get_rng_state(), state)
