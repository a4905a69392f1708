"""Decoding and cropping of images into uint8 batches, which is the only work that data loader workers do."""

import math
import os
import random
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

from vitproof.config.image_size import ImageSize
from vitproof.config.schema import AugmentConfig
from vitproof.data.batch_cache import DecodedImageCache
from vitproof.data.image_set import ImageSet
from vitproof.data.sampler import StepBatchSampler
from vitproof.preprocessing import Preprocessing
from vitproof.runtime.device import DeviceContext, to_device
from vitproof.seeding import derive_seed

_MAX_CACHE_BYTES = 256 << 20
_MAX_DECODING_THREADS = 8
# Pillow releases the GIL while it decodes, which outweighs the overhead of threads above this image size.
_MAX_SINGLE_THREAD_IMAGE_SIZE = 128


@dataclass(frozen=True)
class EvalBatchDataset:
    """Item i holds the images `index_batches[i]`, decoded once, as one uint8 (B, C, H, W) tensor per transform."""

    images: ImageSet
    index_batches: Sequence[np.ndarray]
    transforms: Sequence[Preprocessing]

    def __getitem__(self, batch_index: int) -> list[Tensor]:
        # At twice the target size, the artifacts of decoding a JPEG at reduced scale are removed by the resize.
        min_size = 2 * max(256, *(max(transform.resize_size) for transform in self.transforms))

        def load_crops(index: int) -> list[Image.Image]:
            image = self.images.decode_image(index, min_size)
            return [transform.resize_and_crop(image) for transform in self.transforms]

        crops_by_image = _map_in_threads(load_crops, self.index_batches[batch_index].tolist(), self.images)
        return [_stack_images(crops) for crops in zip(*crops_by_image, strict=True)]


