"""The layouts of a real ComfyUI's models. COMFYUI_PATH names a checkout whose requirements are installed."""

import math
import os
import sys

import pytest
import token_truth
import torch
from torch import randn

from sparse_compile.integrations.comfyui.layouts import find_layout, read_inputs

CHECKOUT = os.environ.get("COMFYUI_PATH")
pytestmark = pytest.mark.skipif(not CHECKOUT, reason="needs COMFYUI_PATH")

STREAMS = dict(
    hidden_size=64, num_heads=2, mlp_ratio=1.0, depth=1, depth_single_blocks=1, axes_dim=[8, 12, 12], theta=256,
    qkv_bias=True, guidance_embed=False, context_in_dim=32, vec_in_dim=8, in_channels=16, out_channels=16,
)  # fmt: skip
LTX = dict(num_layers=1, attention_head_dim=32, num_attention_heads=2, cross_attention_dim=64, caption_channels=32)
CONFIGS = {
    "WAN21_T2V": dict(dim=64, ffn_dim=64, num_heads=2, num_layers=1, text_dim=32),
    "Flux": STREAMS | dict(patch_size=2, txt_ids_dims=[]),
    "HunyuanVideo": STREAMS | dict(
        patch_size=[1, 2, 2], byt5=False, meanflow=False, use_cond_type_embedding=False, vision_in_dim=None,
        meanflow_sum=False,
    ),
    "QwenImage": dict(
        num_layers=1, attention_head_dim=32, num_attention_heads=2, joint_attention_dim=32, axes_dims_rope=(8, 12, 12)
    ),
    "ZImage": dict(
        in_channels=16, dim=256, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, qk_norm=True, cap_feat_dim=32,
        axes_dims=[32, 48, 48], axes_lens=[1536, 512, 512], ffn_dim_multiplier=1.0, z_image_modulation=True,
        pad_tokens_multiple=32,
    ),
    "LTXV": LTX,
    "LTXAV": LTX | dict(
        audio_attention_head_dim=16, audio_num_attention_heads=2, audio_cross_attention_dim=32,
        connector_attention_head_dim=16, connector_num_attention_heads=2, connector_num_layers=0,
    ),
    "MiniMaxH3": dict(
        hidden_size=64, num_layers=1, token_refiner_num_layers=1, num_attention_heads=2, ffn_hidden_size=64,
        text_dim=32, time_embed_hidden_size=32, time_embed_dim=32,
    ),
    "SD3": dict(
        in_channels=16, depth=2, input_size=None, pos_embed_max_size=32, num_patches=1024, x_block_self_attn_layers=[0],
        context_embedder_config={"target": "torch.nn.Linear", "params": dict(in_features=32, out_features=128)},
    ),
    "GenmoMochi": dict(
        depth=1, patch_size=2, in_channels=12, hidden_size_x=96, hidden_size_y=32, num_heads=2, t5_feat_dim=32,
        t5_token_length=7, posenc_preserve_area=True, timestep_scale=1000.0, qk_norm=True, mlp_ratio_x=128,
        use_t5=True, learn_sigma=False,
    ),
    "CogVideoX_T2V": dict(
        num_attention_heads=1, num_layers=1, text_embed_dim=32, time_embed_dim=8, use_rotary_positional_embeddings=True
    ),
    "Chroma": {key: x for key, x in STREAMS.items() if key != "guidance_embed"} | dict(
        in_channels=64, out_channels=64, patch_size=2, in_dim=64, out_dim=64, hidden_dim=8, n_layers=1, txt_ids_dims=[]
    ),
}  # fmt: skip
VIDEO, IMAGE, FRAME = (1, 16, 3, 12, 20), (1, 16, 11, 20), (1, 16, 1, 12, 20)
PADDED = {"attention_mask": (torch.arange(7) < 5).long()[None]}
GUIDE = PADDED | dict(keyframe_idxs=torch.zeros(1, 3, 60, 2), concat_mask=torch.ones(1, 1, 4, 6, 10))
CASES = {  # the family, the shapes of its latents, its patch's side, and more conditions
    "Wan": ("WAN21_T2V", [VIDEO], 2, {}),
    "Flux Kontext": ("Flux", [IMAGE], 2, {"reference_latents": [randn(1, 16, 6, 6)]}),
    "Chroma": ("Chroma", [IMAGE], 2, {"guidance": 0.0}),
    "HunyuanVideo": ("HunyuanVideo", [VIDEO], 2, {"ref_latent": randn(FRAME)}),
    "Qwen-Image": ("QwenImage", [FRAME], 2, {}),
    "Qwen-Image-Edit": ("QwenImage", [FRAME], 2, {"reference_latents": [randn(1, 16, 1, 6, 6)]}),
    "Qwen-Image-Layered": ("QwenImage", [VIDEO], 2, {}),
    "Z-Image": ("ZImage", [IMAGE], 2, {}),
    "Z-Image Omni": ("ZImage", [(1, 16, 16, 20)], 2, {"reference_latents": [randn(1, 16, 8, 16)]}),
    "LTX": ("LTXV", [(1, 128, 3, 6, 10)], 1, PADDED),
    "LTX with a guide": ("LTXV", [(1, 128, 4, 6, 10)], 1, GUIDE),
    "LTX-2": ("LTXAV", [(1, 128, 3, 6, 10), (1, 8, 9, 16)], 1, {}),
    "MiniMax H3": ("MiniMaxH3", [(1, 24, 3, 12, 20), (1, 32, 2, 9)], 2, {}),
    "SD3.5": ("SD3", [IMAGE], 2, {}),
    "Mochi": ("GenmoMochi", [(1, 12, 3, 12, 20)], 2, PADDED),
    "CogVideoX": ("CogVideoX_T2V", [VIDEO], 2, {}),
}


