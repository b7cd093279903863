"""A tiny version of each of diffusers' transformers for images and video, with inputs as its pipeline gives them."""

import inspect
from typing import NamedTuple

import diffusers
import torch
from torch import ones, randn, zeros

T, H, W, TEXT, REAL = 3, 6, 10, 7, 5  # the grid, the prompt's tokens, and those of them that are not padding
VOLUME, PLANE, ROPE = (T, H, W), (1, H, W), (4, 6, 6)


def each(names, value):
    return dict.fromkeys(names.split(), value)


# A class takes those of these that its constructor names.
CONFIG = {
    **each("num_layers num_single_layers num_refiner_layers n_layers n_refiner_layers num_hidden_layers depth", 1),
    **each("num_mmdit_layers num_single_dit_layers mmdit_layers num_text_blocks num_visual_blocks num_audio_blocks", 1),
    **each("num_attention_heads num_heads n_heads n_kv_heads num_kv_heads num_key_value_heads norm_num_groups", 1),
    **each("attention_head_dim head_dim hidden_size dim model_dim caption_projection_dim cross_attention_dim", 16),
    **each("in_channels out_channels in_visual_dim out_visual_dim pooled_projection_dim in_text_dim2", 4),
    **each("text_dim text_embed_dim joint_attention_dim caption_channels cap_feat_dim context_in_dim in_text_dim", 8),
    **each("ffn_dim ff_dim intermediate_size ffn_hidden_size freq_dim time_embed_dim time_dim condition_dim", 8),
    **each("axes_dims_rope rope_axes_dim axes_dims axes_dim_rope rope_dim rope_dim_list", ROPE),
    **each("rope_max_seq_len pos_embed_max_size sample_size multiple_of vocab_size", 32),
}


class Case(NamedTuple):
    name: str  # of the class
    model: torch.nn.Module
    inputs: dict
    grid: tuple
    latent: torch.Tensor  # a view of the inputs whose first axes are the grid's
    references: list  # views of the other pictures that are tokens


CASES = {}


def case(*names, variant=""):
    """The function is given the class's name, and returns what `build` does."""

    def register(function):
        CASES.update({f"{name} {variant}".strip(): lambda name=name: function(name) for name in names})

    return register


def build(name, latents, latent, grid=VOLUME, config=(), references=(), **inputs):
    kind = getattr(diffusers, name, None) or getattr(diffusers.models.transformers, name)
    taken = inspect.signature(kind.__init__).parameters
    model = kind(**{key: x for key, x in CONFIG.items() if key in taken} | dict(config)).eval()
    for x in model.parameters():
        x.data.normal_(std=0.3)
    usual = {
        "hidden_states": latents,
        "encoder_hidden_states": randn(1, TEXT, 8),
        "pooled_projections": randn(1, 4),
        **each("timestep timesteps", ones(1)),
        **each("encoder_attention_mask encoder_hidden_states_mask encoder_mask", mask()),
        **each("original_size target_size crop_coords", ones(1, 2)),
    }
    taken = inspect.signature(model.forward).parameters
    return Case(name, model, {key: x for key, x in usual.items() if key in taken} | inputs, grid, latent, [*references])


def mask(*lengths):
    return torch.arange(TEXT) < torch.tensor(lengths or [REAL])[:, None]


def places(*sizes, start=0):
    return torch.cartesian_prod(*map(torch.arange, sizes)).float() + torch.tensor(start)


def corners(x, patch):
    """Of a latent whose axes are frames, rows, columns and channels: the first value of each patch."""
    return x[:: patch[0], :: patch[1], :: patch[2]]


def clip(name, config=(), patch=(1, 2, 2), channels=4, axes="cthw", batch=1, **inputs):
    sizes = dict(zip("thw", (size * step for size, step in zip(VOLUME, patch))), c=channels)
    x = randn(batch, *map(sizes.get, axes))
    return build(name, x, corners(x[0].permute(*map(axes.index, "thwc")), patch), VOLUME, config, **inputs)


