"""Whether a tuned profile holds on other videos: tunes the testbed on one, and tries ten unseen scenes and seeds.

python -m benchmarks.tune --testbed weights.safetensors

It fails unless 9 in 10 are within 1 dB of the goal or above it, with at least half of attention's work skipped.
"""

import argparse
import pathlib
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
from diffusers import WanPipeline
from torch import Tensor

import sparse_compile as sc
from benchmarks.testbed import model
from benchmarks.timing import print_machine
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.runtime.observers import Log

TOLERANCE, SHARE, LEAST_SKIPPED = 1.0, 0.9, 0.5


class Pixels(WanPipeline):
    """Returns the testbed's pixels as a pipeline with a VAE would, so that a PSNR has its usual peak."""

    def __call__(self, scenes: Sequence[int], seed: int, steps: int, size: Sequence[int], output_type: str) -> Any:
        device = self.transformer.device
        noise = torch.randn(len(scenes), 3, *size, generator=torch.Generator().manual_seed(seed))
        text = model.prompts().to(device)
        output = super().__call__(
            prompt_embeds=text[list(scenes)],
            negative_prompt_embeds=text[[-1] * len(scenes)],
            latents=noise.to(device),
            num_inference_steps=steps,
            guidance_scale=3.0,
            output_type="latent",
        )
        output.frames = (output.frames.float() / model.PIXEL_SCALE / 2 + 0.5).clamp(0, 1).transpose(1, 2)
        return output


def psnrs(videos: Tensor, dense: Tensor) -> Tensor:
    return -10 * (videos - dense).square().flatten(1).mean(1).log10().cpu()


def main(command: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--testbed", type=pathlib.Path, required=True, help="weights from benchmarks.testbed.train")
    parser.add_argument("--psnr", type=float, default=35.0)
    parser.add_argument("--scenes", type=int, nargs="+", default=[0], help="to tune on, as one batch")
    parser.add_argument("--unseen", type=int, default=10, help="how many of the other scenes to try, as one batch")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--size", type=int, nargs=3, default=model.SIZE, help="frames, height and width")
    parser.add_argument("--min-tokens", type=int, default=4096, help="three heads are too few to go sparse by default")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(command)
    unseen = [scene for scene in range(model.SCENES) if scene not in arguments.scenes][: arguments.unseen]
    shared = {"steps": arguments.steps, "size": arguments.size, "output_type": "pt"}

    print_machine(arguments.device)
    pipe, start = Pixels(**model.pipeline(arguments.testbed, arguments.device).components), time.perf_counter()
    pipe.set_progress_bar_config(disable=True)
    profile = sc.tune(pipe, psnr=arguments.psnr, min_tokens=arguments.min_tokens)(arguments.scenes, seed=0, **shared)
    print(f"{profile}\nTuned in {time.perf_counter() - start:.0f} s", flush=True)

    dense = pipe(unseen, seed=1, **shared).frames
    with context.observed_by(log := Log.sampling()):
        found = psnrs(sc.enable(pipe, profile=profile)(unseen, seed=1, **shared).frames, dense)
    print(log.summary())
    print("PSNR by scene: " + ", ".join(f"{scene}: {psnr:.1f}" for scene, psnr in zip(unseen, found.tolist())))
    held = int((found >= arguments.psnr - TOLERANCE).sum())
    print(f"{held} of {len(unseen)} are within {TOLERANCE:g} dB of {arguments.psnr:g} dB or above it")
    if profile.reached is not None and len(arguments.scenes) == 1:
        shifted = found - found[:, None] + profile.reached  # if another target moved all scenes alike
        counts = (shifted >= arguments.psnr - TOLERANCE).sum(1).tolist()
        print(f"Estimated for tuning on each of those scenes instead: {counts}")
    return int(held < SHARE * len(unseen) or not log.gain().skipped >= LEAST_SKIPPED)


if __name__ == "__main__":
    sys.exit(main())
