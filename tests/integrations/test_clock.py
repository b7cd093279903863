"""Following every kind of diffusers loop. `enable` and `compile_pipeline` share the clock, and `enable` is quicker."""

import contextlib
import copy
import functools
import gc
import logging
import threading
import types
import warnings
import weakref

import pytest
import torch
from models import skip_inductor
from torch.utils.checkpoint import checkpoint

import sparse_compile as sc
from sparse_compile.idle import NothingRewrittenWarning
from sparse_compile.integrations.diffusers.timesteps import read_loop
from sparse_compile.kernels.runtime import context
from sparse_compile.schedule.sigmas import strictness

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings(
    "error::sparse_compile.schedule.steps.NoReuseWarning", "ignore::DeprecationWarning"
)

WAN = dict(num_attention_heads=1, attention_head_dim=16, in_channels=16, out_channels=16, text_dim=8, freq_dim=8)
WAN |= dict(ffn_dim=8, rope_max_seq_len=32, num_layers=1)
SPARSE = {"min_tokens": 100, "keep": 0.3, "block_size": (64, 64)}
TEXT = torch.linspace(-1, 1, 32).view(1, 4, 8)


def unipc(**config):
    return diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, **config)


def pipeline(kind="WanPipeline", model="WanTransformer3DModel", scheduler=None, parts=(), **config):
    vae = diffusers.AutoencoderKLWan(base_dim=2, z_dim=16, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    parts = dict(parts, transformer=getattr(diffusers, model)(**WAN | config).eval(), scheduler=scheduler or unipc())
    return getattr(diffusers, kind)(tokenizer=None, text_encoder=None, vae=vae, **parts)


def generate(pipe, total, seed=0, **more):
    pipe.set_progress_bar_config(disable=True)
    given = dict(
        prompt=None,
        prompt_embeds=TEXT,
        negative_prompt_embeds=-TEXT,
        guidance_scale=1.0,
        num_frames=9,
        height=160,
        width=192,
    )
    given = {key: x for key, x in (given | more).items() if x is not ...}
    with sc.record() as log:
        out = pipe(
            **given, num_inference_steps=total, generator=torch.Generator().manual_seed(seed), output_type="latent"
        )
    return out[0], [call for call in log.calls if not (call.reason or "").startswith("short")]


def pattern(*args, **more):
    return "".join("s" if call.sparse else "D" for call in generate(*args, **more)[1])


@pytest.fixture
def advice(monkeypatch):
    """All that the schedule gives."""
    found, advise = [], sc.schedule.steps.Run.advise
    monkeypatch.setattr(sc.schedule.steps.Run, "advise", lambda *args: found.append(advise(*args)) or found[-1])
    return found


def test_two_experts_share_no_state_and_the_steps_aim_by_their_sigmas(advice):
    second = {"transformer_2": diffusers.WanTransformer3DModel(**WAN).eval(), "boundary_ratio": 0.6}
    pipe = sc.enable(pipeline(parts=second), dense_steps=0, **SPARSE)
    generate(pipe, 4, guidance_scale=2.0)
    places = [(id(found.slot.store), found.slot.layer) for found in advice]
    assert [places.index(place) for place in places] == [0] * 4 + [4] * 4
    assert [(found.slot.step, *found.slot.branches) for found in advice] == [(i // 2, i % 2) for i in range(8)]
    aims = [found.hints.strictness for found in advice[::2]]
    assert aims == strictness(pipe.scheduler.sigmas.tolist()) and aims[0] < 0.75 and max(aims) == 1
    assert {found.hints.grid for found in advice} == {(3, 10, 12)}


def test_the_last_layer_is_not_a_control_branchs():
    pipe = pipeline("WanVACEPipeline", "WanVACETransformer3DModel", num_layers=2, vace_layers=[0], vace_in_channels=96)
    calls = generate(
        sc.enable(pipe, dense_steps=0, dense_layers=[-1], **SPARSE), 1, num_frames=5, height=128, width=128
    )[1]
    assert {x.module: x.sparse for x in calls} == {
        "vace_blocks.0.attn1": True,
        "blocks.0.attn1": True,
        "blocks.1.attn1": False,
    }


@pytest.mark.parametrize("scheduler", [unipc, diffusers.DDIMScheduler])
@pytest.mark.parametrize("strength", [0.25, 0.3])
def test_video_to_video(scheduler, strength):
    pipe = sc.enable(
        pipeline("WanVideoToVideoPipeline", scheduler=scheduler()), dense_steps=0.2, dense_last_steps=1, **SPARSE
    )
    found = pattern(pipe, 20, num_frames=..., latents=torch.randn(1, 16, 2, 16, 16), strength=strength)
    assert found == ("DsssD" if strength == 0.25 else "DDsssD")


@pytest.mark.parametrize(
    ("more", "want"),
    [({"num_frames": 13, "overlap_history": 5}, "DssD" * 2), ({"ar_step": 1}, "DssssD")],
    ids=["segments", "frames that lag"],
)
def test_diffusion_forcing(more, want):
    pipe = pipeline("SkyReelsV2DiffusionForcingPipeline", "SkyReelsV2Transformer3DModel")
    sc.enable(pipe, dense_last_steps=1, **SPARSE)
    assert [pattern(pipe, 4, base_num_frames=9, height=128, width=128, **more) for _ in "ab"] == [want] * 2


@pytest.mark.parametrize(
    ("scheduler", "want"),
    [
        ("KDPM2Discrete", "DDssssD"),
        ("HeunDiscrete", "DssssDD"),
        ("FlowMatchHeunDiscrete", "DssssDD"),
        ("EulerDiscrete", "DssD"),
    ],
)
def test_samplers(scheduler, want, advice):
    pipe = sc.enable(pipeline(scheduler=getattr(diffusers, f"{scheduler}Scheduler")()), dense_last_steps=1, **SPARSE)
    assert pattern(pipe, 4, guidance_scale=2.0, height=96) == "".join(2 * turn for turn in want)
    assert min(found.hints.strictness for found in advice) < 1


def test_timesteps_that_round_to_one_value():
    sizes = dict(joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 6, 6), attention_head_dim=16)
    model = diffusers.FluxTransformer2DModel(
        num_attention_heads=1, in_channels=8, num_layers=1, num_single_layers=0, **sizes
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=400.0)
    pipe = sc.enable(
        diffusers.FluxPipeline(scheduler, None, None, None, None, None, model.bfloat16()), dense_last_steps=2, **SPARSE
    )
    texts = dict(prompt_embeds=TEXT.bfloat16(), pooled_prompt_embeds=TEXT[:, 0].bfloat16(), negative_prompt_embeds=...)
    assert pattern(pipe, 6, num_frames=..., **texts) == "DsssDD" and len(scheduler.timesteps.bfloat16().unique()) < 5


@pytest.mark.parametrize("cache", ["FirstBlockCache", "MagCache"])
def test_a_step_cache_that_skips_blocks(cache, advice):
    pipe = pipeline(num_layers=2)
    magnitudes = dict(mag_ratios=torch.ones(4), num_inference_steps=4, max_skip_steps=1) if cache == "MagCache" else {}
    sc.enable(pipe, dense_steps=0, **SPARSE)
    pipe.transformer.enable_cache(getattr(diffusers, f"{cache}Config")(threshold=1e9, **magnitudes))
    calls = generate(pipe, 4)[1]
    layers = {(found.module, found.slot.layer) for found in advice}
    assert sorted(path for path, _ in layers) == ["blocks.0.attn1", "blocks.1.attn1"] and len(calls) < 8
    pipe.transformer.disable_cache()
    assert pattern(pipe, 2) == "ssss"


def test_requests_with_their_own_schedulers_run_side_by_side():
    pipe = sc.enable(pipeline(), dense_last_steps=1, **SPARSE)
    want, turns, got = [generate(pipe, 4 + seed, seed)[0] for seed in range(2)], threading.Barrier(2), {}
    shallow = copy.copy(pipe)
    shallow.scheduler = copy.deepcopy(pipe.scheduler)
    own = diffusers.WanPipeline(**pipe.components | {"scheduler": unipc()})

    def serve(seed, pipe):
        def in_step(pipe, step, timestep, tensors):
            return {"waited": step < 3 and turns.wait(60)}

        got[seed] = generate(pipe, 4 + seed, seed, callback_on_step_end=in_step)[0]

    threads = [threading.Thread(target=serve, args=request) for request in enumerate((shallow, own))]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert torch.equal(got[0], want[0]) and torch.equal(got[1], want[1]) and pattern(own, 4) == "DssD"


@torch.no_grad()
def test_a_loop_of_ones_own_around_the_pipelines_parts():
    pipe, x = sc.enable(pipeline(), dense_last_steps=1, **SPARSE), torch.randn(1, 16, 2, 16, 16)
    pipe.scheduler.set_timesteps(3)
    with sc.record() as log:
        for t in pipe.scheduler.timesteps:
            x = pipe.scheduler.step(pipe.transformer(x, t[None], TEXT)[0], t, x)[0]
        with sc.Steps(9, dense_steps=0).step(7):
            pipe.transformer(x, t[None], TEXT)
    assert [(call.step, call.sparse) for call in log.calls[::2]] == [(0, False), (1, True), (2, False), (7, True)]
    assert context.current().step is None


class Distilled(diffusers.DiffusionPipeline):
    """It visits levels of its own, once for each chunk of a video."""

    def __init__(self, transformer, scheduler):
        self.register_modules(transformer=transformer, scheduler=scheduler)

    @torch.no_grad()
    def __call__(self, chunks=1, steps=None, sizes=(16, 16, 16)):
        with sc.record() as log:
            for index, level in list(enumerate((1000, 757, 522))) * chunks:
                with steps.step(index) if steps else contextlib.nullcontext():
                    self.transformer(torch.randn(1, 16, 2, sizes[index], 16), torch.tensor([level]), TEXT)
        return "".join("s" if call.sparse else "D" for call in log.calls[::2])


@pytest.mark.parametrize("scheduler", ["none", "as trained", "left over"])
def test_a_pipeline_that_picks_its_own_timesteps(scheduler):
    pipe = Distilled(
        pipeline().transformer, None if scheduler == "none" else diffusers.FlowMatchEulerDiscreteScheduler()
    )
    if scheduler == "left over":
        pipe.scheduler.set_timesteps(50)
    sc.enable(pipe, **SPARSE)
    assert [pipe(), pipe(), pipe(chunks=2)] == ["Dss", "Dss", "DssDss"]
    assert pipe(steps=sc.Steps(3, dense_steps=0, dense_last_steps=1)) == "ssD"


def test_a_share_of_steps_that_nothing_counts_is_a_warning():
    pipe = sc.enable(Distilled(pipeline().transformer, None), dense_steps=0.5, **SPARSE)
    with pytest.warns(UserWarning, match="picks its own timesteps"):
        assert pipe() == "Dss"


def test_all_dense_is_said_only_when_it_is_true():
    pipe = Distilled(pipeline().transformer, None)
    with warnings.catch_warnings():
        warnings.simplefilter("error", NothingRewrittenWarning)
        assert sc.enable(pipe, **SPARSE)(sizes=(4, 4, 16)) == "DDs"
    with pytest.warns(NothingRewrittenWarning, match="32 queries are fewer"):
        sc.enable(pipe, **SPARSE)(sizes=(4, 4, 4))
    with pytest.warns(NothingRewrittenWarning, match="every step.*'dense_steps'"):
        assert pattern(sc.enable(pipeline(), **SPARSE), 1) == "D"
    with pytest.warns(NothingRewrittenWarning, match="every step"):
        assert sc.enable(pipe, dense_steps=3, **SPARSE)() == "DDD"


@pytest.mark.parametrize("way", [sc.enable, sc.compile_pipeline])
def test_the_model_keeps_no_pipeline_alive(way, monkeypatch):
    skip_inductor(monkeypatch)
    pipe = way(pipeline(), **SPARSE)
    generate(pipe, 2)
    model, parts = pipe.transformer, [weakref.ref(x) for x in (pipe, pipe.vae, pipe.scheduler)]
    del pipe
    gc.collect()
    assert [part() for part in parts] == [None] * 3 and vars(model)["_sparse_attn"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_model_keeps_its_step(reentrant):
    def gradient(call):
        pipe.scheduler.set_timesteps(3)
        x = first = start.clone().requires_grad_()
        for t in pipe.scheduler.timesteps:
            x = pipe.scheduler.step(call(lambda x, t=t: pipe.transformer(x, t[None], TEXT)[0], x), t, x)[0]
        x.square().sum().backward()
        return first.grad

    pipe, start = sc.enable(pipeline(), **SPARSE), torch.randn(1, 16, 2, 16, 16)
    want = gradient(lambda run, x: run(x))
    torch.testing.assert_close(gradient(functools.partial(checkpoint, use_reentrant=reentrant)), want)


def test_one_line_for_each_generation(caplog):
    pipe = sc.enable(pipeline(scheduler=diffusers.KDPM2DiscreteScheduler()), **SPARSE, exclude="*.attn2")
    with caplog.at_level(logging.INFO, "sparse_compile"):
        for _ in range(2):
            generate(pipe, 2, guidance_scale=2.0)
    assert len(caplog.messages) == 2 and all("2 of 6 long attention calls" in line for line in caplog.messages)


@pytest.mark.parametrize("is_first", [True, False], ids=["enabled first", "enabled last"])
def test_offloading_fp8_storage_and_lora(is_first):
    from peft import LoraConfig

    def run(enable):
        torch.manual_seed(0)
        pipe = pipeline(num_layers=2)
        model = (enable(pipe) if is_first else pipe).transformer
        model.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
        model.enable_layerwise_casting(
            torch.float8_e4m3fn, torch.float32, skip_modules_pattern=["lora", "norm", "embed"]
        )
        model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
        return generate(pipe if is_first else enable(pipe), 1)

    got, calls = run(lambda pipe: sc.enable(pipe, dense_steps=0, min_tokens=100, keep=1.0, exclude="blocks.0"))
    assert [(call.module, call.sparse) for call in calls] == [("blocks.0.attn1", False), ("blocks.1.attn1", True)]
    torch.testing.assert_close(got, run(lambda pipe: pipe)[0])


def test_enable_and_compile_pipeline_replace_each_other_and_give_one_video(monkeypatch):
    skip_inductor(monkeypatch)
    pipe = pipeline()
    dense, want = generate(pipe, 3)[0], generate(sc.enable(pipe, **SPARSE), 3)[0]
    got, calls = generate(sc.compile_pipeline(pipe, **SPARSE), 3)
    assert torch.equal(got, want) and not torch.equal(got, dense) and len(calls) == 3
    sc.enable(pipe, **SPARSE).transformer.compile_repeated_blocks(backend="eager", fullgraph=True)
    torch.testing.assert_close(generate(pipe, 3)[0], want)
    torch.testing.assert_close(generate(sc.disable(pipe), 3)[0], dense)


@pytest.mark.parametrize(
    ("turns", "timestep", "begin", "sigmas"),
    [(4, 1.0, 0, [1, 0.667, 0.334, 0.001, 0]), (2, 1000.0, 0, [1, 0.667, 0.334]), (None, 334.0, 2, [0.334, 0.001, 0])],
    ids=["timesteps from 0 to 1", "it stops early", "it does not count its turns"],
)
def test_the_part_of_the_schedule_that_a_loop_runs(turns, timestep, begin, sigmas):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(4)
    loop = read_loop(types.SimpleNamespace(scheduler=scheduler, num_timesteps=turns), torch.tensor(timestep), True)
    assert (loop.begin, loop.steps) == (begin, list(range(len(sigmas) - 1)))
    assert loop.sigmas == pytest.approx(sigmas, abs=1e-4)
