"""Tiny real diffusers pipelines, and sampling loops of one's own."""

import pytest
import torch
import zoo
from models import skip_inductor
from reference import assert_close, attention, clustered, head_errors

import sparse_compile as sc
from sparse_compile.eager.modules import layer_of
from sparse_compile.kernels.methods import decode
from sparse_compile.kernels.planning.reference import PLANNER
from sparse_compile.schedule.steps import NoReuseWarning

SPARSE = {"min_tokens": 512, "keep": 0.4}


@pytest.fixture(autouse=True)
def _without_inductor(monkeypatch, request):
    if "inductor" not in request.node.name:
        skip_inductor(monkeypatch)


def wan(two_transformers=False):
    from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline

    vae = AutoencoderKLWan(base_dim=3, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    second = {"transformer_2": zoo.wan()[0], "boundary_ratio": 0.6} if two_transformers else {}
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipe = WanPipeline(
        tokenizer=None, text_encoder=None, vae=vae, scheduler=scheduler, transformer=zoo.wan()[0], **second
    )
    texts = torch.randn(2, 1, zoo.TEXT, zoo.TEXT_DIM)
    return pipe, dict(prompt_embeds=texts[0], negative_prompt_embeds=texts[1], num_frames=17, height=192, width=288)


def hunyuan():
    from diffusers import FlowMatchEulerDiscreteScheduler, HunyuanVideoPipeline

    model, _, inputs = zoo.hunyuan_video()
    pipe = HunyuanVideoPipeline(None, None, model, None, FlowMatchEulerDiscreteScheduler(), None, None)
    return pipe, dict(
        prompt_embeds=inputs["encoder_hidden_states"], pooled_prompt_embeds=inputs["pooled_projections"],
        prompt_attention_mask=inputs["encoder_attention_mask"], num_frames=17, height=192, width=288,
    )  # fmt: skip


def flux():
    from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline

    model, _, inputs = zoo.flux()
    pipe = FluxPipeline(FlowMatchEulerDiscreteScheduler(), None, None, None, None, None, model)
    texts = dict(prompt_embeds=inputs["encoder_hidden_states"], pooled_prompt_embeds=inputs["pooled_projections"])
    return pipe, dict(texts, height=480, width=576)


def h3():
    """The denoising blocks of its modular pipeline, which has no other kind, with a keyframe at each end."""
    from diffusers import MiniMaxH3Scheduler, MiniMaxH3Transformer3DModel
    from diffusers.modular_pipelines.minimax_h3.modular_blocks_minimax_h3 import MiniMaxH3FL2VACoreDenoiseStep

    model = MiniMaxH3Transformer3DModel(**zoo.H3 | {"in_channels": 24}, audio_in_channels=32).eval()
    pipe = MiniMaxH3FL2VACoreDenoiseStep().init_pipeline()
    pipe.update_components(transformer=model, scheduler=MiniMaxH3Scheduler(), audio_scheduler=MiniMaxH3Scheduler(3.0))
    return pipe, dict(
        prompt_embeds=torch.randn(1, zoo.TEXT, zoo.TEXT_DIM), text_token_tags=torch.ones(zoo.TEXT, dtype=torch.long),
        keyframe_anchors=("first", "last"), condition_latents=list(torch.randn(2, 1, 24, 1, 8, 12)),
        height=128, width=192,
    )  # fmt: skip


def generate(pipe, inputs, steps=4, **more):
    pipe.set_progress_bar_config(disable=True)
    inputs = inputs | more | {"generator": torch.Generator().manual_seed(0)}
    with sc.record() as log:
        if hasattr(pipe, "blocks"):  # H3's scheduler counts the end of the last step too
            out = pipe(**inputs, num_inference_steps=steps + 1, output="latents")
        else:
            out = pipe(**inputs, num_inference_steps=steps, output_type="latent")[0]
    return out, [call for call in log.calls if not call.is_short]


@pytest.mark.parametrize("build", [wan, hunyuan, flux, h3])
def test_equals_the_pipeline_with_every_block_kept_and_can_be_undone(build):
    pipe, inputs = build()
    want, _ = generate(pipe, inputs, 2)
    assert sc.compile_pipeline(pipe, keep=1.0, min_tokens=512) is pipe
    got, calls = generate(pipe, inputs, 2)
    assert [call.sparse for call in calls] == [False] * (len(calls) // 2) + [True] * (len(calls) // 2) and calls
    assert_close(got, want)
    again, calls = generate(sc.restore_pipeline(pipe), inputs, 2)
    assert torch.equal(again, want) and not calls


def test_both_transformers_and_the_dense_steps_and_layers():
    pipe, inputs = wan(two_transformers=True)
    sc.compile_pipeline(pipe, 0.4, dense_last_steps=1, dense_layers=[-1], **SPARSE)
    _, calls = generate(pipe, inputs, 5)
    dense, mixed = [False] * 4, [True, False] * 2  # two branches of two blocks
    assert [call.sparse for call in calls] == dense * 2 + mixed * 2 + dense
    assert [call.module for call in calls[:2]] == ["transformer.blocks.0.attn1", "transformer.blocks.1.attn1"]
    sc.compile_pipeline(pipe, 0, exclude="blocks.0", **SPARSE)
    assert [call.sparse for call in generate(pipe, inputs, 2)[1]] == [False, True] * 4


@pytest.mark.parametrize("preset", ["auto", "h3"])
def test_one_seed_gives_one_video_even_after_an_interruption(preset):
    pipe, inputs = wan()
    (sc.compile_pipeline if preset == "auto" else sc.enable)(pipe, dense_steps=0, preset=preset, **SPARSE)
    first, _ = generate(pipe, inputs, 3)

    def interrupt(pipe, step, timestep, tensors):
        raise KeyboardInterrupt

    with torch.compiler.set_stance("fail_on_recompile"):
        with pytest.raises(KeyboardInterrupt):
            generate(pipe, inputs | {"prompt_embeds": -inputs["prompt_embeds"]}, 3, callback_on_step_end=interrupt)
        assert torch.equal(generate(pipe, inputs, 3)[0], first)


@pytest.mark.parametrize(
    ("options", "target"),
    [({}, 0.18), ({"target_error": 0.05}, 0.05), ({"keep": 0.5}, None), ({"preset": "sla"}, None)],
)
def test_a_pipeline_has_a_default_target_of_its_own(options, target):
    pipe = sc.enable(wan()[0], **options)
    assert decode(layer_of(pipe.transformer).settings).target_error == target
    assert decode(layer_of(sc.enable(sc.disable(pipe).transformer)).settings).target_error == 0.05


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(None) or function(*args))
    return calls


def test_the_branches_share_an_order_that_lasts_for_some_steps(monkeypatch):
    orders = count_calls(monkeypatch, PLANNER, "content_order")
    pipe, inputs = wan()
    generate(sc.enable(pipe, **SPARSE), inputs, 6)
    assert len(orders) == 2 * 2 * zoo.HEADS  # two layers, at steps 1 and 5


@pytest.mark.parametrize(("build", "preset", "way"), [(wan, "vsa", sc.compile_pipeline), (hunyuan, "veda", sc.enable)])
def test_the_grid_is_found(build, preset, way):
    pipe, inputs = build()
    way(pipe, dense_steps=0, preset=preset, **SPARSE)
    for size in ({}, {"height": 160}):
        calls = [call for call in generate(pipe, inputs | size, 1)[1] if "attn2" not in call.module]
        assert sum(call.sparse and call.density < 0.85 for call in calls) >= 2


@pytest.mark.parametrize("preset", ["h3", "vsa"])
def test_h3s_grid_and_spans_are_found(preset):
    """Its sequence is 24 text tokens, two keyframes of 4 x 6, 414 audio tokens, then 37 frames."""
    pipe, inputs = h3()
    by_hand = {"protect": [(0, 24), (72, 486)]}
    if preset == "h3":
        by_hand |= {"references": [(24, 72)], "sticky_from": 486}
    else:
        by_hand |= {"grid": (37, 4, 6), "grid_start": 486}
    found, given, other = (
        generate(sc.enable(pipe, dense_steps=0, preset=preset, **SPARSE, **options), inputs, 2)[0]
        for options in ({}, by_hand, {"protect": [(0, 600)]})
    )
    assert torch.equal(found, given) and not torch.equal(found, other)


def test_a_unet_that_starts_part_of_the_way_in_keeps_its_last_step_dense():
    from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionImg2ImgPipeline, UNet2DConditionModel

    blocks = dict(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], block_out_channels=[32])
    unet = UNet2DConditionModel(32, **blocks, layers_per_block=1, cross_attention_dim=16, attention_head_dim=1)
    vae, scheduler = AutoencoderKL(block_out_channels=[32]), DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = StableDiffusionImg2ImgPipeline(vae, None, None, unet, scheduler, None, None, requires_safety_checker=False)
    inputs = dict(prompt_embeds=torch.randn(1, 8, 16), image=torch.rand(1, 3, 32, 32), guidance_scale=1, strength=0.5)
    _, calls = generate(sc.enable(pipe, dense_last_steps=1, **SPARSE), inputs, 8)
    assert [call.sparse for call in calls if "attn1" in call.module] == [False, True, True, False]