def image(name, config=(), patch=2, batch=1, **inputs):
    x = randn(batch, 4, H * patch, W * patch)
    return build(name, x, corners(x[:1].movedim(1, 3), (1, patch, patch)), PLANE, config, **inputs)


def tokens(name, config=(), grid=PLANE, before=0, after=0, channels=4, **inputs):
    x = randn(1, before + torch.Size(grid).numel() + after, channels)
    first, own, last = x[0].split([before, x.shape[1] - before - after, after])
    others = [first, last, *inputs.pop("references", ())]
    return build(name, x, own.unflatten(0, grid), grid, config, others, **inputs)


# Video from a latent.

case("WanTransformer3DModel", "SkyReelsV2Transformer3DModel", "ChronoEditTransformer3DModel")(clip)
case("PAN2Transformer3DModel", "JoyImageEditTransformer3DModel")(clip)
case("MotifVideoTransformer3DModel")(lambda name: clip(name, {"image_embed_dim": 4}, image_embeds=randn(1, 2, 4)))
case("HunyuanVideoTransformer3DModel")(lambda name: clip(name, guidance=ones(1)))
case("MochiTransformer3DModel")(clip)
case("AllegroTransformer3DModel")(clip)
case("EasyAnimateTransformer3DModel")(lambda name: clip(name, {"patch_size": 2}))


@case("MochiTransformer3DModel", variant="with guidance")
def _(name):
    prompts = dict(encoder_hidden_states=randn(2, TEXT, 8), encoder_attention_mask=mask(5, 2), timestep=ones(2))
    return clip(name, batch=2, **prompts)


@case("WanVACETransformer3DModel")
def _(name):
    return clip(name, dict(vace_layers=[0], vace_in_channels=4), control_hidden_states=randn(1, 4, T, 2 * H, 2 * W))


@case("WanAnimateTransformer3DModel")
def _(name):
    config = dict(motion_encoder_channel_sizes={"4": 4, "8": 4}, motion_encoder_size=8, motion_style_dim=4)
    config |= dict(motion_dim=2, motion_encoder_dim=4, face_encoder_hidden_dim=4, face_encoder_num_heads=1)
    config |= dict(inject_face_latents_blocks=1, in_channels=12, latent_channels=4, image_dim=None)
    more = dict(pose_hidden_states=randn(1, 4, T - 1, 2 * H, 2 * W), face_pixel_values=randn(1, 3, 4 * T - 7, 8, 8))
    return clip(name, config, channels=12, **more)


@case("WanAnimate2Transformer3DModel")
def _(name):
    cache = diffusers.models.transformers.transformer_wan_animate_2.WanAnimate2KVCache(1)
    more = dict(kv_cache=cache, kv_cache_mode="extract", seq_len=T * H * W, offset_grid_sizes=torch.tensor([VOLUME]))
    made = clip(name, dict(in_dim=8, out_dim=4, text_len=TEXT, use_img_emb=False), **more)
    latents = made.inputs["hidden_states"]
    made.inputs.update(hidden_states=list(latents), condition_latents=list(randn(latents.shape)))
    return made


@case("AnyFlowTransformer3DModel")
def _(name):
    return clip(name, axes="tchw", timestep=ones(1, T), r_timestep=ones(1, T))


@case("CogVideoXTransformer3DModel", "ConsisIDTransformer3DModel")
def _(name):
    return clip(name, {"use_rotary_positional_embeddings": True}, axes="tchw")


@case("CogVideoXTransformer3DModel", variant="1.5")
def _(name):
    return clip(name, dict(use_rotary_positional_embeddings=True, patch_size_t=2), (2, 2, 2), axes="tchw")


@case("CosmosTransformer3DModel")
def _(name):
    return clip(name, dict(adaln_lora_dim=4, max_size=(8, 32, 32)), padding_mask=zeros(1, 1, 2 * H, 2 * W))


@case("HunyuanVideo15Transformer3DModel")
def _(name):
    more = dict(encoder_hidden_states_2=randn(1, 3, 4), encoder_attention_mask_2=ones(1, 3))
    return clip(name, dict(patch_size=2, text_embed_2_dim=4, image_embed_dim=4), image_embeds=randn(1, 2, 4), **more)


