"""What `enable` knows of a denoiser: its pipeline's other models, its prompt, and a layout that a user gives."""

import random
import warnings

import pytest
import torch
import zoo
from models import skip_inductor
from test_pipelines import SPARSE, flux, generate, wan
from token_truth import find_layout
from torch import nn, randn

import sparse_compile as sc
from sparse_compile.integrations.diffusers.denoisers import denoisers_of
from sparse_compile.kernels.runtime.context import Context
from sparse_compile.kernels.spec.layout import Layout, UnusedLayoutWarning
from sparse_compile.kernels.spec.pattern import token_flags
from sparse_compile.kernels.spec.reasons import Conditioning, Decoding
from sparse_compile.options import UnmatchedGlobWarning
from sparse_compile.schedule.layouts.shards import shard_layouts

diffusers = pytest.importorskip("diffusers")

from tiny_transformers import CASES  # noqa: E402


@pytest.fixture
def advised(monkeypatch):
    """The advice that each call of the op gets, with its numbers of queries and keys."""
    advise, found = Context.advise, []

    def watched(context, module, settings, query, key, value):
        found.append((advise(context, module, settings, query, key, value), query.shape[2], key.shape[2]))
        return found[-1][0]

    monkeypatch.setattr(Context, "advise", watched)
    return found


def sparse_modules(pipe, inputs, steps=2):
    return {call.module for call in generate(pipe, inputs, steps)[1] if call.sparse}


@pytest.mark.parametrize("switch", [sc.enable, sc.compile_pipeline])
def test_two_experts_have_their_own_names(switch, monkeypatch):
    skip_inductor(monkeypatch)
    pipe, inputs = wan(two_transformers=True)
    first, second = ([f"{name}.blocks.{i}.attn1" for i in (0, 1)] for name in ("transformer", "transformer_2"))
    choices = [
        ({"exclude": "transformer_2.blocks.0"}, [*first, second[1]]),
        ({"exclude": "blocks.0"}, [first[1], second[1]]),
        ({"include": "transformer.*", "dense_layers": [1]}, first[:1]),
        ({"include": ["transformer_2", first[1]]}, [first[1], *second]),
    ]
    for options, want in choices[: 1 if switch is sc.compile_pipeline else None]:
        with warnings.catch_warnings():
            warnings.simplefilter("error", UnmatchedGlobWarning)
            assert sparse_modules(switch(pipe, dense_steps=0, **SPARSE, **options), inputs, 2) == set(want)
    with pytest.warns(UnmatchedGlobWarning, match=r"mean 'transformer_2\.blocks"):
        sc.enable(pipe, exclude="transformer_2.block.0")


def controlled_flux(count):
    plain, inputs = flux()
    config = {key: x for key, x in plain.transformer.config.items() if key[0] != "_" and key != "out_channels"}
    nets = [diffusers.FluxControlNetModel(**config | {"num_single_layers": 0}).eval() for _ in range(count)]
    blocks = {"down_block_types": ["DownEncoderBlock2D"], "up_block_types": ["UpDecoderBlock2D"]}
    vae = diffusers.AutoencoderKL(
        **blocks,
        block_out_channels=[2],
        latent_channels=2,
        norm_num_groups=1,
        shift_factor=0.0,
        mid_block_add_attention=False,
    )
    pipe = diffusers.FluxControlNetPipeline(
        plain.scheduler, vae, *[None] * 4, plain.transformer, nets if count > 1 else nets[0]
    )
    image = torch.rand(1, 3, 60, 72)
    return pipe, inputs | {
        "control_image": [image] * count if count > 1 else image,
        "height": 60,
        "width": 72,
        "controlnet_conditioning_scale": [1.0] * count if count > 1 else 1.0,
    }


