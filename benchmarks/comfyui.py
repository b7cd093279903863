"""One step of Wan 1.3B in ComfyUI's own sampler, through the node's patch and with ComfyUI's dense attention.

The weights are random, which shows speed and never quality. ComfyUI's requirements must be installed.
"""

import argparse
import itertools
import statistics
import sys
import time
from typing import Any

import torch

from benchmarks.timing import print_machine, print_ratios, synchronize
from sparse_compile.integrations.comfyui.patch import apply_patch
from sparse_compile.integrations.comfyui.sampling import story_of
from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.runtime.calls import summary
from sparse_compile.kernels.runtime.observers import Log
from sparse_compile.schedule.steps import Schedule

WAN = {"dim": 1536, "ffn_dim": 8960, "num_heads": 12, "num_layers": 30}, (21, 60, 104)  # 81 frames at 480p
TINY = {"dim": 128, "ffn_dim": 128, "num_heads": 2, "num_layers": 2}, (5, 32, 32)
STEPS = 4  # of a timed pass, in which the tokens are ordered once, as in any four steps
KEEP = 0.125


def wan(config: dict[str, int]) -> Any:
    from comfy import model_management, model_patcher, supported_models

    device = model_management.get_torch_device()
    described = supported_models.WAN21_T2V(config | {"in_dim": 16, "out_dim": 16})
    described.set_inference_dtype(torch.bfloat16 if device.type == "cuda" else torch.float32, None)
    model = described.get_model({}, device=device)
    for name, weight in model.diffusion_model.named_parameters():
        is_gain = "norm" in name and name.endswith("weight")
        weight.fill_(1) if is_gain else weight.normal_(std=0.02)
    return model_patcher.ModelPatcher(model, device, device)


def sample(model: Any, size: tuple[int, ...], steps: int) -> tuple[float, torch.Tensor]:
    """The mean milliseconds of a step, from the sampler's start, and the latent. There is no guidance."""
    from comfy import samplers

    euler, times = samplers.sampler_object("euler"), []

    def note(*_: Any) -> None:
        synchronize()
        times.append(time.perf_counter())

    def timed(*args: Any, **kwargs: Any) -> torch.Tensor:
        note()  # the model is loaded by now
        return euler.sampler_function(*args, **kwargs)

    torch.manual_seed(0)
    noise, text = torch.randn(1, 16, *size), [[torch.randn(1, 512, 4096), {}]]
    sigmas = samplers.calculate_sigmas(model.get_model_object("model_sampling"), "simple", steps)
    arguments = (model, noise, text, text, 1.0, model.load_device, samplers.KSAMPLER(timed), sigmas)
    latent = samplers.sample(*arguments, latent_image=torch.zeros_like(noise), callback=note, disable_pbar=True)
    return 1e3 * statistics.mean(then - now for now, then in itertools.pairwise(times)), latent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", help="ComfyUI's folder")
    parser.add_argument("--tiny", action="store_true", help="a small model, to try the script")
    arguments = parser.parse_args()
    sys.path.insert(0, arguments.checkout)
    from comfy.cli_args import args

    args.cpu = not torch.cuda.is_available()
    from comfy.ldm.modules.attention import optimized_attention

    print_machine("cpu" if args.cpu else "cuda")
    config, size = TINY if arguments.tiny else WAN
    settings, schedule = parse({"keep": KEEP, "min_tokens": 1024 if arguments.tiny else None}), Schedule(dense_steps=0)
    dense = wan(config)
    models = {
        optimized_attention.__name__: dense,
        "sparse": apply_patch(dense, settings, schedule),
        "sparse with a report": apply_patch(dense, settings, schedule, make_log=Log),
    }
    for model, steps in zip(models.values(), (1, STEPS, STEPS)):  # kernels compile, and launches are taped
        story = story_of(sample(model, size, steps)[1])
    print(summary(story.calls if story else []), flush=True)
    times: dict[str, list[float]] = {name: [] for name in models}
    for name in (*models, *reversed(models)):
        times[name].append(sample(models[name], size, STEPS)[0])
    title = f"{'A tiny Wan' if arguments.tiny else 'Wan 1.3B'}, {size[0] * size[1] * size[2] // 4:,} tokens"
    print_ratios(f"{title}, one step, keep {KEEP}", {name: statistics.mean(own) for name, own in times.items()})


if __name__ == "__main__":
    with torch.inference_mode():
        main()