def history(*names, batch=1):
    latents = {name: randn(batch, 4, frames, 2 * H, 2 * W) for name, frames in zip(names, (2, 2, 5))}
    return latents | {"references": list(latents.values())}, {f"indices_{x}": latents[x].shape[2] for x in names}


def framepack(name, batch=1):
    latents, frames = history("latents_clean", "latents_history_2x", "latents_history_4x", batch=batch)
    more = {key: torch.arange(count) for key, count in (frames | {"indices_latents": T}).items()}
    more |= dict(encoder_hidden_states=randn(batch, TEXT, 8), encoder_attention_mask=mask(*[REAL] * batch))
    more |= dict(pooled_projections=randn(batch, 4), image_embeds=randn(batch, 2, 4))
    config = dict(has_image_proj=True, image_proj_dim=4, has_clean_x_embedder=True)
    return clip(name, config, batch=batch, **latents, **more, **each("timestep guidance", ones(batch)))


case("HunyuanVideoFramepackTransformer3DModel")(framepack)
case("HunyuanVideoFramepackTransformer3DModel", variant="in a batch")(lambda name: framepack(name, 2))


@case("HeliosTransformer3DModel")
def _(name):
    latents, frames = history("latents_history_short", "latents_history_mid", "latents_history_long")
    indices = {key: torch.arange(count)[None] for key, count in (frames | {"indices_hidden_states": T}).items()}
    return clip(name, **latents, **indices)


def ranges(*sizes):
    return [torch.arange(size) for size in sizes]


@case("Kandinsky5Transformer3DModel")
def _(name):
    return clip(name, axes="thwc", visual_rope_pos=ranges(*VOLUME), text_rope_pos=torch.arange(TEXT))


@case("Kandinsky6Transformer3DModel")
def _(name):
    config = dict(visual_cond=False, in_audio_dim=4, out_audio_dim=4)
    return clip(name, config, axes="thwc", audio_hidden_states=randn(1, 9, 4))


@case("KandinskyS2VTransformer3DModel")
def _(name):
    portrait, memory = randn(1, 1, 2 * H, 2 * W, 4), [randn(1, frames, 16, 24, 4) for frames in (4, 2, 1)]
    more = dict(reference_hidden_states=portrait, memory_hidden_states=memory, audio_hidden_states=randn(1, 9, 8))
    more |= dict(visual_rope_pos=ranges(*VOLUME), reference_rope_pos=ranges(*PLANE), text_rope_pos=torch.arange(TEXT))
    more |= dict(memory_rope_pos=[ranges(1, 2 * n, 3 * n) for n in (1, 2, 4)], audio_rope_pos=torch.arange(9))
    return clip(name, {"in_audio_dim": 8}, axes="thwc", references=[portrait, *memory], **more)


@case("SanaWMTransformer3DModel")
def _(name):
    config = dict(softmax_every_n=1, linear_head_dim=16, use_chunk_plucker_post_attn=False)
    return clip(name, config, (1, 1, 1), encoder_hidden_states=randn(1, 1, TEXT, 8), timestep=ones(1, 1, T))


@case("LatteTransformer3DModel")
def _(name):
    made = clip(name, dict(patch_size=2, norm_type="ada_norm_single", video_length=T), encoder_attention_mask=None)
    return made._replace(grid=PLANE, latent=made.latent[:1])


@case("JoyImageEditTransformer3DModel", variant="with an image to edit")
def _(name):
    x = randn(1, 2, 4, 1, 2 * H, 2 * W)
    return build(name, x, corners(x[0, 1].movedim(0, 3), (1, 2, 2)), PLANE, references=[x[0, 0]])


# An image from a latent.

case("AuraFlowTransformer2DModel")(lambda name: image(name, {"pos_embed_max_size": 256}))
case("CogView3PlusTransformer2DModel")(image)
case("CogView4Transformer2DModel")(lambda name: image(name, {"rope_axes_dim": (32, 32)}))
case("SD3Transformer2DModel")(lambda name: image(name, dict(num_layers=2, dual_attention_layers=(0,))))
case("PRXTransformer2DModel")(lambda name: image(name, {"axes_dim": [8, 8]}))
case("PixArtTransformer2DModel")(lambda name: image(name, {"use_additional_conditions": False}))
case("Lumina2Transformer2DModel")(image)