@pytest.mark.parametrize("nets", [["controlnet"], ["controlnet.nets.0", "controlnet.nets.1"]])
def test_controlnets_follow_the_steps_and_keep_their_text(nets, advised):
    pipe, inputs = controlled_flux(len(nets))
    want = generate(pipe, inputs, 2)[0]
    sc.enable(pipe, dense_steps=1, dense_layers=[1], **SPARSE)
    calls = [call for call in generate(pipe, inputs, 3)[1] if call.sparse]
    modules = [f"{name}.transformer_blocks.0.attn" for name in (*nets, "transformer")]
    assert [(call.step, call.module) for call in calls] == [(step, module) for step in (1, 2) for module in modules]
    assert {advice.settings.protect for advice, *_ in advised} == {((0, zoo.TEXT),)}
    found = sparse_modules(sc.enable(pipe, dense_steps=0, exclude="controlnet", **SPARSE), inputs, 1)
    assert {module.partition(".")[0] for module in found} == {"transformer"}
    again, calls = generate(sc.disable(pipe), inputs, 2)
    assert torch.equal(again, want) and not calls


def test_a_denoiser_is_whatever_takes_a_timestep():
    class Timed(nn.Module):
        def forward(self, sample, timestep): ...

    def names(**components):
        return [(x.name, x.is_main) for x in denoisers_of(type("Pipe", (), {"components": components}))]

    assert names(vae=nn.Identity(), decoder=Timed()) == [("decoder", True)]
    unet, others = Timed(), {"brushnet": Timed(), "prior": Timed(), "prior_scheduler": None}
    assert names(**others, unet=unet, alias=unet) == [("unet", True), ("brushnet", False)]


def test_the_layouts_of_controlnets_with_other_arguments():
    cosmos = type("CosmosControlNetModel", (nn.Module,), {"patch_size": (1, 2, 2)})()
    assert find_layout(cosmos, {"latents": randn(1, 4, 3, 8, 12)}) == Layout(72, 0, (3, 4, 6))
    case = CASES["ZImageTransformer2DModel"]()
    net = type("ZImageControlNetModel", (nn.Module,), {})()
    assert find_layout(net, case.inputs) == find_layout(case.model, case.inputs)


@pytest.mark.parametrize(
    "name", ["WanTransformer3DModel", "LTX2VideoTransformer3DModel", "HunyuanDiT2DModel", "CosmosTransformer3DModel"]
)
def test_attention_to_a_prompt_stays_dense_at_any_min_tokens(name, advised):
    case = CASES[name]()
    with torch.no_grad(), sc.record() as log:
        sc.enable(case.model, min_tokens=2, keep=0.5)(**case.inputs)
    tokens = torch.Size(case.grid).numel()
    calls = [call for call in log.calls if not isinstance(call.reason, Decoding)]  # HunyuanDiT pools its prompt
    assert [call.sparse for call in calls] == [queries == keys == tokens for _, queries, keys in advised]
    assert {type(call.reason) for call in calls} == {Conditioning, type(None)}


def test_a_prompt_that_is_longer_than_the_video_is_no_cache():
    model, _, inputs = zoo.wan()
    with torch.no_grad(), sc.record() as log:
        sc.enable(model, **SPARSE)(**inputs | {"encoder_hidden_states": randn(1, 2000, zoo.TEXT_DIM)})
    assert [call.sparse for call in log.calls] == [True, False] * 2


@pytest.mark.parametrize(("tokens", "is_sparse"), [(600, [True, True]), (520, [True, False])])
def test_with_no_layout_a_condition_is_told_by_its_length(tokens, is_sparse):
    class Sound(nn.Module):
        def forward(self, x, timestep, context):
            return [torch.nn.functional.scaled_dot_product_attention(x, keys, keys) for keys in (x, context)]

    with sc.record() as log:
        sc.enable(Sound(), **SPARSE)(randn(1, 600, 8), 0, randn(1, tokens, 8))
    assert [call.sparse for call in log.calls] == is_sparse


def test_a_bare_transformer_finds_its_layout(advised):
    model, _, inputs = zoo.flux()
    with torch.no_grad():
        sc.enable(model, **SPARSE)(**inputs)
    assert {(x.settings.protect, x.hints.grid) for x, *_ in advised} == {(((0, zoo.TEXT),), (1, 30, 36))}


