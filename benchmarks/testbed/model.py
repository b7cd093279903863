"""diffusers' Wan on pixels, with 8 layers of 3 heads of 128. It draws moving textures from one of 13 prompts."""

import os
from collections.abc import Sequence

import torch
from diffusers import UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file, save_file
from torch import Tensor

SCENES = 13
SIZE = (16, 128, 128)  # frames, height and width in pixels: 16,384 tokens
PIXEL_SCALE = 2.0  # the model sees pixels in [-2, 2], which gives them about unit variance
TEXT_TOKENS, TEXT_WIDTH = 4, 32


def untrained() -> WanTransformer3DModel:
    sizes = {"num_layers": 8, "num_attention_heads": 3, "attention_head_dim": 128, "ffn_dim": 768}
    return WanTransformer3DModel(patch_size=(1, 4, 4), in_channels=3, out_channels=3, text_dim=TEXT_WIDTH, **sizes)


def prompts() -> Tensor:
    """Fixed, random-looking tokens for each scene, and last for the empty prompt. They need no generator's state."""
    count = (SCENES + 1) * TEXT_TOKENS * TEXT_WIDTH
    return torch.arange(count, dtype=torch.float64).square().sin().view(-1, TEXT_TOKENS, TEXT_WIDTH).float()


def save(model: WanTransformer3DModel, path: str | os.PathLike[str]) -> None:
    """Large matrices are stored as INT8, with a scale for each row."""
    stored = {}
    for name, weight in model.state_dict().items():
        stored[name] = weight = weight.float().cpu().contiguous()
        if weight.dim() == 2 and weight.numel() > 50_000:
            stored[f"{name}.scale"] = scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
            stored[name] = (weight / scale).round().to(torch.int8)
    save_file(stored, path)


def pipeline(weights: str | os.PathLike[str], device: str) -> WanPipeline:
    """In fp32 on the CPU. On a GPU it is in bf16, but for the parts that diffusers keeps in fp32."""
    stored, model = load_file(weights), untrained().eval()
    model.load_state_dict({name: stored[name] * stored.get(f"{name}.scale", 1) for name in model.state_dict()})
    for name, weight in model.named_parameters():
        if device != "cpu" and not set(name.split(".")) & set(model._keep_in_fp32_modules):
            weight.data = weight.data.bfloat16()
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    return WanPipeline(tokenizer=None, text_encoder=None, vae=None, scheduler=scheduler, transformer=model.to(device))


def generate(
    pipe: WanPipeline,
    scene: int | Sequence[int],
    seed: int,
    steps: int = 20,
    guidance: float = 3.0,
    size: tuple[int, int, int] = SIZE,
    videos: int = 1,
) -> Tensor:
    """Returns (videos, 3, frames, height, width), in [-1, 1]: `videos` of each scene, in one batch."""
    scenes = [scene] * videos if isinstance(scene, int) else [*scene] * videos
    if not all(0 <= x < SCENES for x in scenes):
        raise ValueError(f"the scene must be from 0 to {SCENES - 1}, not {scene}")
    videos = len(scenes)
    device = pipe.transformer.device
    noise, text = torch.randn(videos, 3, *size, generator=torch.Generator().manual_seed(seed)), prompts().to(device)
    video = pipe(
        prompt_embeds=text[scenes],
        negative_prompt_embeds=text[-1].expand(videos, -1, -1),
        latents=noise.to(device),
        num_inference_steps=steps,
        guidance_scale=guidance,
        output_type="latent",
    ).frames
    return (video / PIXEL_SCALE).clamp(-1, 1)
