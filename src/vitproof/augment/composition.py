"""Random chains of primitives, and the composition of a batch from transformed and clean images."""

from typing import Any

import torch
from torch import Generator, Tensor

from vitproof.augment.distortions import PRIMITIVE_FUNCTIONS, overlay_images
from vitproof.augment.operations import check_images, truncate_to_uint8
from vitproof.config.fields import apply_overrides
from vitproof.config.schema import PrimitivesConfig
from vitproof.errors import InputError
from vitproof.runtime.device import to_device


def primitives(
    images: Tensor, labels: Tensor, generator: Generator | None = None, **settings: Any
) -> tuple[Tensor, Tensor]:
    """Augment a batch with random chains of primitives, as the `robust` recipe does.

    Args:
        images: uint8 images of shape (B, C, H, W), RGB or grayscale, before normalization.
        labels: Labels of shape (B, ...).
        generator: CPU generator for all sampling. Defaults to the global generator.
        **settings: Any of the `primitives.*` settings: `kinds`, `share`, `repeat`, `depth`, `strength` and
            `overlay_source`.

    Returns:
        uint8 images of shape (B + R, C, H, W) and their labels of shape (B + R, ...), where R = round(B * `repeat`).
        The first B rows are `images` in order, of which the leading fraction `share` is transformed. The last R rows
        are clean copies of the first R images.

    Raises:
        InputError: If `images` has another dtype or shape, `labels` has another length, or a setting is unknown or
            out of range.
    """
    check_images(images)
    if len(labels) != len(images):
        raise InputError(f"labels must have one entry per image, got {len(labels)} labels for {len(images)} images.")
    return apply_primitives(images, labels, apply_overrides(PrimitivesConfig(), settings), generator)


def apply_primitives(
    images: Tensor, labels: Tensor, config: PrimitivesConfig, generator: Generator | None
) -> tuple[Tensor, Tensor]:
    """Compute `primitives` for validated uint8 `images` (B, C, H, W), `labels` (B, ...) and a resolved `config`."""
    # Stochastic rounding keeps the expected fraction at config.share for small batches too.
    transformed_count = int(len(images) * config.share + float(torch.rand((), generator=generator)))
    repeated_count = round(len(images) * config.repeat)
    transformed = _apply_random_chains(images[:transformed_count], config, generator)
    return (
        torch.cat([transformed, images[transformed_count:], images[:repeated_count]]),
        torch.cat([labels, labels[:repeated_count]]),
    )


def _apply_random_chains(images: Tensor, config: PrimitivesConfig, generator: Generator | None) -> Tensor:
    """Apply each of `config.kinds` to an independent random subset of uint8 `images` (B, C, H, W).

    All images share one random order of the primitives, so that a batch needs at most one call of each.
    """
    outputs = images.float().div_(255)
    for kind_index in torch.randperm(len(config.kinds), generator=generator).tolist():
        is_selected = torch.rand(len(images), generator=generator) < config.depth / len(config.kinds)
        selected_indices = is_selected.nonzero().flatten()
        if len(selected_indices):
            kind = config.kinds[kind_index]
            is_batch_overlay = kind == "overlay" and config.overlay_source == "batch"
            apply_primitive = overlay_images if is_batch_overlay else PRIMITIVE_FUNCTIONS[kind]
            strengths = config.strength * torch.rand(len(selected_indices), 1, 1, 1, generator=generator)
            selected_indices = to_device(selected_indices, images.device)
            with torch.autocast(images.device.type, enabled=False):
                distorted = apply_primitive(outputs[selected_indices], strengths, generator)
            outputs[selected_indices] = distorted.clamp_(0, 1)
    return truncate_to_uint8(outputs.mul_(255).add_(0.5))
