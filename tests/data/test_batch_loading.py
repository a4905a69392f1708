from contextlib import closing

import numpy as np
import pytest
import torch
from data_samples import scan_source
from PIL import Image

from vitproof.config.image_size import ImageSize
from vitproof.data.batch_cache import DecodedImageCache
from vitproof.data.image_set import ImageSet
from vitproof.data.loading import EvalBatchDataset, load_eval_batches
from vitproof.preprocessing import Preprocessing
from vitproof.runtime.device import DeviceContext

TRANSFORMS = [
    Preprocessing(ImageSize(16, 16), (0.5,) * 3, (0.5,) * 3, "bicubic", crop_pct=0.875, crop_mode="center"),
    Preprocessing(ImageSize(24, 24), (0.5,) * 3, (0.5,) * 3, "bilinear", crop_pct=1.0, crop_mode="squash"),
]
INDEX_BATCHES = [[4, 0, 9], [1, 2, 3], [17, 5, 6], [8, 7, 12], [11]]


@pytest.fixture
def images(shift_image_directory):
    return scan_source(shift_image_directory)


@pytest.fixture
def expected_batches(shift_image_directory, images):
    """The batches of `INDEX_BATCHES` by transform index, decoded directly with Pillow."""

    def load_crop(index, transform):
        with Image.open(shift_image_directory / images.get_name(index)) as image:
            return torch.from_numpy(np.array(transform.resize_and_crop(image))).permute(2, 0, 1)

    return [
        [torch.stack([load_crop(index, transform) for index in indices]) for indices in INDEX_BATCHES]
        for transform in TRANSFORMS
    ]


@pytest.fixture
def decoded_indices(monkeypatch):
    """A list that receives the index of each image that this process decodes."""
    indices, original_method = [], ImageSet.decode_image

    def decode_image(self, index, min_size):
        indices.append(index)
        return original_method(self, index, min_size)

    monkeypatch.setattr(ImageSet, "decode_image", decode_image)
    return indices


def collect_batches(images, index_batches=INDEX_BATCHES, *, transform_index=0, cache=None, worker_count=0):
    dataset = EvalBatchDataset(images, [np.array(indices) for indices in index_batches], TRANSFORMS)
    device_context = DeviceContext(torch.device("cpu"), "fp32", worker_count)
    return list(load_eval_batches(dataset, device_context, transform_index, cache))


@pytest.mark.parametrize("transform_index", [0, 1])
def test_uncached_batches_match_direct_decoding(images, expected_batches, transform_index):
    actual = collect_batches(images, transform_index=transform_index)
    torch.testing.assert_close(actual, expected_batches[transform_index], rtol=0, atol=0)


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize("transform_index", [0, 1])
def test_partially_cached_batches_match_direct_decoding(images, expected_batches, transform_index, worker_count):
    cache = DecodedImageCache(1 << 20)
    collect_batches(images, [[3, 2, 1, 5], [12, 8, 7]], cache=cache)
    actual = collect_batches(images, transform_index=transform_index, cache=cache, worker_count=worker_count)
    torch.testing.assert_close(actual, expected_batches[transform_index], rtol=0, atol=0)


def test_only_batches_with_uncached_image_are_decoded(images, decoded_indices):
    cache = DecodedImageCache(1 << 20)
    collect_batches(images, [[3, 2, 1, 5], [12, 8, 7]], cache=cache)  # All of batches 1 and 3, and part of batch 2.
    decoded_indices.clear()
    collect_batches(images, cache=cache)
    assert decoded_indices == INDEX_BATCHES[0] + INDEX_BATCHES[2] + INDEX_BATCHES[4]


@pytest.mark.parametrize("max_memory_bytes", [1 << 20, 0], ids=["memory", "disk"])
def test_each_image_is_decoded_once_for_all_transforms(images, expected_batches, decoded_indices, max_memory_bytes):
    with closing(DecodedImageCache(max_memory_bytes, spill_to_disk=True)) as cache:
        for transform_index in (0, 1, 0):
            actual = collect_batches(images, transform_index=transform_index, cache=cache)
            torch.testing.assert_close(actual, expected_batches[transform_index], rtol=0, atol=0)
    assert decoded_indices == np.concatenate(INDEX_BATCHES).tolist()


def test_modifying_batch_in_place_does_not_modify_cache(images, expected_batches):
    cache = DecodedImageCache(1 << 20)
    for _ in range(3):
        actual = collect_batches(images, cache=cache)
        torch.testing.assert_close(actual, expected_batches[0], rtol=0, atol=0)
        for batch in actual:
            batch.zero_()
