"""Real inputs for the pretrained models."""

import torch
import torch.nn.functional as F
from torch import Tensor

PHOTOGRAPHS = ("astronaut", "coffee", "chelsea", "rocket")  # in scikit-image's data; all CC0 or public domain
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DINOV2 = "facebook/dinov2-small"


def normalised(pixels: Tensor, side: int) -> Tensor:
    """Bytes (images, height, width, 3), cropped to a square and resized, with ImageNet's normalisation."""
    x, size = pixels.permute(0, 3, 1, 2) / 255, min(pixels.shape[1:3])
    x = x.narrow(2, (x.shape[2] - size) // 2, size).narrow(3, (x.shape[3] - size) // 2, size)
    x = F.interpolate(x, size=side, mode="bicubic", antialias=True)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (x - mean) / deviation


def photograph(name: str, patches: int) -> Tensor:
    """A sample photograph, or a file, as `patches` x `patches` of DINOv2's patches."""
    import skimage

    pixels = getattr(skimage.data, name)() if name in PHOTOGRAPHS else skimage.io.imread(name)[..., :3]
    return normalised(torch.tensor(pixels)[None], 14 * patches)


def cosine(a: Tensor, b: Tensor) -> float:
    """The mean over tokens."""
    return float(F.cosine_similarity(a.float(), b.float(), dim=-1).mean())
