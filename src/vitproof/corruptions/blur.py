"""Blur corruptions of uint8 images (B, 3, H, W). Lengths are in pixels."""

from functools import cache

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vitproof.corruptions.filters import (
    apply_gaussian_filter,
    apply_motion_filter,
    correlate_fft,
    quantize_to_uint8,
    zoom_center,
)
from vitproof.corruptions.rng import BatchRng, gather_values

# Each link extends a glass blur copy chain with probability below 1/2, so in practice no chain exceeds 2^6 links.
# A fixed iteration count avoids the device synchronization of a convergence test.
_POINTER_JUMP_COUNT = 6


def apply_gaussian_blur(images: Tensor, rng: BatchRng, sigma: float) -> Tensor:
    """Convolve with a Gaussian kernel of standard deviation `sigma`."""
    return apply_gaussian_filter(images.float(), sigma)


def apply_defocus_blur(images: Tensor, rng: BatchRng, radius: float, antialias_sigma: float) -> Tensor:
    """Convolve with a disk of `radius`, antialiased by a Gaussian of standard deviation `antialias_sigma`."""
    return correlate_fft(images.float(), *_build_disk_kernel(radius, antialias_sigma), "reflect")


def apply_motion_blur(images: Tensor, rng: BatchRng, radius: int, sigma: float) -> Tensor:
    """Apply a motion filter of `radius` and `sigma` at a random angle within 45 degrees of the horizontal."""
    return apply_motion_filter(images.float(), radius, sigma, rng.sample_host_uniform(-45, 45))


def apply_zoom_blur(images: Tensor, rng: BatchRng, max_zoom: float, zoom_step: float) -> Tensor:
    """Average each image with its center zooms by factors from 1 to `max_zoom`, in increments of `zoom_step`."""
    images = images.float()
    zoom_factors = [1 + index * zoom_step for index in range(round((max_zoom - 1) / zoom_step) + 1)]
    zoomed_sum = zoom_center(images, zoom_factors[0])
    for zoom_factor in zoom_factors[1:]:
        zoomed_sum += zoom_center(images, zoom_factor)
    return zoomed_sum.add_(images).div_(len(zoom_factors) + 1)


def apply_glass_blur(images: Tensor, rng: BatchRng, sigma: float, max_offset: int, iterations: int) -> Tensor:
    """Blur by `sigma`, copy each pixel from a random one within `max_offset` `iterations` times, and blur again."""
    batch_size, channel_count, height, width = images.shape
    blurred = quantize_to_uint8(apply_gaussian_filter(images.float(), sigma))
    channels = blurred.transpose(0, 1).reshape(channel_count, -1).float()
    if min(height, width) > 2 * max_offset:
        for _ in range(iterations):
            offsets = rng.sample_integers(-max_offset, max_offset, 2, height - 2 * max_offset, width - 2 * max_offset)
            row_offsets, column_offsets = offsets.unbind(1)
            channels = channels.index_select(1, _resolve_copy_sources(row_offsets, column_offsets, max_offset))
    return apply_gaussian_filter(channels.view(channel_count, batch_size, height, width).transpose(0, 1), sigma)


def _resolve_copy_sources(row_offsets: Tensor, column_offsets: Tensor, max_offset: int) -> Tensor:
    """Return the flat source index (B * H * W,) of each pixel after one sequential, in-place pass of copies.

    Both offset tensors have shape (B, H - 2 * max_offset, W - 2 * max_offset).
    """
    width = row_offsets.shape[2] + 2 * max_offset
    flat_offsets = F.pad(column_offsets.add(row_offsets, alpha=width), (max_offset + 1, max_offset - 1) * 2).flatten()
    pixel_indices = torch.arange(len(flat_offsets), dtype=flat_offsets.dtype, device=flat_offsets.device)
    source_indices = pixel_indices + flat_offsets
    # The pass runs in descending index order, so a source with a higher index already holds the value that it copied.
    chain_ends = torch.maximum(source_indices, pixel_indices)
    for _ in range(_POINTER_JUMP_COUNT):
        chain_ends = gather_values(chain_ends, chain_ends)
    return gather_values(source_indices, chain_ends)


@cache
def _build_disk_kernel(radius: float, antialias_sigma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row offsets (1, T), column offsets (1, T) and weights (T,) of the T nonzero defocus taps."""
    half_width = max(8, int(radius))
    row_offsets, column_offsets = np.mgrid[-half_width : half_width + 1, -half_width : half_width + 1]
    disk = row_offsets**2 + column_offsets**2 <= radius**2
    # Do not renormalize: the published kernel sums to slightly more than 1 when the disk touches the grid border.
    weights = cv2.GaussianBlur(disk / disk.sum(), (5, 5) if radius > 8 else (3, 3), antialias_sigma)
    is_nonzero = weights > 0
    return row_offsets[is_nonzero][None], column_offsets[is_nonzero][None], weights[is_nonzero]