@case("DiTTransformer2DModel")
def _(name):
    x = randn(1, 4, 2 * W, 2 * W)  # it takes only squares
    latent = corners(x.movedim(1, 3), (1, 2, 2))
    return build(name, x, latent, (1, W, W), class_labels=ones(1).long())


@case("Transformer2DModel", "DreamLiteTransformer2DModel")
def _(name):
    return image(name, {"cross_attention_dim": 8}, 1)


@case("HunyuanDiT2DModel")
def _(name):
    config = dict(patch_size=2, cross_attention_dim=8, cross_attention_dim_t5=8, text_len=TEXT, text_len_t5=4)
    more = dict(encoder_hidden_states_t5=randn(1, 4, 8), text_embedding_mask=mask(), text_embedding_mask_t5=ones(1, 4))
    return image(name, config | {"use_style_cond_and_image_meta_size": False}, **more)


@case("LuminaNextDiT2DModel")
def _(name):
    rotary = diffusers.models.embeddings.get_2d_rotary_pos_embed_lumina(16, 32, 32)
    return image(name, {"cross_attention_dim": 8}, image_rotary_emb=rotary, cross_attention_kwargs={})


@case("HunyuanImageTransformer2DModel")
def _(name):
    more = dict(encoder_hidden_states_2=randn(1, 3, 4), encoder_attention_mask_2=ones(1, 3))
    return image(name, dict(rope_axes_dim=(8, 8), text_embed_2_dim=4), 1, **more)


@case("GlmImageTransformer2DModel")
def _(name):
    prior = dict(prior_token_id=zeros(1, H * W).long(), prior_token_drop=zeros(1, H * W).bool())
    return image(name, {"prior_vq_quantizer_codebook_size": 4}, **prior)


@case("ErnieImageTransformer2DModel")
def _(name):
    return image(name, {"text_in_dim": 8}, 1, text_bth=randn(1, TEXT, 8), text_lens=torch.tensor([REAL]))


@case("HiDreamImageTransformer2DModel")
def _(name):
    config = dict(patch_size=2, caption_channels=[8, 8], text_emb_dim=4, llama_layers=[0, 1], max_resolution=(16, 16))
    more = dict(encoder_hidden_states_t5=randn(1, TEXT, 8), encoder_hidden_states_llama3=randn(2, 1, 4, 8))
    return image(name, config, pooled_embeds=randn(1, 4), **more)


@case("OmniGenTransformer2DModel")
def _(name):
    scaling = dict(short_factor=[1.0] * 8, long_factor=[1.0] * 8, type="su")
    length = TEXT + 1 + H * W
    more = dict(input_ids=ones(1, TEXT).long(), input_img_latents=[], input_image_sizes={})
    more |= dict(attention_mask=ones(1, length, length), position_ids=torch.arange(length)[None])
    return image(name, dict(pad_token_id=0, rope_scaling=scaling), **more)


@case("BriaFibo2Transformer2DModel")
def _(name):
    config = dict(injection_layer_ids=(), perceiver_num_layers=1, min_num_gist_tokens=4, max_num_gist_tokens=8)
    config |= dict(gist_step=2, gist_min_text_len=2, gist_max_text_len=12)
    edited = [randn(1, 4, 6, 6)]
    return image(name, config, encoder_hidden_states=randn(1, 1, TEXT, 8), context_latents=edited, references=edited)


@case("ZImageTransformer2DModel")
def _(name):
    x = randn(4, 1, 2 * H, 2 * W)
    more = dict(x=[x, randn(x.shape)], t=ones(2), cap_feats=[randn(TEXT, 8), randn(40, 8)])
    return build(name, None, corners(x.movedim(0, 3), (1, 2, 2)), PLANE, **more)


# Tokens, with their positions or their shapes.


