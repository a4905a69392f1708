"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), which pair sample i of a batch with sample B - 1 - i."""

import math
import random

import torch
from torch import Generator, Tensor

from vitproof.config.schema import MixingConfig
from vitproof.runtime.device import to_device


def sample_mixing_mask(
    height: int, width: int, config: MixingConfig, generator: Generator | None = None
) -> Tensor | None:
    """Sample the per-pixel weight (height, width) of the original image, or return None for an unmixed batch."""
    methods = [method for method, alpha in (("mixup", config.mixup_alpha), ("cutmix", config.cutmix_alpha)) if alpha]
    if not methods:
        return None
    # torch.distributions.Beta accepts no generator, so seed a standard-library one.
    rng = random.Random(int(torch.randint(2**62, (), generator=generator)))
    if rng.random() >= config.probability:
        return None
    if rng.choice(methods) == "mixup":
        return torch.full((height, width), rng.betavariate(config.mixup_alpha, config.mixup_alpha))

    cut_ratio = math.sqrt(1 - rng.betavariate(config.cutmix_alpha, config.cutmix_alpha))
    mask = torch.ones(height, width)
    mask[_sample_cut_slice(height, cut_ratio, rng), _sample_cut_slice(width, cut_ratio, rng)] = 0
    return mask


def mix_with_reversed_batch(batch: Tensor, weight: Tensor) -> Tensor:
    """Return `weight * batch + (1 - weight) * batch.flip(0)`.

    `weight` is the mixing mask (H, W) for images (B, C, H, W), and its mean for label distributions (B, K).
    """
    return torch.lerp(batch.flip(0), batch, to_device(weight, batch.device, batch.dtype))


def _sample_cut_slice(size: int, cut_ratio: float, rng: random.Random) -> slice:
    """Sample one axis of the CutMix box: a uniform center and a length of `size * cut_ratio` before clipping."""
    center, half_length = rng.randrange(size), int(size * cut_ratio) // 2
    return slice(max(center - half_length, 0), center + half_length)