def test_modules_keep_their_paths_under_group_offload():
    pipe, inputs = wan()
    pipe.transformer.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)
    _, calls = generate(sc.compile_pipeline(pipe, 0, exclude="blocks.0.attn1", **SPARSE), inputs, 1)
    assert [(call.module, call.sparse) for call in calls[:2]] == [("blocks.0.attn1", False), ("blocks.1.attn1", True)]


def test_a_transformer_that_is_already_wrapped_is_refused():
    pipe, _ = wan()
    pipe.transformer = torch.compile(pipe.transformer)
    with pytest.raises(ValueError, match="_orig_mod"):
        sc.compile_pipeline(pipe)


@torch.no_grad()
def test_the_transformer_runs_on_its_own_and_says_once_that_it_reuses_nothing():
    (pipe, _), (_, _, inputs) = wan(), zoo.wan()
    sc.compile_pipeline(pipe, **SPARSE)
    with pytest.warns(NoReuseWarning) as caught, sc.record() as log:
        want = pipe.transformer(**inputs)[0]
        pipe.transformer(**inputs | {"hidden_states": inputs["hidden_states"].flip(2)})
        pipe.scheduler = None
        assert torch.equal(pipe.transformer(**inputs)[0], want)
    assert [found.category for found in caught].count(NoReuseWarning) == 1
    assert [call.sparse for call in log.calls if not call.is_short] == [True] * 6