def flux(name, config=(), **inputs):
    ids = dict(img_ids=torch.cat([places(*PLANE), places(1, 3, 3, start=(1, 0, 0))]), txt_ids=zeros(TEXT, 3))
    return tokens(name, config, after=9, **ids, **inputs)


case("FluxTransformer2DModel", "BriaTransformer2DModel", "OvisImageTransformer2DModel")(flux)
case("LongCatImageTransformer2DModel")(flux)
case("ChromaTransformer2DModel")(lambda name: flux(name, dict(approximator_hidden_dim=8, approximator_layers=1)))


@case("BriaFiboTransformer2DModel")
def _(name):
    return flux(name, {"text_encoder_dim": 4}, text_encoder_layers=[randn(1, TEXT, 4)] * 2)


@case("Flux2Transformer2DModel")
def _(name):
    ids = torch.cat([places(*PLANE, 1), places(*PLANE, 1, start=(10, 0, 0, 0))])[None]  # a reference of the same size
    more = dict(img_ids=ids, txt_ids=places(1, 1, 1, TEXT)[None], guidance=ones(1))
    return tokens(name, {"axes_dims_rope": (4,) * 4}, after=H * W, **more)


@case("Flux3Transformer2DModel")
def _(name):
    edited = randn(1, 9, 4)
    more = dict(img_ids=places(*PLANE, 1), txt_ids=places(1, 1, 1, TEXT), references=[edited])
    more |= dict(image_cond_hidden_states=edited, image_cond_ids=places(1, 3, 3, 1, start=(10, 0, 0, 0)))
    return tokens(name, dict(axes_dims_rope=(4,) * 4, cond_in_channels=4), **more)


case("QwenImageTransformer2DModel")(lambda name: tokens(name, after=9, img_shapes=[[PLANE, (1, 3, 3)]]))
case("NucleusMoEImageTransformer2DModel")(lambda name: tokens(name, {"moe_enabled": False}, img_shapes=[PLANE]))


@case("QwenImageTransformer2DModel", variant="Layered")
def _(name):
    return tokens(name, {"use_layer3d_rope": True}, VOLUME, after=H * W, img_shapes=[[PLANE] * (T + 1)])


