"""Filtering and resampling of images (B, C, H, W), float32 unless noted. An image may be smaller than the kernel."""

import math
from functools import lru_cache
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from scipy.fft import next_fast_len
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn import functional as F

# As in numpy.pad, the row `abc` continues as `ccc`, `bab` or `cba`.
type PaddingMode = Literal["edge", "reflect", "symmetric"]

# This exceeds the rounding error of the float32 filters, which would otherwise truncate a constant 200 to 199.
_ROUNDING_EPSILON = 1e-3


def quantize_to_uint8(values: Tensor) -> Tensor:
    """Clip `values` to [0, 255] and round them down to uint8."""
    if values.dtype == torch.uint8:
        return values
    # On a CPU, only the casts to and from int16 are vectorized.
    return (values + _ROUNDING_EPSILON).clamp_(0, 255).short().byte()


def apply_gaussian_filter(
    images: Tensor, sigma: float, truncate: float = 4, padding_mode: PaddingMode = "edge"
) -> Tensor:
    """Convolve with a Gaussian kernel of standard deviation `sigma` and radius `truncate * sigma`."""
    radius = int(truncate * sigma + 0.5)
    if radius == 0:
        return images
    vertical, horizontal = (
        _build_gaussian_operator(size, sigma, radius, padding_mode, images.device) for size in images.shape[2:]
    )
    return _apply_separable_filter(images, vertical, horizontal)


def zoom_center(images: Tensor, factor: float) -> Tensor:
    """Upsample the center crop bilinearly by `factor`, preserving the shape of `images`."""
    vertical, horizontal = (_build_zoom_operator(size, factor, images.device) for size in images.shape[2:])
    return _apply_separable_filter(images, vertical, horizontal)


def downsample_and_upsample(images: Tensor, scale: float) -> Tensor:
    """Resize uint8 `images` by `scale` and back to their original size, both with Pillow's box filter."""
    batch_size, channel_count, height, width = images.shape
    downsample_rows, row_indices = _build_box_resampling(height, scale, images.device)
    downsample_columns, column_indices = _build_box_resampling(width, scale, images.device)
    # Pillow rounds after each axis. Transposing the last axis is the costly step, so it runs on downsampled data only.
    reduced_height = (
        downsample_rows(images.flatten(0, 1).transpose(0, 1).float()).add_(0.5 + _ROUNDING_EPSILON).floor_()
    )
    downsampled = quantize_to_uint8(downsample_columns(reduced_height.transpose(0, 2)).add_(0.5))
    full_width = downsampled.index_select(0, column_indices).permute(1, 2, 0).contiguous()
    return full_width.index_select(1, row_indices).view(batch_size, channel_count, height, width)


def apply_motion_filter(images: Tensor, radius: int, sigma: float, degrees: np.ndarray) -> Tensor:
    """Correlate image i with a one-sided Gaussian line kernel of `2 * radius + 1` taps at the angle `degrees[i]`."""
    distances = np.arange(2 * radius + 1)
    angles = np.radians(degrees)[:, None]
    row_offsets = np.rint(distances * np.sin(angles)).astype(int)
    column_offsets = np.rint(distances * np.cos(angles)).astype(int)
    return correlate_fft(images, row_offsets, column_offsets, _compute_gaussian_weights(distances, sigma), "edge")


def correlate_fft(
    images: Tensor, row_offsets: np.ndarray, column_offsets: np.ndarray, weights: np.ndarray, padding_mode: PaddingMode
) -> Tensor:
    """Correlate by FFT with the T taps `weights` (T,) at `row_offsets` and `column_offsets`, both (B or 1, T)."""
    height, width = images.shape[2:]
    row_indices = _compute_fft_padding_indices(height, row_offsets, padding_mode)
    column_indices = _compute_fft_padding_indices(width, column_offsets, padding_mode)
    padded = images.index_select(2, torch.from_numpy(row_indices).to(images.device))
    padded = padded.flatten(0, 2).index_select(1, torch.from_numpy(column_indices).to(images.device))
    padded = padded.view(*images.shape[:2], len(row_indices), len(column_indices))

    # A product of spectra is a convolution, so flip the kernels. The valid output then starts at kernel_size - 1.
    top, left = np.ptp(row_offsets), np.ptp(column_offsets)
    kernels = np.zeros((len(row_offsets), 1, top + 1, left + 1), np.float32)
    flipped_rows, flipped_columns = row_offsets.max() - row_offsets, column_offsets.max() - column_offsets
    for kernel, tap_rows, tap_columns in zip(kernels[:, 0], flipped_rows, flipped_columns, strict=True):
        np.add.at(kernel, (tap_rows, tap_columns), weights)
    fft_shape = padded.shape[2:]
    spectrum = torch.fft.rfft2(padded).mul_(torch.fft.rfft2(torch.from_numpy(kernels).to(images.device), fft_shape))
    return torch.fft.irfft2(spectrum, fft_shape)[..., top : top + height, left : left + width]


