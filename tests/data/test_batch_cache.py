import tempfile
from contextlib import closing

import numpy as np
import pytest

from vitproof.data.batch_cache import DecodedImageCache

IMAGE_BYTES = 3 * 4 * 5


@pytest.fixture
def images():
    """Eight uint8 images of `IMAGE_BYTES` each."""
    return np.random.default_rng(0).integers(256, size=(8, 3, 4, 5), dtype=np.uint8)


@pytest.fixture
def spill_files(monkeypatch):
    """A list that receives each file that `tempfile.TemporaryFile` returns."""
    files, original_function = [], tempfile.TemporaryFile

    def create_temporary_file():
        files.append(original_function())
        return files[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", create_temporary_file)
    return files


@pytest.mark.parametrize(
    ("max_memory_bytes", "replica_count", "expected_image_count"),
    [(0, 1, 0), (6 * IMAGE_BYTES - 1, 1, 5), (6 * IMAGE_BYTES, 1, 6), (6 * IMAGE_BYTES, 2, 3), (6 * IMAGE_BYTES, 4, 1)],
)
def test_cache_stores_images_up_to_budget_per_replica_without_eviction(
    images, max_memory_bytes, replica_count, expected_image_count
):
    cache = DecodedImageCache(max_memory_bytes)
    for index, image in enumerate(images):
        cache.store_image(index, image, replica_count)
    assert [index for index in range(len(images)) if index in cache] == list(range(expected_image_count))
    for index in range(expected_image_count):
        np.testing.assert_array_equal(cache[index], images[index], strict=True)
    with pytest.raises(KeyError):
        cache[expected_image_count]


def test_duplicate_key_keeps_first_image_and_consumes_no_budget(images):
    cache = DecodedImageCache(2 * IMAGE_BYTES)
    cache.store_image("first", images[0])
    cache.store_image("first", images[1])
    cache.store_image("second", images[2])
    np.testing.assert_array_equal(cache["first"], images[0])
    np.testing.assert_array_equal(cache["second"], images[2])


@pytest.mark.parametrize("max_memory_bytes", [IMAGE_BYTES, 0], ids=["memory", "disk"])
def test_cache_stores_copy_of_non_contiguous_view(images, max_memory_bytes):
    view = images[0].transpose(1, 2, 0)
    expected = view.copy()
    with closing(DecodedImageCache(max_memory_bytes, spill_to_disk=True)) as cache:
        cache.store_image(0, view)
        images.fill(0)
        np.testing.assert_array_equal(cache[0], expected, strict=True)


def test_spilling_cache_matches_dictionary_under_interleaved_reads_and_writes():
    rng, expected = np.random.default_rng(0), {}
    with closing(DecodedImageCache(500, spill_to_disk=True)) as cache:
        for write_key in range(60):
            expected[write_key] = rng.integers(256, size=(3, *rng.integers(1, 12, size=2)), dtype=np.uint8)
            cache.store_image(write_key, expected[write_key])
            read_key = int(rng.integers(write_key + 1))
            np.testing.assert_array_equal(cache[read_key], expected[read_key], strict=True)
        for key, image in expected.items():
            np.testing.assert_array_equal(cache[key], image, strict=True)


def test_spill_file_contains_only_images_beyond_budget(images, spill_files):
    with closing(DecodedImageCache(3 * IMAGE_BYTES, spill_to_disk=True)) as cache:
        for index, image in enumerate(images):
            cache.store_image(index, image)
        (spill_file,) = spill_files
        spill_file.seek(0)
        assert spill_file.read() == images[3:].tobytes()


def test_close_removes_entries_and_closes_spill_file(images, spill_files):
    cache = DecodedImageCache(IMAGE_BYTES, spill_to_disk=True)
    cache.store_image("in_memory", images[0])
    cache.store_image("spilled", images[1])
    cache.close()
    assert "in_memory" not in cache
    assert "spilled" not in cache
    assert [file.closed for file in spill_files] == [True]