@case("QwenImage21Transformer2DModel")
def _(name):
    slots = torch.tensor([[False] * 2 + [True] * 2 + [False] * 3 + [True] * (H * W // 4)])
    return tokens(name, before=8, img_shapes=[[(1, 2, 4), PLANE]], img_mask=slots)


@case("JoyImageEditPlusTransformer3DModel")
def _(name):
    x = randn(1, H * W + 9, 4, 1, 2, 2)
    own = x[0, : H * W].unflatten(0, PLANE)
    return build(name, x, own, PLANE, references=[x[0, H * W :]], shape_list=[[PLANE, (1, 3, 3)]])


SIZES = dict(num_frames=T, height=H, width=W)
LTX_2 = dict(audio_in_channels=4, audio_out_channels=4, audio_num_attention_heads=1, audio_attention_head_dim=8)
LTX_2 |= {"audio_cross_attention_dim": 8}
case("LTXVideoTransformer3DModel")(lambda name: tokens(name, grid=VOLUME, **SIZES))


@case("LTXVideoTransformer3DModel", variant="after a keyframe")
def _(name):
    positions = torch.cat([places(*PLANE), places(*VOLUME)])  # at the time of the video's first frame
    return tokens(name, grid=VOLUME, before=H * W, video_coords=positions.T[None])


def ltx_2(name, **inputs):
    audio = dict(audio_hidden_states=randn(1, 9, 4), audio_encoder_hidden_states=randn(1, TEXT, 8), audio_num_frames=9)
    return tokens(name, LTX_2, VOLUME, **audio, **SIZES, **inputs)


case("LTX2VideoTransformer3DModel")(ltx_2)


@case("LTX2VideoTransformer3DModel", variant="before a keyframe")
def _(name):
    positions = torch.cat([places(*VOLUME), places(*PLANE, start=(1, 0, 0))]).T[None]
    return ltx_2(name, after=H * W, video_coords=torch.stack([positions, positions + 1], 3))


def sana_refiner(name, rope_type):
    config = dict(audio_num_attention_heads=1, audio_attention_head_dim=16, audio_cross_attention_dim=16)
    found = tokens(name, config | {"rope_type": rope_type}, VOLUME, timestep=ones(1, T * H * W))
    table = found.model.build_rotary_emb_for_absolute_positions(1, [7, 8, 9], H, W, "cpu", 24.0)
    return found._replace(inputs=found.inputs | {"video_rotary_emb": table})


for kind in ("interleaved", "split"):
    case("SanaWMLTX2RefinerTransformer3DModel", variant=kind)(lambda name, kind=kind: sana_refiner(name, kind))


# One packed sequence.


@case("Krea2Transformer2DModel")
def _(name):
    config = dict(text_hidden_dim=8, num_text_layers=2, text_intermediate_size=8)
    config |= each("text_num_attention_heads text_num_key_value_heads", 1)
    positions = torch.cat([zeros(TEXT, 3), places(*PLANE)])
    return tokens(name, config, encoder_hidden_states=randn(1, TEXT, 2, 8), position_ids=positions)


@case("Ideogram4Transformer2DModel", "Ideogram46Transformer2DModel")
def _(name):
    positions = torch.cat([torch.arange(TEXT)[:, None].expand(-1, 3), places(*PLANE, start=65536).long()])
    more = dict(position_ids=positions[None], indicator=torch.tensor([[3] * TEXT + [2] * H * W]))
    more |= dict(segment_ids=ones(1, len(positions)), encoder_hidden_states=randn(1, len(positions), 8))
    config = dict(llm_features_dim=8, adaln_dim=8, mrope_section=(4, 2, 2))
    return tokens(name, config, before=TEXT, **more)._replace(references=[])


def h3(name, grid, audio):
    """The prompt, a keyframe from the end, stereo audio, and the target."""
    positions = [places(TEXT, 1, 1), places(*PLANE, start=(99, 0, 0)), places(audio // 2, 1, 2, start=(TEXT, 0, 0))]
    positions.append(places(*grid, start=(TEXT, 0, 0)))
    rows = torch.arange(sum(map(len, positions))).split(list(map(len, positions)))
    more = dict(position_ids=torch.cat(positions), text_indices=rows[0])
    more |= each("timestep_indices token_tags", zeros(len(more["position_ids"])).long())
    config = dict(time_embed_hidden_dim=8, rope_freq_dim=2)
    if audio:
        more |= dict(video_indices=torch.cat(rows[1::2]), audio_indices=rows[2], audio_hidden_states=randn(1, audio, 4))
        config |= {"audio_in_channels": 4}
    else:
        more |= dict(image_indices=torch.cat(rows[1::2]), pdd_step_index=0)
    return tokens(name, config, grid, before=H * W, channels=16, **more)


case("MiniMaxH3Transformer3DModel")(lambda name: h3(name, VOLUME, 8))
case("MiniMaxH3ImageTransformer2DModel")(lambda name: h3(name, PLANE, 0))


@case("Cosmos3OmniTransformer")
def _(name):
    x, rows = randn(1, 4, T, 2 * H, 2 * W), torch.arange(TEXT + T * H * W)
    positions = torch.cat([rows[:TEXT, None].expand(-1, 3), places(*VOLUME, start=(TEXT, 0, 0))]).T
    more = dict(input_ids=ones(TEXT).long(), text_indexes=rows[:TEXT], position_ids=positions, und_len=TEXT)
    more |= dict(sequence_length=len(rows), vision_tokens=[x], vision_token_shapes=[VOLUME])
    more |= dict(vision_timesteps=ones(T * H * W), vision_noisy_frame_indexes=[torch.arange(T)])
    more |= each("vision_sequence_indexes vision_mse_loss_indexes", rows[TEXT:])
    config = dict(latent_channel=4, patch_latent_dim=16, rope_axes_dim=(4, 2, 2))
    return build(name, None, corners(x[0].movedim(0, 3), (1, 2, 2)), VOLUME, config, **more)