def _compute_fft_padding_indices(size: int, offsets: np.ndarray, padding_mode: PaddingMode) -> np.ndarray:
    """Return the source indices of an axis of `size`, padded for `offsets` and extended to a fast FFT length."""
    fft_length = 8 * next_fast_len(math.ceil((size + np.ptp(offsets)) / 8), real=True)
    return _resolve_padding_indices(np.arange(fft_length) + offsets.min(), size, padding_mode)


def _resolve_padding_indices(indices: np.ndarray, size: int, padding_mode: PaddingMode) -> np.ndarray:
    """Map `indices`, at any distance out of bounds, to [0, size) according to `padding_mode`."""
    if padding_mode == "edge" or size == 1:
        return indices.clip(0, size - 1)
    repeats_edge = padding_mode == "symmetric"
    period = 2 * (size - 1 + repeats_edge)
    indices = indices % period
    return np.minimum(indices, period - repeats_edge - indices)


class _SparseOperator(NamedTuple):
    """A sparse matrix in CSR format that multiplies the first axis of a tensor."""

    column_indices: Tensor
    row_starts: Tensor
    weights: Tensor

    @classmethod
    def from_taps(cls, source_indices: np.ndarray, weights: np.ndarray, device: torch.device) -> Self:
        """Build the operator `y[i] = sum(weights[i] * x[source_indices[i]])` from arrays (output size, T)."""
        rows, columns, weights = np.broadcast_arrays(np.arange(len(source_indices))[:, None], source_indices, weights)
        matrix = csr_array((weights.ravel(), (rows.ravel(), columns.ravel())))
        matrix.eliminate_zeros()
        arrays = matrix.indices.astype(np.int64), matrix.indptr[:-1].astype(np.int64), matrix.data.astype(np.float32)
        return cls(*(torch.from_numpy(array).to(device) for array in arrays))

    def __call__(self, inputs: Tensor) -> Tensor:
        # embedding_bag is a sparse product that every device supports. On a CPU it is faster than conv2d and matmul.
        rows = inputs.contiguous().flatten(1)
        outputs = F.embedding_bag(
            self.column_indices, rows, self.row_starts, mode="sum", per_sample_weights=self.weights
        )
        return outputs.view(-1, *inputs.shape[1:])


def _apply_separable_filter(images: Tensor, vertical: _SparseOperator, horizontal: _SparseOperator) -> Tensor:
    vertically_filtered = vertical(images.permute(2, 0, 1, 3))
    return horizontal(vertically_filtered.permute(3, 1, 2, 0)).permute(1, 2, 3, 0)


def _compute_gaussian_weights(distances: np.ndarray, sigma: float) -> np.ndarray:
    weights = np.exp(-0.5 * (distances / sigma) ** 2)
    return weights / weights.sum()


@lru_cache(maxsize=64)
def _build_gaussian_operator(
    size: int, sigma: float, radius: int, padding_mode: PaddingMode, device: torch.device
) -> _SparseOperator:
    offsets = np.arange(-radius, radius + 1)
    source_indices = _resolve_padding_indices(np.arange(size)[:, None] + offsets, size, padding_mode)
    return _SparseOperator.from_taps(source_indices, _compute_gaussian_weights(offsets, sigma), device)


@lru_cache(maxsize=256)
def _build_zoom_operator(size: int, factor: float, device: torch.device) -> _SparseOperator:
    # Round the crop, the resize and the trim to integers, as the published generator does. At 32 px the shift matters.
    crop_size = math.ceil(size / factor)
    zoomed_size = round(crop_size * factor)
    crop_start, trim_start = (size - crop_size) // 2, (zoomed_size - size) // 2
    coordinates = crop_start + np.linspace(0, crop_size - 1, zoomed_size)[trim_start : trim_start + size]
    lower_indices, fractions = np.divmod(coordinates, 1)
    source_indices = _resolve_padding_indices(lower_indices.astype(int)[:, None] + [0, 1], size, "edge")
    return _SparseOperator.from_taps(source_indices, np.stack([1 - fractions, fractions], axis=1), device)


@lru_cache(maxsize=64)
def _build_box_resampling(size: int, scale: float, device: torch.device) -> tuple[_SparseOperator, Tensor]:
    """Return the operator that downsamples an axis by `scale`, and the indices (size,) that upsample it again."""
    reduced_size = max(1, int(size * scale))
    box_width = size / reduced_size
    centers = (np.arange(reduced_size)[:, None] + 0.5) * box_width
    source_indices = (centers - box_width / 2 + 0.5).astype(int) + np.arange(math.ceil(box_width) + 1)
    distances = (source_indices - centers + 0.5) * (1 / box_width)
    is_in_box = (distances > -0.5) & (distances <= 0.5) & (source_indices < (centers + box_width / 2 + 0.5).astype(int))
    weights = is_in_box / is_in_box.sum(axis=1, keepdims=True)
    downsample = _SparseOperator.from_taps(_resolve_padding_indices(source_indices, size, "edge"), weights, device)
    nearest_indices = ((np.arange(size) + 0.5) * (reduced_size / size)).astype(np.int64)
    return downsample, torch.from_numpy(nearest_indices).to(device)
