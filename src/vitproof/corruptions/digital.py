"""Warping, resampling and compression corruptions of uint8 images (B, 3, H, W)."""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vitproof.corruptions.filters import apply_gaussian_filter, downsample_and_upsample
from vitproof.corruptions.rng import BatchRng
from vitproof.errors import InputError

_MAX_JPEG_SIZE = 65_500


def apply_pixelation(images: Tensor, rng: BatchRng, scale: float) -> Tensor:
    """Downsample by `scale` with a box filter, and upsample to the original size."""
    return downsample_and_upsample(images, scale)


def apply_jpeg_compression(images: Tensor, rng: BatchRng, quality: int) -> Tensor:
    """Encode as JPEG at `quality` and decode, on the CPU. Raise InputError if H or W exceeds the JPEG limit."""
    height, width = images.shape[2:]
    if max(height, width) > _MAX_JPEG_SIZE:
        raise InputError(
            f"JPEG supports at most {_MAX_JPEG_SIZE} pixels per axis, got {height} x {width}. Resize the images first."
        )
    outputs = np.empty(images.shape, np.uint8)
    # OpenCV calls libjpeg with the same settings as Pillow, and converts the memory layout faster.
    for image, output in zip(images.cpu().numpy(), outputs, strict=True):
        _, encoded = cv2.imencode(".jpg", cv2.merge(list(image[::-1])), [cv2.IMWRITE_JPEG_QUALITY, quality])
        decoded = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
        assert decoded is not None
        output[::-1] = cv2.split(decoded)
    return torch.from_numpy(outputs).to(images.device)


def apply_elastic_transform(
    images: Tensor, rng: BatchRng, amplitude: float, sigma: float, affine_jitter: float, reference_size: int
) -> Tensor:
    """Warp by a random affine transform, then by a smooth random displacement field.

    `affine_jitter` bounds the displacement of the control points. The field is uniform noise, smoothed by `sigma` and
    scaled by `amplitude`. All three are in multiples of `reference_size` pixels.
    """
    height, width = images.shape[2:]
    x = torch.arange(width, dtype=torch.float32, device=images.device)
    y = torch.arange(height, dtype=torch.float32, device=images.device)[:, None]

    max_displacement = affine_jitter * reference_size
    matrices = _solve_inverse_affine(height, width, rng.sample_host_uniform(-max_displacement, max_displacement, 3, 2))
    x_coefficients, y_coefficients, shifts = torch.from_numpy(matrices).to(images.device)[..., None, None].unbind(1)
    warped = _sample_bilinear(images.float(), x_coefficients * x + (y_coefficients * y + shifts), align_corners=True)

    noise = rng.sample_uniform(2, height, width)
    coordinates = apply_gaussian_filter(
        noise, sigma * reference_size, truncate=3, padding_mode="symmetric"
    ).contiguous()
    coordinates *= amplitude * reference_size
    coordinates[:, 0] += x
    coordinates[:, 1] += y
    return _sample_bilinear(warped, coordinates, align_corners=False)


def _solve_inverse_affine(height: int, width: int, displacements: np.ndarray) -> np.ndarray:
    """Return matrices (B, 3, 2) from (x, y, 1) to source coordinates, given control point `displacements` (B, 3, 2)."""
    half_size = max(1, min(height, width) // 3)
    control_points = np.array([width // 2, height // 2]) + half_size * np.array([[1, 1], [1, -1], [-1, -1]])
    displaced_points = np.concatenate([control_points + displacements, np.ones((len(displacements), 3, 1))], axis=2)
    return np.linalg.solve(displaced_points, control_points[None]).astype(np.float32)


def _sample_bilinear(images: Tensor, coordinates: Tensor, align_corners: bool) -> Tensor:
    """Sample `images` at pixel `coordinates` (B, 2, H, W), in (x, y) order, with reflection padding.

    The reflection axis is the center of the border pixel if `align_corners`, and its outer edge otherwise.
    """
    grid_components = []
    for axis_coordinates, size in zip(coordinates.unbind(1), (images.shape[3], images.shape[2]), strict=True):
        extent = max(1, size - 1) if align_corners else size
        grid_components.append((axis_coordinates - (size - 1) / 2).mul_(2 / extent))
    grid = torch.stack(grid_components, dim=3)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=align_corners)
