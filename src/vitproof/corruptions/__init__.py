"""The 19 common corruptions of Hendrycks and Dietterich (ICLR 2019), at five severities."""

import operator
from collections.abc import Callable, Container, Sequence
from functools import partial
from numbers import Integral

import torch
from torch import Tensor

from vitproof.corruptions import blur, color, digital, noise, weather
from vitproof.corruptions.filters import quantize_to_uint8
from vitproof.corruptions.parameters import PROFILE_SIZE, SEVERITIES, get_parameters
from vitproof.corruptions.rng import BatchRng
from vitproof.errors import InputError, format_suggestions
from vitproof.preprocessing import IMAGE_MODES, convert_to_grayscale
from vitproof.seeding import derive_seed

__all__ = ["EXTRA", "GROUPS", "MAIN", "NAMES", "PROFILE_SIZE", "SETS", "SEVERITIES", "corrupt"]

# Each function takes uint8 images, a BatchRng and its parameters, and returns unclipped values on the [0, 255] scale.
# The keys are passed to derive_seed, so changing one changes the random stream.
_CORRUPTION_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "gaussian_noise": noise.add_gaussian_noise,
    "shot_noise": noise.add_shot_noise,
    "impulse_noise": noise.add_impulse_noise,
    "defocus_blur": blur.apply_defocus_blur,
    "glass_blur": blur.apply_glass_blur,
    "motion_blur": blur.apply_motion_blur,
    "zoom_blur": blur.apply_zoom_blur,
    "snow": weather.add_snow,
    "frost": weather.add_frost,
    "fog": weather.add_fog,
    "brightness": color.adjust_brightness,
    "contrast": color.adjust_contrast,
    "elastic_transform": digital.apply_elastic_transform,
    "pixelate": digital.apply_pixelation,
    "jpeg_compression": digital.apply_jpeg_compression,
    "speckle_noise": noise.add_speckle_noise,
    "gaussian_blur": blur.apply_gaussian_blur,
    "spatter": weather.add_spatter,
    "saturate": color.adjust_saturation,
}

