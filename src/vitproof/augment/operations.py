"""The image operations of RandAugment and AugMix, named as in torchvision.

Each applies the same parameters to all uint8 `images` (B, C, H, W) and returns a new tensor of that shape. Geometric
operations use nearest-neighbor interpolation and fill with zeros.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from vitproof.errors import InputError
from vitproof.preprocessing import IMAGE_MODES

type Matrix2x2 = tuple[tuple[float, float], tuple[float, float]]


def translate_x(images: Tensor, offset: int) -> Tensor:
    """Shift the images right by `offset` pixels."""
    return F.pad(images, (offset, -offset))


def translate_y(images: Tensor, offset: int) -> Tensor:
    """Shift the images down by `offset` pixels."""
    return F.pad(images, (0, 0, offset, -offset))


def shear_x(images: Tensor, slope: float) -> Tensor:
    """Shift each row left by `slope` times its distance from the top edge."""
    height, width = images.shape[-2:]
    padding = math.ceil(abs(slope) * height)
    padded = F.pad(images, (padding, padding))
    # Each output row is a contiguous window of the padded input. Copying windows is much faster than a general warp.
    windows = padded.flatten().unfold(0, width, 1)
    row_starts = torch.arange(padding, padded.numel(), padded.shape[-1], device=images.device).view(-1, height)
    window_indices = row_starts + _compute_row_shifts(slope, height, images.device)
    return windows.index_select(0, window_indices.flatten()).view(images.shape)


def shear_y(images: Tensor, slope: float) -> Tensor:
    """Shift each column up by `slope` times its distance from the left edge."""
    return _warp_affine(images, ((1, 0), (slope, 1)), center=(0, 0))


def rotate(images: Tensor, degrees: float) -> Tensor:
    """Rotate the images counterclockwise about their center by `degrees`."""
    height, width = images.shape[-2:]
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return _warp_affine(images, ((cosine, -sine), (sine, cosine)), center=(width / 2, height / 2))


def posterize(images: Tensor, bits: int) -> Tensor:
    """Keep the `bits` most significant bits of every value."""
    return images & (256 - (256 >> bits))


def solarize(images: Tensor, threshold: int) -> Tensor:
    """Invert the values at or above `threshold`."""
    if threshold == 0:
        return ~images
    # This equals `images >= threshold`, which is 20 times slower for uint8 on a CPU.
    mask = images.clamp(threshold - 1, threshold).sub_(threshold - 1)
    return mask.mul_(255).bitwise_xor_(images)


def autocontrast(images: Tensor) -> Tensor:
    """Rescale each non-constant channel to the range [0, 255]."""
    minimum = images.amin((2, 3), keepdim=True)
    value_range = images.amax((2, 3), keepdim=True) - minimum
    minimum *= value_range > 0
    # The extra 0.001 prevents rounding error from truncating an integer result to the level below.
    gain = torch.where(value_range > 0, 255.001 / value_range, 1)
    return truncate_to_uint8((images - minimum).float().mul_(gain))


def equalize(images: Tensor) -> Tensor:
    """Equalize the histogram of each channel, as `PIL.ImageOps.equalize` does."""
    values = images.flatten(2).long()
    histogram = values.new_zeros((*values.shape[:2], 256), dtype=torch.int32)
    # Materialize a row of ones: on a CPU, scattering a broadcast scalar takes nearly twice as long.
    histogram.scatter_add_(2, values, histogram.new_ones(values.shape[2]).expand_as(values))
    counts_below = histogram.cumsum(2, dtype=torch.int32) - histogram
    maximum = images.amax((2, 3)).long().unsqueeze(2)
    pixels_per_level = counts_below.gather(2, maximum) // 255
    equalized = (counts_below + pixels_per_level // 2).div_(pixels_per_level.clamp(min=1), rounding_mode="trunc")
    lookup_table = torch.where(pixels_per_level > 0, equalized.clamp_(max=255), torch.arange(256, device=images.device))
    return lookup_table.byte().gather(2, values).view(images.shape)


def truncate_to_uint8(values: Tensor) -> Tensor:
    """Truncate floating-point `values` in [0, 256) to uint8."""
    # On a CPU these two casts are vectorized, and the direct cast is not.
    return values.short().byte()


def check_images(images: Tensor) -> None:
    """Raise InputError unless `images` is a uint8 tensor of shape (B, C, H, W), where C is 1 or 3."""
    if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] not in IMAGE_MODES:
        raise InputError(
            f"Augmentation requires uint8 images of shape (B, 3, H, W) or (B, 1, H, W), got {images.dtype} "
            f"of shape {tuple(images.shape)}. Augment before normalizing."
        )


def _warp_affine(images: Tensor, matrix: Matrix2x2, center: tuple[float, float]) -> Tensor:
    """Sample the output pixel at p = (x, y) from the input at `center + matrix @ (p - center)`."""
    source_indices, valid_mask = _compute_warp_indices(matrix, center, *images.shape[-2:], images.device)
    flat_images = images.flatten(2)
    return flat_images.gather(2, source_indices.expand_as(flat_images)).mul_(valid_mask).view(images.shape)


# A policy uses at most a few dozen magnitudes, and computing the indices costs more than gathering with them.
@lru_cache(maxsize=64)
def _compute_warp_indices(
    matrix: Matrix2x2, center: tuple[float, float], height: int, width: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the flat source index of each output pixel (H * W,), and a uint8 mask (H * W,) of those in bounds."""
    x, y = _compute_pixel_centers(width) - center[0], _compute_pixel_centers(height).unsqueeze(1) - center[1]
    columns = (center[0] + matrix[0][0] * x + matrix[0][1] * y).floor().long()
    rows = (center[1] + matrix[1][0] * x + matrix[1][1] * y).floor().long()
    valid_mask = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    source_indices = (rows * width + columns) * valid_mask
    return source_indices.flatten().to(device), valid_mask.flatten().byte().to(device)


@lru_cache(maxsize=64)
def _compute_row_shifts(slope: float, height: int, device: torch.device) -> Tensor:
    """Return the integer shift (height,) of each row under a horizontal shear by `slope`."""
    return (slope * _compute_pixel_centers(height) + 0.5).floor().long().to(device)


def _compute_pixel_centers(size: int) -> Tensor:
    """Return float64 coordinates (size,) along one axis, on the CPU so that source indices are device-independent."""
    return torch.arange(size, dtype=torch.float64, device="cpu") + 0.5
