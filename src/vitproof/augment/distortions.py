"""The eight primitives: families of random transformations whose parameters are sampled per image.

Each takes float32 `images` (B, C, H, W) in [0, 1], CPU `strengths` (B, 1, 1, 1), where 0 is the identity, and a CPU
`generator`. The output has the shape of `images` and is not clamped to [0, 1]. Lengths are relative to the image size,
so that one setting applies to every input resolution.
"""

import math
from collections.abc import Callable

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from vitproof.config.schema import Primitive
from vitproof.runtime.device import to_device

_HARMONIC_COUNT = 8
_WAVE_COUNT = 3


def apply_warp(images: Tensor, strengths: Tensor, generator: Generator | None) -> Tensor:
    """Displace pixels by a smooth random field that is zero on the image border."""
    harmonics = torch.arange(1.0, _HARMONIC_COUNT + 1)
    noise = torch.randn(len(images), 2, _HARMONIC_COUNT, _HARMONIC_COUNT, generator=generator)
    amplitudes = to_device(0.15 * strengths * noise / (harmonics**2 + harmonics[:, None] ** 2), images.device)
    y, x = _create_coordinates(images)
    frequencies = to_device(math.pi * harmonics, images.device)
    grid = (y * frequencies).sin() @ amplitudes @ (x * frequencies).sin().T
    grid[:, 0] += 2 * x.T - 1
    grid[:, 1] += 2 * y - 1
    # Clamp explicitly, because some supported versions of torch lack padding_mode="border" on MPS.
    return F.grid_sample(images, grid.clamp_(-1, 1).permute(0, 2, 3, 1), align_corners=True)


def apply_tone_curve(images: Tensor, strengths: Tensor, generator: Generator | None) -> Tensor:
    """Map each channel through an independent smooth random curve with fixed points at 0 and 1."""
    harmonics, levels = torch.arange(1.0, _HARMONIC_COUNT + 1), torch.linspace(0, 1, 256)
    noise = torch.randn(*images.shape[:2], _HARMONIC_COUNT, generator=generator)
    amplitudes = 0.25 * strengths[:, 0] * noise / harmonics
    curves = levels + amplitudes @ (math.pi * harmonics[:, None] * levels).sin()
    level_indices = (images * 255).add_(0.5).long().flatten(2)
    return to_device(curves, images.device).gather(2, level_indices).view(images.shape)


def apply_random_filter(images: Tensor, strengths: Tensor, generator: Generator | None) -> Tensor:
    """Convolve with the identity kernel plus Gaussian noise, which may sharpen, emboss or invert."""
    kernels = 0.6 * strengths * torch.randn(len(images), 1, 3, 3, generator=generator)
    kernels[..., 1, 1] += 1
    filtered = _convolve_per_image(images, kernels[:, :, None].expand(-1, images.shape[1], -1, -1, -1), generator)
    return _match_mean_and_std(filtered, images)


def apply_smoothing(images: Tensor, strengths: Tensor, generator: Generator | None) -> Tensor:
    """Convolve with a random non-negative kernel that sums to 1."""
    kernels = torch.rand(len(images), 1, 1, 3, 3, generator=generator).square()
    kernels /= kernels.sum((3, 4), keepdim=True)
    smoothed = _convolve_per_image(images, kernels.expand(-1, images.shape[1], -1, -1, -1), generator)
    return _blend_images(images, smoothed, 2 * strengths)


def remix_channels(images: Tensor, strengths: Tensor, generator: Generator | None) -> Tensor:
    """Convolve with a random cross-channel kernel, which preserves shapes but not colors (Xu et al., 2021)."""
    batch_size, channel_count = images.shape[:2]
    kernels = torch.randn(batch_size, channel_count, channel_count, 3, 3, generator=generator)
    remixed = _match_mean_and_std(_convolve_per_image(images, kernels, generator), images)
    return _blend_images(images, remixed, 1.5 * strengths)


def extract_outlines(images: Tensor, strengths: Tensor, generator: Generator | None) -> Tensor:
    """Blend with the response magnitude of random zero-sum kernels, rendered on a black or a white background."""
    kernels = torch.randn(len(images), 3, 1, 3, 3, generator=generator)
    kernels -= kernels.mean((3, 4), keepdim=True)
    responses = _convolve_per_image(images.mean(1, keepdim=True).expand(-1, 3, -1, -1), kernels, generator)
    edges = responses.square_().sum(1, keepdim=True).sqrt_()
    edges = edges.div_(4 * edges.mean((2, 3), keepdim=True) + 1e-3).clamp_(max=1)
    backgrounds = to_device(torch.rand(strengths.shape, generator=generator).round(), images.device)
    return _blend_images(images, (backgrounds - edges).abs_(), 2 * strengths)