@pytest.fixture(scope="module")
def comfy():
    sys.path.append(CHECKOUT)
    import comfy.cli_args

    comfy.cli_args.args.cpu = comfy.cli_args.args.use_pytorch_cross_attention = True
    import comfy.model_patcher
    import comfy.nested_tensor
    import comfy.sample
    import comfy.supported_models

    return comfy


def first_run(comfy, family, shapes, conditions):
    """A tiny model, and what a real sampler gives its `apply_model`."""
    described, cpu, runs = getattr(comfy.supported_models, family)(CONFIGS[family]), torch.device("cpu"), []
    described.set_inference_dtype(torch.float32, None)
    model = comfy.model_patcher.ModelPatcher(described.get_model({}), cpu, cpu)
    for x in model.model.diffusion_model.state_dict().values():
        x.normal_(std=0.1)
    model.add_wrapper("apply_model", lambda run, *args, **kwargs: runs.append((args, kwargs)) or run(*args, **kwargs))
    latents = [torch.zeros(shape) for shape in shapes]
    latent = comfy.nested_tensor.NestedTensor(latents) if len(latents) > 1 else latents[0]
    prompt = [[randn(1, 7, 64 if family == "LTXAV" else 32), {"pooled_output": randn(1, 8), **conditions}]]
    noise = comfy.sample.prepare_noise(latent, 0)
    with torch.no_grad():
        comfy.sample.sample(model, noise, 1, 1.0, "euler", "simple", prompt, prompt, latent, disable_pbar=True, seed=0)
    return model.model, *runs[0]


@pytest.mark.parametrize("name", CASES)
def test_the_model_puts_its_tokens_where_the_layout_says(comfy, name):
    torch.manual_seed(0)
    family, shapes, patch, conditions = CASES[name]
    if not hasattr(comfy.supported_models, family):
        pytest.skip("this ComfyUI is older than the model")
    model, (x, t, concat, context, control, options), kwargs = first_run(comfy, family, shapes, conditions)
    inputs, layouts = read_inputs(model.diffusion_model, x, context, kwargs), {}

    def override(attend, q, k, *args, **more):
        layouts.setdefault(k.shape[-2], find_layout(more["transformer_options"], inputs, k.shape[-2]))
        return attend(q, k, *args, **more)

    def run():
        own = options | {"optimized_attention_override": override, "wrappers": {}}
        model.apply_model(x, t, concat, context, control, own, **kwargs)

    latent = x.view(-1)[: math.prod(shapes[0])].view(shapes[0][1], -1, *shapes[0][-2:]).movedim(0, 3)
    frames = len(latent) - ("keyframe_idxs" in conditions)
    others = [latent[frames:], *kwargs.get("ref_latents", ()), kwargs.get("ref_latent", torch.zeros(0))]
    token_truth.check(run, latent[:frames, ::patch, ::patch], others, layouts.get)