def test_reports_name_the_layout_or_say_that_none_was_found():
    pipe, inputs = flux()
    words = "Layout: grid 1 x 30 x 36 from token 24, exact tokens 0-24"
    assert words in str(
        sc.compare(pipe, dense_steps=0, **SPARSE)(**inputs, num_inference_steps=1, output_type="latent")
    )
    model, _, inputs = zoo.flux()
    found = [
        ({"preset": "vsa"}, words),
        ({"protect": [(0, 5)]}, "exact tokens 0-5"),
        ({"layout": lambda *_: None}, "none was found"),
    ]
    for options, words in found:
        with torch.no_grad(), sc.record() as log:
            sc.enable(model, **SPARSE, **options)(**inputs)
        assert words in str(log)
    with sc.record() as log:
        sc.attention(*randn(3, 1, 1, 512, 8), **SPARSE)
    assert "Layout" not in str(log)


class Own(nn.Module):
    def forward(self, x):
        torch.nn.functional.scaled_dot_product_attention(*[x[:, :, :600]] * 3)  # a call that the layout is not for
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)


@pytest.mark.filterwarnings("error")
def test_a_users_layout_serves_auto_in_their_own_loop(advised):
    model = sc.enable(Own(), layout=lambda *_: [("video", (2, 16, 20)), ("audio", 30)], **SPARSE)
    x, steps = randn(1, 1, 670, 16), sc.Steps(2, dense_steps=1)
    for index in range(2):
        with steps.step(index):
            got = model(x)
    assert advised[-1][0].hints.grid == (2, 16, 20)
    torch.testing.assert_close(got[:, :, 640:], Own()(x)[:, :, 640:])
    assert not torch.allclose(got, Own()(x), atol=1e-3)


@pytest.mark.filterwarnings("ignore::sparse_compile.NothingRewrittenWarning")
@pytest.mark.parametrize(("preset", "words"), [("auto", "the attention has 600 or 670 keys"), ("vsa", "no attention")])
def test_a_layout_that_fits_no_call_is_reported_once(preset, words):
    model = sc.enable(Own(), layout=lambda *_: [("video", (2, 32, 40))], preset=preset, **SPARSE)
    with pytest.warns(UnusedLayoutWarning, match=f"2,560 tokens, and {words}") as caught:
        model(x := randn(1, 1, 670, 16)), model(x)
    assert sum(x.category is UnusedLayoutWarning for x in caught) == 1


def test_the_option_grid_serves_auto_and_one_that_does_not_fit_is_reported():
    x, options = randn(1, 1, 670, 16), {"grid": (2, 16, 20), "grid_start": 30, **SPARSE}
    with sc.record() as log:
        got = sc.attention(x, x, x, **options)
    assert log.calls[0].layout == Layout(670, 30, (2, 16, 20))
    by_layout = sc.enable(Own(), layout=lambda *_: [("reference", 30), ("video", (2, 16, 20))], **SPARSE)
    with pytest.warns(UnusedLayoutWarning, match="ends at token 670, and this attention has 600"):
        assert torch.equal(got, by_layout(x)) and torch.equal(got, sc.enable(Own(), **options)(x))


@pytest.mark.parametrize("seed", range(30))
def test_every_shard_has_its_text_protected(seed):
    pick = random.Random(seed)
    ring, ulysses, is_apart, text, rest = *pick.choices([1, 2, 3], k=2), seed % 2, pick.randint(9, 30), 200 + seed
    start = pick.choice([0, rest] if is_apart else range(rest))
    whole = Layout(text + rest, 0, None, ((start, start + text),))
    is_text = token_flags(whole.protect, whole.tokens, "cpu")[0, 0]
    parts = is_text.tensor_split([start or text] if is_apart else [])
    ranks = [torch.cat(own) for own in zip(*(part.tensor_split(ring * ulysses) for part in parts))]
    layouts = shard_layouts(whole, ring, ulysses, is_apart)
    for shard in (torch.cat(ranks[first : first + ulysses]) for first in range(0, len(ranks), ulysses)):
        protected = token_flags(layouts[len(shard)].protect, len(shard), "cpu")[0, 0]
        assert protected[shard].all() and protected.sum() <= text and (ring > 1 or torch.equal(protected, shard))