def add_plane_waves(images: Tensor, strengths: Tensor, generator: Generator | None) -> Tensor:
    """Add random plane waves to each channel (after Vaish et al., 2024)."""
    relative_frequencies, directions, phases = torch.rand(3, *images.shape[:2], 1, _WAVE_COUNT, generator=generator)
    # Frequencies are in cycles per image, and phases in cycles.
    max_frequencies = min(images.shape[2:]) / 2 * 0.25 ** torch.rand(strengths.shape, generator=generator)
    frequencies, angles = max_frequencies * relative_frequencies, math.pi * directions
    wave_parameters = torch.stack([frequencies * angles.sin(), frequencies * angles.cos(), phases])
    wavenumbers_y, wavenumbers_x, phase_offsets = to_device(2 * math.pi * wave_parameters, images.device)
    y, x = _create_coordinates(images)
    row_phases, column_phases = y * wavenumbers_y + phase_offsets, x * wavenumbers_x
    # Expanding sin(a + b) into a low-rank matrix product avoids one sine per pixel and wave.
    row_factors = torch.cat([row_phases.sin(), row_phases.cos()], dim=-1) * to_device(0.12 * strengths, images.device)
    column_factors = torch.cat([column_phases.cos(), column_phases.sin()], dim=-1)
    return (row_factors @ column_factors.mT).add_(images)


def overlay_spectral_noise(images: Tensor, strengths: Tensor, generator: Generator | None) -> Tensor:
    """Blend, at a weight of at most 0.5, with noise that has each image's own amplitude spectrum and mean color."""
    # The phases of real white noise have the symmetry of a real output. Sharing them preserves the color covariance.
    noise = to_device(torch.randn(len(images), 1, *images.shape[2:], generator=generator), images.device)
    noise_spectra = torch.fft.rfft2(noise)
    means = images.mean((2, 3), keepdim=True)
    spectra = torch.fft.rfft2(images - means) * (noise_spectra / noise_spectra.abs().clamp(min=1e-12))
    return _blend_images(images, torch.fft.irfft2(spectra, images.shape[2:]).add_(means), strengths.clamp(max=1) / 2)


def overlay_images(images: Tensor, strengths: Tensor, generator: Generator | None) -> Tensor:
    """Blend with the previous image of the batch, flipped vertically, at a weight of at most 0.5."""
    return _blend_images(images, images.roll(1, 0).flip(2), strengths.clamp(max=1) / 2)


# The keys are the values of the `primitives.kinds` setting.
PRIMITIVE_FUNCTIONS: dict[Primitive, Callable[[Tensor, Tensor, Generator | None], Tensor]] = {
    "warp": apply_warp,
    "curve": apply_tone_curve,
    "filter": apply_random_filter,
    "smooth": apply_smoothing,
    "ripple": add_plane_waves,
    "remix": remix_channels,
    "outline": extract_outlines,
    "overlay": overlay_spectral_noise,
}


def _create_coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pixel coordinates y (H, 1) and x (W, 1), normalized to [0, 1]."""
    y, x = (torch.linspace(0, 1, size, device=images.device)[:, None] for size in images.shape[2:])
    return y, x


def _convolve_per_image(images: Tensor, kernels: Tensor, generator: Generator | None) -> Tensor:
    """Convolve image i with `kernels[i]`, where `kernels` is depthwise (B, C, 1, 3, 3) or dense (B, C, C, 3, 3).

    The dilation is sampled log-uniformly from 1 to min(H, W) / 24.
    """
    max_dilation = max(min(images.shape[2:]) / 24, 1)
    # The batch shares one dilation, so that a single grouped convolution suffices.
    dilation = round(max_dilation ** float(torch.rand((), generator=generator)))
    channels = F.pad(images, (dilation,) * 4, mode="replicate").flatten(0, 1)
    weight = to_device(kernels.flatten(0, 1), images.device)
    return F.conv2d(channels, weight, dilation=dilation, groups=len(channels) // weight.shape[1]).reshape(images.shape)


def _match_mean_and_std(images: Tensor, references: Tensor) -> Tensor:
    """Rescale `images` in place to the channel means and the pooled standard deviation of `references`.

    The gain of a random kernel would otherwise cause clipping.
    """
    reference_means = references.mean((2, 3), keepdim=True)
    images -= images.mean((2, 3), keepdim=True)
    reference_norms = torch.linalg.vector_norm(references - reference_means, dim=(1, 2, 3), keepdim=True)
    norms = torch.linalg.vector_norm(images, dim=(1, 2, 3), keepdim=True)
    return images.mul_(reference_norms / (norms + 1e-3)).add_(reference_means)


def _blend_images(images: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Interpolate from `images` to `targets` by CPU `weights` (B, 1, 1, 1), clamped to at most 1."""
    return images.lerp(targets, to_device(weights.clamp(max=1), images.device))
