"""Corruption of a dataset's images with per-image seeds, shared by the corruption probe and `vitproof corrupt`."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from vitproof.config.schema import CorruptionConfig
from vitproof.corruptions import PROFILE_SIZE, corrupt
from vitproof.data.image_set import ImageSet
from vitproof.data.scanning import scan_image_sets
from vitproof.data.sources.directory import create_unlabeled_set, find_images
from vitproof.errors import InputError
from vitproof.preprocessing import Preprocessing
from vitproof.seeding import derive_seed

_MAX_CIFAR_PROFILE_IMAGE_SIZE = 64
_MAX_FROST_PHOTOS = 100
_MIN_FROST_DECODE_SIZE = 1024


@dataclass(frozen=True)
class DatasetCorrupter:
    """The resolved corruption settings of one dataset. `frost_photos` is None if frost is generated."""

    profile: str
    seed: int
    jpeg_quality: int | None
    frost_photos: list[Tensor] | None = None
    frost_fingerprint: str | None = None

    @classmethod
    def from_config(cls, config: CorruptionConfig, images: ImageSet, seed: int) -> Self:
        """Resolve `config` for the scanned `images`, and load any frost photographs.

        Raises:
            InputError: If `config.frost` has no images, too many, or an unreadable one.
        """
        default_profile = "cifar" if images.max_image_size <= _MAX_CIFAR_PROFILE_IMAGE_SIZE else "imagenet"
        profile = default_profile if config.profile == "auto" else config.profile
        if config.frost is None:
            return cls(profile, seed, config.jpeg_quality)
        directory = Path(config.frost).expanduser()
        (frost_images,) = scan_image_sets(
            [create_unlabeled_set(str(directory), directory, list(find_images(directory)))], skip_unreadable=False
        )
        if len(frost_images) > _MAX_FROST_PHOTOS:
            raise InputError(
                f"{directory} contains {len(frost_images)} images; corruption.frost allows at most {_MAX_FROST_PHOTOS}."
            )
        photos = [
            pil_to_tensor(frost_images.decode_image(index, _MIN_FROST_DECODE_SIZE))
            for index in range(len(frost_images))
        ]
        return cls(profile, seed, config.jpeg_quality, photos, frost_images.compute_fingerprint())

    def get_input_transform(self, preprocessing: Preprocessing) -> Preprocessing:
        """Return the transform to RGB images with the profile's area and the aspect ratio of `preprocessing`.

        It includes the crop of `preprocessing`, except for CIFAR. A grayscale model gets the same corrupted images as
        an RGB model, so that their scores are comparable: `resize_for_model` converts them.
        """
        transform = preprocessing.with_rgb().with_size(
            preprocessing.size.scale_to_area(PROFILE_SIZE[self.profile] ** 2)
        )
        return transform.without_crop() if self.profile == "cifar" else transform

    def resize_for_model(self, images: Tensor, preprocessing: Preprocessing) -> Tensor:
        """Apply to uint8 `images` (B, 3, H, W) the part of `preprocessing` that the input transform omitted."""
        return (preprocessing if self.profile == "cifar" else preprocessing.without_crop()).resize_and_crop_batch(
            images
        )

    def corrupt_images(self, images: Tensor, content_hashes: np.ndarray, corruption: str, severity: int) -> Tensor:
        """Apply `corruption` at `severity` to uint8 `images` (B, 3, H, W), seeded by their `content_hashes` (B,)."""
        seeds = [derive_seed(self.seed, corruption, severity, content_hash) for content_hash in content_hashes.tolist()]
        return corrupt(images, corruption, severity, seeds, self.profile, frost_photos=self.frost_photos)

    def encode_image(self, image: Tensor, comment: str = "") -> bytes:
        """Encode the uint8 `image` (3, H, W) and `comment` as JPEG if `jpeg_quality` is set, and otherwise as PNG."""
        buffer = io.BytesIO()
        if self.jpeg_quality is None:
            png_info = PngInfo()
            png_info.add_text("comment", comment)
            to_pil_image(image).save(buffer, "PNG", compress_level=1, pnginfo=png_info)
        else:
            to_pil_image(image).save(buffer, "JPEG", quality=self.jpeg_quality, comment=comment)
        return buffer.getvalue()

    def apply_encoding_loss(self, images: Tensor) -> Tensor:
        """Return uint8 `images` (B, 3, H, W) as they would be decoded after `encode_image`."""
        if self.jpeg_quality is None:
            return images
        decoded_images = [pil_to_tensor(Image.open(io.BytesIO(self.encode_image(image)))) for image in images]
        return torch.stack(decoded_images).to(images.device)
