"""Contrast, brightness and saturation corruptions of uint8 images (B, 3, H, W).

The two HSV corruptions preserve the hue, so they are computed in RGB without a color space conversion.
"""

from torch import Tensor

from vitproof.corruptions.rng import BatchRng


def adjust_contrast(images: Tensor, rng: BatchRng, gain: float) -> Tensor:
    """Scale each channel about its mean by `gain`."""
    images = images.float()
    return images.lerp(images.mean(dim=(2, 3), keepdim=True), 1 - gain)


def adjust_brightness(images: Tensor, rng: BatchRng, offset: float) -> Tensor:
    """Add `offset`, on the [0, 1] scale, to the HSV value."""
    images = images.float()
    value = images.amax(dim=1, keepdim=True)
    adjusted_value = (value + 255 * offset).clamp_(max=255)
    # Scaling the differences from the maximum channel, rather than the channels, also maps black to gray.
    return adjusted_value.addcmul(images.sub_(value), adjusted_value / value.clamp(min=1))


def adjust_saturation(images: Tensor, rng: BatchRng, gain: float, offset: float) -> Tensor:
    """Map the HSV saturation s to `min(gain * s + offset, 1)`."""
    images = images.float()
    value = images.amax(dim=1, keepdim=True)
    chroma = value - images.amin(dim=1, keepdim=True)
    adjusted_chroma = (gain * chroma).add_(value, alpha=offset).minimum(value)
    channel_differences = value - images
    # Gray has hue 0 (red) by convention, so saturating it decreases the green and blue channels.
    channel_differences[:, 1:] += (1 - chroma).clamp_(min=0)
    return value.addcmul(channel_differences, adjusted_chroma / chroma.clamp(min=1), value=-1)
