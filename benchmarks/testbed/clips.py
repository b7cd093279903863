"""The training data: three videos and ten photographs under a moving camera, with cut-outs that move across them."""

import pathlib

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.testbed.model import SCENES, SIZE

FRAMES = SIZE[0]
PHOTOGRAPHS = (  # in scikit-image's data
    *("astronaut", "coffee", "chelsea", "rocket", "camera", "brick", "coins"),
    *("immunohistochemistry", "hubble_deep_field", "retina"),
)
VIDEOS = SCENES - len(PHOTOGRAPHS)
SHORT_SIDE = 288  # larger scenes are shrunk to this


def read_scenes(folder: pathlib.Path, device: str) -> list[Tensor]:
    """Each is (frames, 3, height, width) in [-1, 1]. The videos come first."""
    import imageio.v3
    import skimage.data

    if len(videos := sorted(folder.glob("*.mp4"))) != VIDEOS:
        raise ValueError(f"{folder} must hold {VIDEOS} files that end in .mp4, not {len(videos)}")
    scenes = [torch.tensor(imageio.v3.imread(path, plugin="pyav")) for path in videos]
    for name in PHOTOGRAPHS:
        pixels = torch.tensor(getattr(skimage.data, name)())
        scenes.append(torch.atleast_3d(pixels).expand(1, -1, -1, 3))
    return [_shrunk(scene.to(device).permute(0, 3, 1, 2) / 127.5 - 1) for scene in scenes]


def clip(scenes: list[Tensor], scene: int) -> Tensor:
    """A random one of this scene: fp16 (3, frames, height, width), in [-1, 1]."""
    video = _filmed(scenes[scene])
    for _ in range(_below(3)):
        video = _with_cut_out(video, scenes[_below(SCENES)][:1])
    tinted = video * (1 + 0.2 * _uniform(video, 1, 3, 1, 1)) + 0.1 * _uniform(video, 1)
    return tinted.clamp(-1, 1).transpose(0, 1).half()


def _shrunk(scene: Tensor) -> Tensor:
    factor = min(1, SHORT_SIDE / min(scene.shape[2:]))
    return F.interpolate(scene, scale_factor=factor, mode="bilinear", antialias=True)


def _filmed(scene: Tensor) -> Tensor:
    """Every second frame, through a camera that pans and zooms."""
    start, times = _below(max(1, len(scene) - 2 * FRAMES)), _times(scene)
    frames = scene[(start + 2 * torch.arange(FRAMES, device=scene.device)).clamp(max=len(scene) - 1)]
    square = scene.new_tensor([min(scene.shape[2:]) / side for side in (scene.shape[3], scene.shape[2])])
    half = (0.65 + 0.2 * _uniform(scene, 1)) * (1 + 0.08 * _uniform(scene, 1) * times) * square
    centre = _uniform(scene, 2) * (1 - half.mean(0)) + 0.25 * _uniform(scene, 1) * _uniform(scene, 2) * times * half
    return _sampled(frames, _view(half, centre))


def _with_cut_out(video: Tensor, picture: Tensor) -> Tensor:
    """An ellipse of the picture, with a soft edge, drifts over the video."""
    centre = 0.7 * _uniform(video, 2) + 0.4 * _uniform(video, 2) * _times(video)
    grid = _view(torch.ones_like(centre), centre)
    inside = ((1 - (grid / (0.3 + 0.15 * _uniform(video, 2))).norm(dim=3)) * 20).clamp(0, 1)[:, None]
    return video.lerp(_sampled(picture.expand(FRAMES, -1, -1, -1), 0.7 * grid + 0.4 * _uniform(video, 2)), inside)


def _view(half: Tensor, centre: Tensor) -> Tensor:
    """Where each pixel looks, from each frame's half-size and centre, as (x, y) in [-1, 1]."""
    affine = torch.cat([torch.diag_embed(half), centre[..., None]], 2)
    return F.affine_grid(affine, [FRAMES, 3, *SIZE[1:]], align_corners=False)


def _sampled(frames: Tensor, grid: Tensor) -> Tensor:
    return F.grid_sample(frames, grid, padding_mode="reflection", align_corners=False)


def _times(like: Tensor) -> Tensor:
    return torch.linspace(-1, 1, FRAMES, device=like.device)[:, None]


def _uniform(like: Tensor, *shape: int) -> Tensor:
    return torch.rand(shape, device=like.device) * 2 - 1


def _below(count: int) -> int:
    return int(torch.randint(count, ()))
