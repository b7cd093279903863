"""What a pipeline returned, as frames that can be compared and shown, whatever its `output_type`."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SHOWN_FRAMES = 4
SHOWN_SIZE = 512  # pixels along the longer side, at most


class Frames:
    """The first of a pipeline's results. Tensors are latents, unless `output_type` is "pt"."""

    def __init__(self, output: Any, output_type: str | None) -> None:
        result = _first_result(output)
        self.are_latents = isinstance(result, Tensor) and output_type != "pt"
        if isinstance(result, Tensor):
            result = result.detach().cpu()
            if result.dim() < 4:  # packed tokens, or sound
                result = result.reshape(len(result), 1, -1, 1)
            else:
                result = result.movedim(1 if self.are_latents else -3, -1)
        is_batch = isinstance(result, (list, tuple)) or getattr(result, "ndim", 0) > 3
        self.samples = [list(_frames(sample)) for sample in (result if is_batch else [result])]
        self.frames = [frame for sample in self.samples for frame in sample]
        if not self.frames:
            raise ValueError(f"the pipeline returned no frames, images or latents, but a {type(result).__name__}")
        self.is_picture = min(_floats(self.frames[0]).shape[:2]) > 1

    def limits(self) -> tuple[float, float]:
        if not self.are_latents:
            return 0.0, 1.0
        return min(float(x.min()) for x in self.frames), max(float(x.max()) for x in self.frames)

    def psnr(self, dense: "Frames") -> float:
        """Returns the PSNR in dB, over all frames at once. The peak is white, or the range of the dense latents."""
        return _psnr(self.frames, dense.frames, *dense.limits())

    def psnr_by_sample(self, dense: "Frames") -> list[float]:
        """Does the same for each video or image of the batch."""
        limits = dense.limits()
        return [_psnr(own, wanted, *limits) for own, wanted in zip(self.samples, dense.samples, strict=True)]

    def contrast(self) -> float:
        """Returns the standard deviation within the frames of the sample that varies most."""
        variances = (torch.stack([_floats(x).var((0, 1), correction=0) for x in own]).mean() for own in self.samples)
        return math.sqrt(max(map(float, variances)))

    def shown(self, dense: "Frames") -> dict[int, Tensor]:
        """Returns a few frames by their numbers, as bytes (height, width, 3). Of latents, the first channels."""
        count, (low, high), pictures = len(self.frames), dense.limits(), {}
        for number in torch.linspace(0, count - 1, min(count, SHOWN_FRAMES) * self.is_picture).round().int().tolist():
            x = _floats(self.frames[number]).movedim(-1, 0)
            x = x[:3] if len(x) >= 3 else x[:1].expand(3, -1, -1)
            if (shrink := max(x.shape[1:]) / SHOWN_SIZE) > 1:
                x = F.adaptive_avg_pool2d(x, [max(1, round(size / shrink)) for size in x.shape[1:]])  # type: ignore
            x = ((x - low) / (high - low)).nan_to_num(0).clamp(0, 1)
            pictures[number] = x.mul(255).round().byte().movedim(0, -1).contiguous()
        return pictures


def _psnr(frames: list[Any], dense: list[Any], low: float, high: float) -> float:
    pairs = zip(map(_floats, frames), map(_floats, dense), strict=True)
    lost = torch.stack([(own - wanted).square().mean().double() for own, wanted in pairs]).mean()
    return float(10 * torch.log10((high - low) ** 2 / lost)) if lost else math.inf


def _first_result(output: Any) -> Any:
    for name in ("frames", "videos", "images", "latents"):  # the state of a modular pipeline has many
        if (found := getattr(output, name, None)) is not None:
            return found
    if isinstance(output, Mapping) and output:
        return next(iter(output.values()))
    return output[0] if isinstance(output, tuple) and output else output


def _frames(result: Any) -> Iterator[Any]:
    """Each is (height, width, channels), or a PIL image. They stay as they are: a video in floats is large."""
    if isinstance(result, (list, tuple)) or getattr(result, "ndim", 0) > 3:
        for part in result:
            yield from _frames(part)
    elif isinstance(result, Tensor) or hasattr(result, "__array_interface__"):
        yield result


def _floats(frame: Any) -> Tensor:
    if not isinstance(frame, Tensor):
        import numpy  # which diffusers needs

        frame = torch.from_numpy(numpy.array(frame))
    frame = torch.atleast_3d(frame)
    return frame / 255 if frame.dtype == torch.uint8 else frame.float()
