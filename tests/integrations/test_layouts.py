"""Each layout against the model itself: change one input, and see which tokens of its first attention change."""

import math

import pytest
import torch
import torch.nn.functional as F
import zoo
from torch.overrides import TorchFunctionMode

import sparse_compile as sc
from sparse_compile.integrations.diffusers.layouts import MODELS, find_layout
from sparse_compile.kernels.spec.layout import Layout

diffusers = pytest.importorskip("diffusers")

T, H, W, TEXT = 4, 6, 10, 7
DIT = dict(num_attention_heads=1, attention_head_dim=16, num_layers=1)
WAN = dict(DIT, in_channels=4, out_channels=4, text_dim=8, freq_dim=8, ffn_dim=8, rope_max_seq_len=32)
HUNYUAN = dict(DIT, in_channels=4, out_channels=4, num_refiner_layers=1, text_embed_dim=8, rope_axes_dim=(4, 6, 6))
randn = torch.randn


def common(latents):
    return dict(
        hidden_states=latents, timestep=torch.ones(len(latents)), encoder_hidden_states=randn(len(latents), TEXT, 8)
    )


def video(batch=1):
    return common(randn(batch, 4, T, 2 * H, 2 * W))


def text_mask(batch=1):
    return {"encoder_attention_mask": (torch.arange(TEXT) < 5).expand(batch, -1)}


def coordinates(*sizes):
    return torch.cartesian_prod(*map(torch.arange, sizes)).float()


def wan():
    return diffusers.WanTransformer3DModel(**WAN), video()


def skyreels():
    return diffusers.SkyReelsV2Transformer3DModel(**WAN), video()


def vace():
    model = diffusers.WanVACETransformer3DModel(**WAN, vace_layers=[0], vace_in_channels=4)
    return model, video() | {"control_hidden_states": randn(1, 4, T, 2 * H, 2 * W)}


def animate():
    motion = dict(
        motion_encoder_channel_sizes={"4": 4, "8": 4}, motion_encoder_size=8, motion_style_dim=4, motion_dim=2
    )
    face = dict(motion_encoder_dim=4, face_encoder_hidden_dim=4, face_encoder_num_heads=1, inject_face_latents_blocks=1)
    model = diffusers.WanAnimateTransformer3DModel(**WAN | {"in_channels": 12}, latent_channels=4, **motion, **face)
    more = dict(pose_hidden_states=randn(1, 4, T - 1, 2 * H, 2 * W), face_pixel_values=randn(1, 3, 4 * T - 7, 8, 8))
    return model, common(randn(1, 12, T, 2 * H, 2 * W)) | more


def hunyuan():
    model = diffusers.HunyuanVideoTransformer3DModel(**HUNYUAN, num_single_layers=1, pooled_projection_dim=4)
    return model, video() | text_mask() | dict(pooled_projections=randn(1, 4), guidance=torch.ones(1))


def hunyuan_15():
    model = diffusers.HunyuanVideo15Transformer3DModel(**HUNYUAN, patch_size=2, text_embed_2_dim=4, image_embed_dim=4)
    second = dict(encoder_hidden_states_2=randn(1, 3, 4), encoder_attention_mask_2=torch.ones(1, 3))
    return model, video() | text_mask() | second | {"image_embeds": randn(1, 2, 4)}


def framepack(batch=1):
    parts = dict(has_image_proj=True, image_proj_dim=4, has_clean_x_embedder=True)
    model = diffusers.HunyuanVideoFramepackTransformer3DModel(
        **HUNYUAN, num_single_layers=1, pooled_projection_dim=4, **parts
    )
    inputs = dict(pooled_projections=randn(batch, 4), guidance=torch.ones(batch), image_embeds=randn(batch, 2, 4))
    for name, frames in (("latents_clean", 2), ("latents_history_2x", 2), ("latents_history_4x", 5)):
        inputs |= {name: randn(batch, 4, frames, 2 * H, 2 * W), f"indices_{name}": torch.arange(frames)}
    return model, video(batch) | text_mask(batch) | inputs | {"indices_latents": torch.arange(T)}


def framepack_batch():
    return framepack(2)


def flux_kontext():
    sizes = dict(joint_attention_dim=8, pooled_projection_dim=4, axes_dims_rope=(4, 6, 6))
    model = diffusers.FluxTransformer2DModel(**DIT, in_channels=4, num_single_layers=1, **sizes)
    ids = dict(img_ids=torch.cat([coordinates(1, H, W), coordinates(2, 3, 3)[9:]]), txt_ids=torch.zeros(TEXT, 3))
    return model, common(randn(1, H * W + 9, 4)) | ids | {"pooled_projections": randn(1, 4)}


def qwen_image_edit():
    model = diffusers.QwenImageTransformer2DModel(**DIT, in_channels=4, joint_attention_dim=8, axes_dims_rope=(4, 6, 6))
    return model, common(randn(1, H * W + 9, 4)) | {"img_shapes": [[(1, H, W), (1, 3, 3)]]}