@dataclass(frozen=True)
class TrainBatchDataset:
    """Item `step` holds this process's uint8 images (B, C, H, W) after crop, padding and flip, and their labels (B,).

    An item depends only on the sampler's seed and on `step`. `shard_offsets` selects this process's part of each step.
    With `whole_image`, crops are sampled relative to each image's aspect ratio, and otherwise to the input's.
    """

    images: ImageSet
    labels: np.ndarray
    sampler: StepBatchSampler
    shard_offsets: np.ndarray
    preprocessing: Preprocessing
    augment_config: AugmentConfig
    whole_image: bool
    _cache: DecodedImageCache = field(init=False, default_factory=lambda: DecodedImageCache(_MAX_CACHE_BYTES))

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor]:
        indices = self.sampler.sample_indices(step)

        def load_crop(offset: int) -> Image.Image:
            rng = random.Random(derive_seed(self.sampler.seed, "crop", step, offset))
            return self._load_random_crop(int(indices[offset]), rng)

        crops = _map_in_threads(load_crop, self.shard_offsets.tolist(), self.images)
        return _stack_images(crops), torch.from_numpy(self.labels[indices[self.shard_offsets]])

    def _load_random_crop(self, index: int, rng: random.Random) -> Image.Image:
        (height, width), min_area = self.preprocessing.size, self.augment_config.min_crop_area
        min_size = ImageSize(*(math.ceil(length / math.sqrt(min_area)) for length in (height, width)))
        image = self._load_image(index, min_size)
        if self.whole_image:
            box = sample_relative_box(image.width, image.height, min_area, rng)
        else:
            box = sample_crop_box(image.width, image.height, min_area, rng, width / height)
        if self.augment_config.min_fill_area < 1:
            fill_box = sample_relative_box(width, height, self.augment_config.min_fill_area, rng)
            left, top, right, bottom = map(round, fill_box)
            pixels = np.asarray(image.resize((right - left, bottom - top), self.preprocessing.resampling, box))
            padding = ((top, height - bottom), (left, width - right), (0, 0))
            crop = Image.fromarray(np.pad(pixels, padding[: pixels.ndim], mode="edge"))
        else:
            crop = image.resize((width, height), self.preprocessing.resampling, box)
        is_flipped = self.augment_config.flip and rng.random() < 0.5
        return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if is_flipped else crop

    def _load_image(self, index: int, min_size: ImageSize) -> Image.Image:
        """Return image `index` in the input's mode, downscaled so that neither dimension falls below `min_size`."""
        if index in self._cache:
            return Image.fromarray(self._cache[index])
        image = self.preprocessing.convert_image(self.images.decode_image(index, max(min_size)))
        if self.whole_image:
            # Each axis is scaled separately, as in prediction, so an elongated image needs no more cache than a square.
            width, height = min(image.width, min_size.width), min(image.height, min_size.height)
            image = image.resize((width, height), self.preprocessing.resampling)
        else:
            image = image.reduce(max(min(image.width // min_size.width, image.height // min_size.height), 1))
        worker_info = get_worker_info()
        self._cache.store_image(index, np.asarray(image), worker_info.num_workers if worker_info else 1)
        return image


def load_batches(dataset: Any, batch_indices: range, device_context: DeviceContext) -> Generator[Any]:
    """Yield `dataset[i]` for each i in `batch_indices`, prefetched by the workers of `device_context`."""
    worker_count = min(device_context.worker_count, max(len(batch_indices) - 1, 0))
    yield from DataLoader(
        dataset,
        batch_size=None,
        sampler=batch_indices,
        num_workers=worker_count,
        # Forked workers share the image index, whereas spawned ones would each receive a copy.
        multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
        pin_memory=device_context.device.type == "cuda",
        worker_init_fn=_detach_from_process_group,
        generator=torch.Generator(),  # Without one, starting the loader advances the global generator.
    )


def load_eval_batches(
    dataset: EvalBatchDataset,
    device_context: DeviceContext,
    transform_index: int = 0,
    cache: DecodedImageCache | None = None,
) -> Iterator[Tensor]:
    """Yield each batch of `dataset` under `dataset.transforms[transform_index]`, on the device.

    A batch whose images are all in `cache` is not decoded. A decoded batch is stored in `cache` under every transform.
    """
    cache_hits = [
        cache is not None and all((transform_index, index) in cache for index in indices.tolist())
        for indices in dataset.index_batches
    ]
    uncached_batches = [
        indices for indices, is_cached in zip(dataset.index_batches, cache_hits, strict=True) if not is_cached
    ]
    uncached_dataset = EvalBatchDataset(dataset.images, uncached_batches, dataset.transforms)
    with closing(load_batches(uncached_dataset, range(len(uncached_batches)), device_context)) as decoded_batches:
        for indices, is_cached in zip(dataset.index_batches, cache_hits, strict=True):
            if cache is not None and is_cached:
                batch = torch.from_numpy(np.stack([cache[transform_index, index] for index in indices.tolist()]))
            else:
                batches_by_transform = next(decoded_batches)
                if cache is not None:
                    _store_batches(cache, indices, batches_by_transform)
                batch = batches_by_transform[transform_index]
            yield to_device(batch, device_context.device)


def split_into_batches(indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Split `indices` into consecutive batches of `batch_size`, of which the last may be smaller."""
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def sample_crop_box(
    width: int, height: int, min_area: float, rng: random.Random, input_aspect_ratio: float = 1.0
) -> tuple[float, float, float, float]:
    """Sample (left, top, right, bottom) of a box within a `width` x `height` image.

    The box covers a fraction from `min_area` to 1 of the image, at an aspect ratio from 3/4 to 4/3 of
    `input_aspect_ratio`. It is scaled down if it does not fit.
    """
    area = width * height * rng.uniform(min_area, 1)
    aspect_ratio = input_aspect_ratio * (4 / 3) ** rng.uniform(-1, 1)
    box_width, box_height = math.sqrt(area * aspect_ratio), math.sqrt(area / aspect_ratio)
    scale = min(1, width / box_width, height / box_height)
    box_width, box_height = min(box_width * scale, width), min(box_height * scale, height)
    left, top = rng.uniform(0, width - box_width), rng.uniform(0, height - box_height)
    return left, top, min(left + box_width, width), min(top + box_height, height)


def sample_relative_box(
    width: int, height: int, min_area: float, rng: random.Random
) -> tuple[float, float, float, float]:
    """Sample (left, top, right, bottom) of a box that covers a fraction from `min_area` to 1 of `width` x `height`.

    Its aspect ratio is from 3/4 to 4/3 of the image's, within the range that fits. `min_area=1` gives the whole image.
    """
    area = rng.uniform(min_area, 1)
    aspect_ratio = min(4 / 3, 1 / area) ** rng.uniform(-1, 1)
    box_width = width * min(math.sqrt(area * aspect_ratio), 1)
    box_height = height * min(math.sqrt(area / aspect_ratio), 1)
    left, top = rng.uniform(0, width - box_width), rng.uniform(0, height - box_height)
    return left, top, min(left + box_width, width), min(top + box_height, height)


def _store_batches(cache: DecodedImageCache, indices: np.ndarray, batches_by_transform: Sequence[Tensor]) -> None:
    for transform_index, batch in enumerate(batches_by_transform):
        for index, image in zip(indices.tolist(), batch.numpy(), strict=True):
            cache.store_image((transform_index, index), image)


def _map_in_threads[T](function: Callable[[int], T], arguments: Sequence[int], images: ImageSet) -> list[T]:
    """Map `function` over `arguments` on torch's thread count, which is 1 in a worker, if `images` allow threads."""
    use_threads = images.is_thread_safe and images.max_image_size > _MAX_SINGLE_THREAD_IMAGE_SIZE
    thread_count = min(torch.get_num_threads(), _MAX_DECODING_THREADS) if use_threads else 1
    if thread_count == 1:
        return list(map(function, arguments))
    with ThreadPoolExecutor(thread_count) as executor:
        return list(executor.map(function, arguments))


def _detach_from_process_group(_worker_id: int) -> None:
    """Move a worker to its own OS process group, so that SIGINT does not stop it before the checkpoint is saved."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()


def _stack_images(images: Sequence[Image.Image]) -> Tensor:
    return torch.from_numpy(
        np.stack([np.atleast_3d(np.asarray(image)).transpose(2, 0, 1) for image in images])
    ).contiguous()