GROUPS: dict[str, tuple[str, ...]] = {
    "noise": ("gaussian_noise", "shot_noise", "impulse_noise"),
    "blur": ("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    "weather": ("snow", "frost", "fog", "brightness"),
    "digital": ("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
    "extra": ("speckle_noise", "gaussian_blur", "spatter", "saturate"),
}
"""The corruption names by category."""

NAMES = tuple(_CORRUPTION_FUNCTIONS)
"""The names of all 19 corruptions."""

EXTRA = GROUPS["extra"]
"""The names of the 4 held-out corruptions."""

MAIN = tuple(name for name in NAMES if name not in EXTRA)
"""The names of the 15 corruptions over which the mean corruption error (mCE) is defined."""

SETS = {"all": NAMES, "main": MAIN, "extra": EXTRA}
"""The aliases that select several corruptions in a setting."""

_ACCELERATOR_CHUNK_PIXELS = 128 * 224 * 224


def corrupt(
    images: Tensor,
    name: str,
    severity: int,
    seed: int | Sequence[int] = 0,
    profile: str = "imagenet",
    *,
    frost_photos: Sequence[Tensor] | None = None,
) -> Tensor:
    """Apply one corruption to a batch of images, without reading or changing global random state.

    Args:
        images: uint8 images of shape (B, C, H, W), after resizing and before normalization. A grayscale image is
            corrupted in RGB and converted back.
        name: Corruption name, one of `NAMES`.
        severity: Severity from 1 to 5.
        seed: One integer per image, or a single integer, which gives image i the seed `derive_seed(seed, i)`.
        profile: Parameter table: "imagenet" for 224 px images or "cifar" for 32 px images.
        frost_photos: uint8 images of shape (3, h, w) that replace the generated frost textures.

    Returns:
        A new uint8 tensor of shape (B, C, H, W) on the device of `images`.

    Raises:
        InputError: If `name` or `profile` is unknown, `severity` is out of range, the number of seeds is not B,
            `frost_photos` is empty, or an image has another dtype or shape or exceeds the size limit of JPEG.
    """
    _check_condition(name, severity, profile)
    _check_images(images)
    seeds = [derive_seed(image_seed, name, int(severity)) for image_seed in _resolve_image_seeds(seed, len(images))]
    apply_corruption = partial(_CORRUPTION_FUNCTIONS[name], **get_parameters(profile, name, severity))
    if frost_photos is not None:
        _check_frost_photos(frost_photos)
        if name == "frost":
            apply_corruption = partial(apply_corruption, textures=frost_photos)

    corrupted = torch.empty(images.shape, dtype=torch.uint8, device=images.device)
    chunk_size = _compute_chunk_size(images)
    for start in range(0, len(images), chunk_size):
        chunk = slice(start, start + chunk_size)
        rng = BatchRng(seeds[chunk], images.device)
        outputs = quantize_to_uint8(apply_corruption(images[chunk].expand(-1, 3, -1, -1).contiguous(), rng))
        corrupted[chunk] = convert_to_grayscale(outputs) if images.shape[1] == 1 else outputs
    return corrupted


def _compute_chunk_size(images: Tensor) -> int:
    # A single image fits in the CPU cache, and its rounding errors are then independent of the rest of the batch.
    if images.device.type == "cpu":
        return 1
    return max(1, _ACCELERATOR_CHUNK_PIXELS // max(images.shape[2:]) ** 2)


def _resolve_image_seeds(seed: int | Sequence[int], batch_size: int) -> list[int]:
    if isinstance(seed, Integral):
        return [derive_seed(int(seed), index) for index in range(batch_size)]
    try:
        seeds = [operator.index(image_seed) for image_seed in seed]  # type: ignore[union-attr]
    except TypeError:
        raise InputError(f"seed must be an integer or a sequence of one integer per image, got {seed!r}.") from None
    if len(seeds) != batch_size:
        raise InputError(f"Got {len(seeds)} seeds for {batch_size} images. Pass one per image, or a single integer.")
    return seeds


def _check_condition(name: str, severity: int, profile: str) -> None:
    if name not in NAMES:
        hint = format_suggestions(str(name), NAMES) or f" Choose from {', '.join(NAMES)}."
        raise InputError(f"Unknown corruption {name!r}.{hint}")
    if isinstance(severity, bool) or not isinstance(severity, Integral) or severity not in SEVERITIES:
        raise InputError(f"severity must be an integer from 1 to 5, got {severity!r}.")
    if not isinstance(profile, str) or profile not in PROFILE_SIZE:
        raise InputError(f"Unknown corruption profile {profile!r}. Choose {' or '.join(PROFILE_SIZE)}.")


def _check_images(images: Tensor) -> None:
    if not _is_uint8_image(images, ndim=4, channel_counts=IMAGE_MODES):
        raise InputError(
            f"images must be a uint8 tensor of shape (B, 3, H, W) or (B, 1, H, W), got {_format_type(images)}. "
            "Corrupt after resizing and before converting to float."
        )


def _check_frost_photos(frost_photos: Sequence[Tensor]) -> None:
    if len(frost_photos) == 0:
        raise InputError("frost_photos is empty. Pass at least one image, or None for the generated frost textures.")
    for image in frost_photos:
        if not _is_uint8_image(image, ndim=3, channel_counts=(3,)):
            raise InputError(f"frost_photos must be uint8 tensors of shape (3, h, w), got {_format_type(image)}.")


def _is_uint8_image(value: object, ndim: int, channel_counts: Container[int]) -> bool:
    if not isinstance(value, Tensor) or value.dtype != torch.uint8 or value.ndim != ndim:
        return False
    channel_count, height, width = value.shape[-3:]
    return channel_count in channel_counts and height > 0 and width > 0


def _format_type(value: object) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
