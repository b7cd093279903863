"""`sc.tune` on pipelines, modules and functions."""

import math
import warnings

import pytest
import torch
from models import skip_inductor
from reference import clustered, error
from reports.test_compare import Attend, Outer, pipeline

import sparse_compile as sc
from sparse_compile.eager.modules import layer_of
from sparse_compile.reports.subjects import Pipeline
from sparse_compile.reports.trial import Trial

pytestmark = pytest.mark.filterwarnings("ignore:.*Sparsity gains nothing at this goal")  # these sizes are tiny


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr("sparse_compile.reports.trial.FEWEST_RUNS", 1)
    monkeypatch.setattr("sparse_compile.reports.trial.MOST_RUNS", 1)
    skip_inductor(monkeypatch)


def by_hand(q, k, v):
    return (q @ k.mT / q.shape[3] ** 0.5).softmax(-1) @ v


class ByHand(torch.nn.Module):
    def forward(self, *tensors):
        return by_hand(*tensors)


def test_a_pipelines_worst_video_meets_the_goal_under_the_saved_profile(tmp_path, capsys):
    def worst_psnr(**options):
        lost = (sc.enable(pipe, **options)(["a", "b"], **inputs).frames - dense).square()
        sc.disable(pipe)
        return 10 * math.log10((dense.max() - dense.min()) ** 2 / lost.flatten(1).mean(1).max())

    (pipe, inputs), generations, texts = pipeline(), [], torch.randn(2, 4, 8)
    pipe.encode_prompt = lambda **_: generations.append(None) or (texts, None)
    inputs |= {"num_inference_steps": 3, "output_type": "latent", "latents": torch.randn(2, 4, 2, 32, 32)}
    dense, options = pipe(["a", "b"], **inputs).frames, {"preset": "sla", "block_size": [64, 64], "min_tokens": 256}
    goal = worst_psnr(keep=0.5, dense_steps=0, **options) - 3.1  # the margin for two videos is 3 dB

    generations.clear()
    profile = sc.tune(pipe, psnr=goal, **options)(["a", "b"], **inputs)
    assert 3 <= len(generations) <= 8 and "8/8" in capsys.readouterr().err and layer_of(pipe.transformer) is None
    assert (profile.model, profile.tokens, profile.steps) == ("WanTransformer3DModel", [512], 3)
    assert set(profile.options) == {"keep", "dense_steps", *options} and profile.skipped >= 0.45
    assert str(profile).startswith("Skipped ") and f"latent PSNR {goal:.1f} dB" in str(profile)
    profile.save(tmp_path / "wan.json")
    assert goal + 3 <= worst_psnr(profile=tmp_path / "wan.json") == pytest.approx(profile.reached, abs=0.01)


@pytest.mark.parametrize(
    ("contrasts", "output_type", "margin"),
    [([0.3], "pt", 4), ([0.09], "pt", 10), ([0.0], "pt", 12), ([0.09, 0.3], "pt", 3), ([0.01], "latent", 4)],
)
def test_flat_pictures_get_a_wider_margin(contrasts, output_type, margin):
    stripes = torch.tensor([-1.0, 1.0]).repeat(2, 3, 8, 4)
    videos = torch.stack([0.5 + contrast * stripes for contrast in contrasts])
    subject = Pipeline(pipeline()[0], (), {"output_type": output_type})
    assert subject.margin(len(videos), (videos,)) == pytest.approx(margin, abs=0.05)


@pytest.mark.parametrize("model", [Outer(Attend()), ByHand(), by_hand], ids=["enabled", "by hand", "a function"])
def test_a_models_worst_sample_meets_the_goal_under_the_backend(model):
    tensors = clustered(2, 1, 512, 16)
    profile = sc.tune(model, error=0.05, min_tokens=0)(*tensors)
    got = torch.compile(model, backend="sparse_attn", options=profile.options)(*tensors)
    worst = max(map(error, got, by_hand(*tensors)))
    assert profile.skipped > 0.1 and 0 < worst < 0.05 and profile.reached == pytest.approx(worst, rel=0.01)


def test_a_preset_is_tuned_by_its_keep_and_a_given_precision_stays():
    tensors, options = clustered(1, 1, 1024, 16), {"preset": "sla", "block_size": (64, 64), "min_tokens": 0}
    tight, loose = (sc.tune(Attend(), error=x, precision="int8", **options)(*tensors) for x in (0.2, 0.6))
    assert tight.options["keep"] > loose.options["keep"] and loose.options["precision"] == "int8"
    assert error(sc.attention(*tensors, **tight.options), Attend()(*tensors)) < 0.2


@pytest.mark.parametrize(
    ("options", "words"),
    [({"error": 1e-12, "min_tokens": 0}, "above what two dense kernels agree to"), ({"error": 0.1}, "min_tokens")],
)
def test_what_cannot_be_had_is_said_and_leaves_attention_dense(options, words):
    model, tensors = Outer(Attend()), clustered(1, 1, 512, 16)
    with pytest.warns(sc.ProfileWarning, match=words):
        profile = sc.tune(model, **options)(*tensors)
    with pytest.warns(UserWarning) as heard:
        assert torch.equal(sc.enable(model, profile=profile)(*tensors), Attend()(*tensors))
    assert words in str(profile) and words in str(heard[0].message)


@pytest.mark.parametrize(("sparse_seconds", "gains"), [(1.0, True), (3.0, False)])
def test_it_says_when_sparsity_gains_nothing(sparse_seconds, gains, monkeypatch):
    monkeypatch.setattr(Trial, "timed", lambda _, model: (sparse_seconds if layer_of(model) else 2.0, None))
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        profile = sc.tune(Attend(), error=0.1, min_tokens=0)(*clustered(1, 1, 512, 16))
    assert ["gains nothing" in str(x.message) for x in heard] == [True] * (not gains)
    assert profile.speedup == 2 / sparse_seconds


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "one goal"),
        ({"psnr": 30}, "'error' for a module"),
        ({"error": "0.1"}, "must be a number"),
        ({"error": math.nan}, "must be a number"),
        ({"error": 0.1, "keep": 0.5}, "chooses 'keep'"),
        ({"error": 0.1, "min_token": 5}, "unknown option"),
        ({"error": 0.1, "dense_steps": 1}, "needs a pipeline"),
    ],
)
def test_bad_arguments_fail_before_anything_runs(arguments, words):
    with pytest.raises(ValueError, match=words):
        sc.tune(Attend(), **arguments)


def test_a_model_that_no_profile_reaches_is_refused():
    with pytest.raises(ValueError, match="of its own"):
        sc.tune(Outer(lambda *x: sc.attention(*x, min_tokens=0)), error=0.1)(*clustered(1, 1, 512, 16))


@pytest.mark.filterwarnings("ignore::sparse_compile.ProfileWarning")
def test_a_profile_that_left_attention_dense_can_be_tuned_again():
    tensors = clustered(1, 1, 512, 16)
    dense = sc.tune(Attend(), error=1e-12, min_tokens=0)(*tensors)
    again = sc.tune(Attend(), error=0.2, profile=dense)(*tensors)
    assert dense.options["exclude"] == ["*"] and again.skipped > 0 and again.options["min_tokens"] == 0
