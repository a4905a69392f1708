"""Noise corruptions of uint8 images (B, 3, H, W), sampled independently for every channel of every pixel."""

from functools import cache

import torch
from torch import Tensor

from vitproof.corruptions.filters import quantize_to_uint8
from vitproof.corruptions.rng import BITS_PER_SAMPLE, OUTCOME_COUNT, BatchRng, compute_bin_midpoints, gather_values

# 4,096 quantiles for each of the 256 levels make a 1 MB table, which fits in the CPU cache.
_SHOT_NOISE_BITS = 12


def add_gaussian_noise(images: Tensor, rng: BatchRng, sigma: float) -> Tensor:
    """Add normal noise of standard deviation `sigma`, on the [0, 1] scale."""
    return images.float().add_(rng.sample_normal(*images.shape[1:]), alpha=255 * sigma)


def add_speckle_noise(images: Tensor, rng: BatchRng, sigma: float) -> Tensor:
    """Add normal noise whose standard deviation is `sigma` times each value."""
    images = images.float()
    return images.addcmul(images, rng.sample_normal(*images.shape[1:]), value=sigma)


def add_shot_noise(images: Tensor, rng: BatchRng, photon_count: int) -> Tensor:
    """Replace each value with a rescaled Poisson sample, whose rate is `photon_count` for the value 255."""
    quantile_indices = rng.sample_bits(*images.shape[1:]).bitwise_right_shift_(BITS_PER_SAMPLE - _SHOT_NOISE_BITS)
    table_indices = quantile_indices.add_(images.int(), alpha=1 << _SHOT_NOISE_BITS)
    return gather_values(_build_shot_noise_table(photon_count, images.device), table_indices)


def add_impulse_noise(images: Tensor, rng: BatchRng, probability: float) -> Tensor:
    """Replace each value with 0 or 255, each with half of `probability`."""
    impulses = gather_values(_build_impulse_table(probability, images.device), rng.sample_bits(*images.shape[1:]))
    return images.float().add_(impulses)


@cache
def _build_shot_noise_table(photon_count: int, device: torch.device) -> Tensor:
    """Build the uint8 output for each (input level, quantile), flattened from shape (256, 4096)."""
    rates = torch.linspace(0, photon_count, 256, dtype=torch.float64, device="cpu")
    # Counts of photon_count or more are clipped to 255, so the CDF is required only below that count.
    poisson_cdf = torch.special.gammaincc(rates.new_tensor(range(photon_count)) + 1, rates[:, None])
    counts = torch.searchsorted(poisson_cdf, compute_bin_midpoints(1 << _SHOT_NOISE_BITS).repeat(256, 1))
    return quantize_to_uint8(counts * 255 / photon_count).flatten().to(device)


@cache
def _build_impulse_table(probability: float, device: torch.device) -> Tensor:
    """Build the additive noise (OUTCOME_COUNT,) for each random outcome: 0, or +/-255, which saturates any value."""
    midpoints = compute_bin_midpoints(OUTCOME_COUNT)
    is_salt, is_pepper = midpoints > 1 - probability / 2, midpoints < probability / 2
    return (255 * (is_salt.float() - is_pepper.float())).to(device)
