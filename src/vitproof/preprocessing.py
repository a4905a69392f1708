"""The resize, crop and normalization that turn an image into a model input."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from vitproof.config.image_size import ImageSize
from vitproof.runtime.device import to_device

IMAGE_MODES = {1: "L", 3: "RGB"}
"""The Pillow mode of each supported channel count."""

LUMA_WEIGHTS = (19595 / 65536, 38470 / 65536, 7471 / 65536)
"""The ITU-R BT.601 weights of red, green and blue, as Pillow rounds them. They sum to 1."""


@dataclass(frozen=True)
class Preprocessing:
    """A model's evaluation transform, and the only owner of its input size and channel count.

    Attributes:
        size: Height and width of the model input, in pixels.
        mean: Per-channel mean, on a scale from 0 to 1: three values for RGB, or one for grayscale.
        std: Per-channel standard deviation, on the same scale and of the same length.
        interpolation: Name of a Pillow resampling filter, in lower case.
        crop_pct: Ratio of `size` to the size of the resized image. Above 1, the image is padded.
        crop_mode: timm's crop mode: "center", "squash" or "border".
        floors_crop_offset: Whether half of an odd crop margin is rounded down, as transformers does. It is not stored.
    """

    size: ImageSize
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str
    crop_pct: float
    crop_mode: str
    floors_crop_offset: bool = False

    @property
    def channel_count(self) -> int:
        """The number of input channels, 1 or 3."""
        return len(self.mean)

    @property
    def image_mode(self) -> str:
        """The Pillow mode of the input, "L" or "RGB"."""
        return IMAGE_MODES[self.channel_count]

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The (channels, height, width) of one model input."""
        return self.channel_count, *self.size

    @property
    def resize_size(self) -> ImageSize:
        """The size to which an image is resized before the center crop."""
        return ImageSize(*(math.floor(length / self.crop_pct) for length in self.size))

    @property
    def resampling(self) -> Image.Resampling:
        """The Pillow filter that `interpolation` names."""
        return Image.Resampling[self.interpolation.upper()]

    def with_size(self, size: ImageSize) -> Self:
        """Return a copy whose input size is `size`."""
        return dataclasses.replace(self, size=size)

    def with_whole_image(self) -> Self:
        """Return a copy that resizes the whole image to the input size, whatever its aspect ratio."""
        return dataclasses.replace(self, crop_pct=1.0, crop_mode="squash")

    def with_rgb(self) -> Self:
        """Return a copy that keeps all three channels."""
        repeat_count = 3 // self.channel_count
        return dataclasses.replace(self, mean=self.mean * repeat_count, std=self.std * repeat_count)

    def without_crop(self) -> Self:
        """Return a copy with no crop margin, for images that are already cropped."""
        return dataclasses.replace(self, crop_pct=1.0, crop_mode="squash" if self.crop_mode == "squash" else "center")

    def to_data_config(self) -> dict[str, Any]:
        """Return the equivalent arguments of `timm.data.create_transform`."""
        return {
            "input_size": self.input_shape,
            "mean": self.mean,
            "std": self.std,
            "interpolation": self.interpolation,
            "crop_pct": self.crop_pct,
            "crop_mode": self.crop_mode,
        }

    def convert_image(self, image: Image.Image) -> Image.Image:
        """Return `image` in `image_mode`, without a copy if it is in that mode."""
        return image if image.mode == self.image_mode else image.convert(self.image_mode)

    def resize_and_crop(self, image: Image.Image) -> Image.Image:
        """Convert `image` to `image_mode`, then resize, pad and center-crop it as timm's evaluation transform does."""
        resized_size = self._compute_resized_size(ImageSize(image.height, image.width))
        image = self.convert_image(image).resize(resized_size[::-1], self.resampling)
        if resized_size == self.size:
            return image
        # timm rounds half of an odd margin to the nearest even number, but half of an odd padding down.
        round_offset = math.floor if self.floors_crop_offset else round
        top, left = (
            -round_offset((length - input_length) / 2) if length > input_length else (input_length - length) // 2
            for length, input_length in zip(resized_size, self.size, strict=True)
        )
        fill_color = tuple(round(255 * value) for value in self.mean) if self.crop_mode == "border" else 0
        canvas = Image.new(image.mode, self.size[::-1], fill_color)
        canvas.paste(image, (left, top))
        return canvas

    def resize_and_crop_batch(self, images: Tensor) -> Tensor:
        """Resize and center-crop uint8 RGB `images` (B, 3, h, w) of the input's aspect ratio to (B, C, H, W)."""
        if self.channel_count == 1:
            images = convert_to_grayscale(images)
        mode = InterpolationMode.BILINEAR if self.interpolation == "bilinear" else InterpolationMode.BICUBIC
        return TF.center_crop(TF.resize(images, list(self.resize_size), mode), list(self.size))

    def normalize(self, images: Tensor) -> Tensor:
        """Convert uint8 `images` (B, C, H, W) to normalized float32 of the same shape."""
        statistics = 255 * torch.tensor([self.mean, self.std]).view(2, -1, 1, 1)
        mean, std = to_device(statistics, images.device)
        return images.float().sub_(mean).div_(std)

    def __str__(self) -> str:
        resize = {"squash": "squash to", "border": "pad to"}.get(self.crop_mode)
        resize = resize or ("short side to" if self.size.is_square else "scale to cover")
        mean, std = (" ".join(f"{value:.3g}" for value in values) for values in (self.mean, self.std))
        return (
            f"{'grayscale, ' if self.channel_count == 1 else ''}{resize} {self.resize_size} px ({self.interpolation}), "
            f"center {self.size} px, mean {mean}, std {std}"
        )

    def _compute_resized_size(self, image_size: ImageSize) -> ImageSize:
        """Return the size of an image of `image_size` before the crop, with timm's rounding in each crop mode."""
        target_size = self.resize_size
        if self.crop_mode == "squash":
            return target_size
        if self.crop_mode != "border" and target_size.is_square:
            return ImageSize(*(int(target_size.height * length / min(image_size)) for length in image_size))
        ratios = (image_size.height / target_size.height, image_size.width / target_size.width)
        ratio = max(ratios) if self.crop_mode == "border" else min(ratios)
        return ImageSize(*(max(round(length / ratio), 1) for length in image_size))


def convert_to_grayscale(images: Tensor) -> Tensor:
    """Convert uint8 RGB `images` (B, 3, H, W) to (B, 1, H, W), with the values of Pillow's `convert("L")`."""
    # Every partial sum is a multiple of 2^-16 below 2^8, so float32 is exact.
    luma = images[:, :1].float().mul_(LUMA_WEIGHTS[0]).add_(0.5)
    luma.add_(images[:, 1:2], alpha=LUMA_WEIGHTS[1]).add_(images[:, 2:], alpha=LUMA_WEIGHTS[2])
    return luma.byte()