def cogvideox(frames=None):
    sizes = dict(in_channels=4, time_embed_dim=4, text_embed_dim=8, use_rotary_positional_embeddings=True)
    model = diffusers.CogVideoXTransformer3DModel(**DIT, **sizes, patch_size_t=frames)
    return model, common(randn(1, T * (frames or 1), 4, 2 * H, 2 * W))


def cogvideox_15():
    return cogvideox(2)


def ltx():
    model = diffusers.LTXVideoTransformer3DModel(**DIT, in_channels=4, cross_attention_dim=16, caption_channels=8)
    return model, common(randn(1, T * H * W, 4)) | text_mask() | dict(num_frames=T, height=H, width=W)


def ltx_keyframe():
    positions = torch.cat([coordinates(3, H, W)[-H * W :], coordinates(T, H, W)])
    return ltx()[0], common(randn(1, len(positions), 4)) | text_mask() | {"video_coords": positions.T[None]}


VOLUME, PLANE = (T, H, W), (1, H, W)
FRAME_2 = (0, slice(None), 2, 2 * 3, 2 * 5)  # the latent of frame 2, row 3, column 5
CASES = {  # the grid, the latent to change, and the number of reference tokens
    **dict.fromkeys((wan, skyreels, vace, animate, hunyuan, hunyuan_15), (VOLUME, FRAME_2, 0)),
    **dict.fromkeys((framepack, framepack_batch), (VOLUME, FRAME_2, 2 * 60 + 15 + 2 * 6)),
    **dict.fromkeys((flux_kontext, qwen_image_edit), (PLANE, (0, 3 * W + 5), 9)),
    cogvideox: (VOLUME, (0, 2, 0, 6, 10), 0),
    cogvideox_15: (VOLUME, (0, 4, 0, 6, 10), 0),
    ltx: (VOLUME, (0, (2 * H + 3) * W + 5), 0),
    ltx_keyframe: (VOLUME, (0, (3 * H + 3) * W + 5), H * W),
}


def long_values(model, inputs):
    """Of the first attention over the whole sequence."""
    found = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.scaled_dot_product_attention:
                found.append(kwargs["value"] if "value" in kwargs else args[2])
            return func(*args, **(kwargs or {}))

    with torch.no_grad(), Watch():
        model.eval()(**inputs)
    return next(x[0, 0] for x in found if x.shape[2] >= H * W)


@pytest.mark.parametrize("build", CASES, ids=lambda build: build.__name__)
def test_the_model_puts_its_tokens_where_the_layout_says(build):
    (model, inputs), (grid, latent, references) = build(), CASES[build]
    layout, before = find_layout(model, inputs), long_values(model, inputs)
    assert (layout.tokens, layout.grid) == (len(before), grid)

    def changed_by(name, index):
        x = inputs[name].clone()
        x[index] += randn(x[index].shape)
        return set(
            ((long_values(model, inputs | {name: x}) - before).abs().amax(1) > 1e-5).nonzero().flatten().tolist()
        )

    protected, referred = ({x for span in spans for x in range(*span)} for spans in (layout.protect, layout.references))
    assert changed_by("hidden_states", latent) == {layout.grid_start + (min(2, grid[0] - 1) * H + 3) * W + 5}
    text = changed_by("encoder_hidden_states", ...)
    assert text <= protected and bool(text) == bool(protected) and len(referred) == references
    in_grid = range(layout.grid_start, layout.grid_start + math.prod(grid))
    assert sorted([*protected, *referred, *in_grid]) == list(range(layout.tokens))


def test_every_known_model_is_one_of_diffusers():
    assert [name for name in MODELS if not hasattr(diffusers, name)] == []


def test_minimax_h3():
    model, _, inputs = zoo.minimax_h3()
    assert find_layout(model, inputs) == Layout(zoo.VIDEO + 64, 64, (5, 12, 18), ((0, 64),))
    inputs["position_ids"][64:280, 0] = 9  # a keyframe in front of the video
    assert find_layout(model, inputs) == Layout(zoo.VIDEO + 64, 280, (4, 12, 18), ((0, 64),), ((64, 280),))


class Mine(torch.nn.Module):
    def forward(self, x, size):
        return F.scaled_dot_product_attention(x, x, x)


def test_a_users_own_layout():
    x, options = randn(1, 1, 9 + 16 * 24, 16), {"preset": "vsa", "min_tokens": 0}
    model = sc.enable(Mine(), **options, layout=lambda model, inputs: [("text", 9), ("video", inputs["size"])])
    assert torch.equal(model(x, (16, 24)), sc.attention(x, x, x, **options, grid=(1, 16, 24), grid_start=9))
    for parts in ([("txt", 9)], [("text", (3, 3))], [("video", (2, 2)), ("video", (2, 2))], [("text", 1.5)], 7):
        with pytest.raises(ValueError, match="'layout' must return"):
            sc.enable(model, **options, layout=lambda *_, parts=parts: parts)(x, None)