@pytest.mark.parametrize("offload", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
@pytest.mark.parametrize("way", [sc.compile_pipeline, sc.enable])
def test_offload_and_lora(device, offload, way):
    from peft import LoraConfig

    if device.device == "cpu" and "sequential" in offload:
        pytest.skip("accelerate fails to offload layer by layer from the CPU to itself")

    def run(compile_pipeline):
        torch.manual_seed(0)
        pipe, inputs = flux()
        compile_pipeline(pipe.to(dtype=device.dtype))
        pipe.transformer.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False))
        getattr(pipe, offload)(device=device.device)
        return generate(pipe, {k: device.put(x) if torch.is_tensor(x) else x for k, x in inputs.items()}, 2)

    got, calls = run(lambda pipe: way(pipe, dense_steps=0, keep=1.0, min_tokens=512))
    assert sum(call.sparse for call in calls) == 4
    assert_close(got, run(lambda pipe: pipe)[0], 3e-2 if got.is_cuda else 1e-4)


def test_a_pipeline_with_nothing_to_rewrite_warns_once(recwarn):
    pipe, inputs = wan()
    for min_tokens, warnings in ((512, 0), (5000, 1)):
        generate(sc.compile_pipeline(pipe, min_tokens=min_tokens), inputs | {"guidance_scale": 1.0}, 2)
        assert sum("rewrote nothing" in str(found.message) for found in recwarn) == warnings


@pytest.mark.slow
def test_through_inductor():
    pipe, inputs = wan()
    want, _ = generate(pipe, inputs, 2)
    got, calls = generate(sc.compile_pipeline(pipe, keep=1.0, min_tokens=512), inputs, 2)
    assert sum(call.sparse for call in calls) == 4
    assert_close(got, want, 1e-4)


@pytest.mark.parametrize(
    "options",
    [{"dense_steps": -1}, {"dense_steps": 1.5}, {"dense_layers": [2]}, {"mode": "reduce-overhead"}, {"kep": 1}],
    ids=str,
)
def test_bad_arguments_leave_the_pipeline_untouched(options):
    pipe, _ = wan()
    with pytest.raises(ValueError, match=repr(*options)):
        sc.compile_pipeline(pipe, **options)
    assert all(module._compiled_call_impl is None for module in pipe.transformer.modules())


def test_own_loop_holds_the_target_while_the_tokens_drift(device):
    layers = [[device.put(*clustered(1, 1, 2048, 64, clusters=count)) for _ in "ab"] for count in (4, 24)]
    steps, densities = sc.Steps(7), []
    for index in range(7):
        angle = torch.tensor(index / 24)
        with steps.step(index), sc.record() as log:
            for start, end in layers:
                q, k, v = (angle.cos() * a + angle.sin() * b for a, b in zip(start, end))
                assert head_errors(sc.attention(q, k, v, min_tokens=0), attention(q, k, v)).max() < 0.075
        densities += [call.density for call in log.calls]
    assert densities[:2] == [1, 1] and max(densities[2:]) < 0.9


def test_own_loop_carries_h3s_history_by_branch_and_repeats_a_step():
    steps, histories, options = sc.Steps(3, dense_steps=0), {}, {"keep": 0.4, "min_tokens": 0}
    q, k, v = torch.randn(3, 2, 1, 2, 2048, 32)
    for index in range(3):
        q = q + 0.2 * torch.randn_like(q)
        for branch in range(2):
            tensors = q[branch], k[branch], v[branch]
            want, histories[branch] = sc.h3_attention(*tensors, histories.get(branch), **options)
            for _ in range(1 if index == 2 else 2):
                with steps.step(index, branch):
                    assert_close(sc.attention(*tensors, preset="h3", **options), want)
    assert not torch.equal(want, sc.h3_attention(*tensors, **options)[0])
