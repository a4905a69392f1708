"""The scan that precedes training and auditing: it decodes each image once, to detect errors and describe it."""

import dataclasses
import hashlib
import logging
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from vitproof.data.decoding import decode_image, measure_bit_depth, open_image
from vitproof.data.image_set import ImageSet
from vitproof.data.scan_cache import SCAN_RECORD_DTYPE, ScanCache
from vitproof.data.similarity.descriptors import compute_descriptors, downscale_image
from vitproof.errors import InputError
from vitproof.runtime.console import show_progress

logger = logging.getLogger(__name__)

_CHUNK_SIZE = 64
_MAX_LISTED_IMAGES = 200
# Decoding a JPEG at a reduced scale stretches it by up to one pixel, which must be small against a descriptor's input.
_MIN_DECODE_SIZE = 256


class _ScannedImage(NamedTuple):
    content_hash: int
    image_size: int
    bit_depth: int
    downscaled_image: np.ndarray
    comment: object


def scan_image_sets(image_sets: list[ImageSet], skip_unreadable: bool) -> list[ImageSet]:
    """Return the result of `filter_readable_images` for each of `image_sets`.

    Raises:
        InputError: If an image is unreadable and `skip_unreadable` is false, or if a set has no readable image. One
            message lists the unreadable images of all sets.
    """
    scanned_sets = [filter_readable_images(images) for images in image_sets]
    unreadable_count = sum(len(images.skipped_images) for images in scanned_sets)
    if unreadable_count and not (skip_unreadable and all(len(images) for images in scanned_sets)):
        hint = "No readable image remains." if skip_unreadable else "Fix or remove them, or pass --skip-unreadable."
        raise InputError(f"{format_unreadable_images(scanned_sets)}\n{hint}")
    if unreadable_count:
        logger.warning(f"Skipping {unreadable_count} unreadable image(s).")
    return scanned_sets


def format_unreadable_images(scanned_sets: list[ImageSet]) -> str:
    """Return a message that lists the skipped images of `scanned_sets`, one per line."""
    errors = [f"{images.origin}: {error}" for images in scanned_sets for error in images.skipped_images]
    footer = [f"and {len(errors) - _MAX_LISTED_IMAGES} more"] if len(errors) > _MAX_LISTED_IMAGES else []
    return "\n  ".join([f"{len(errors)} image(s) cannot be read:", *errors[:_MAX_LISTED_IMAGES], *footer])


def filter_readable_images(images: ImageSet) -> ImageSet:
    """Return the readable subset of `images`, with the attributes that depend on their content set.

    Only images that are not in the scan cache are decoded.
    """
    cache = ScanCache.from_image_set(images)
    records = cache.load_records()
    uncached_indices = np.flatnonzero(records["image_size"] == 0)
    errors_by_index: dict[int, str] = {}

    def scan_chunk(indices: np.ndarray) -> int:
        results = {}
        for index in indices.tolist():
            try:
                results[index] = _scan_image(images, index)
            except InputError:
                raise
            except MemoryError:
                errors_by_index[index] = f"{images.get_name(index)}: too large for the free memory"
            except Exception as error:  # Decoders raise almost any exception type on a corrupt file.
                errors_by_index[index] = f"{images.get_name(index)}: {getattr(error, 'strerror', None) or error}"
        if results:
            records[list(results)] = _build_records(list(results.values()))
        return len(indices)

    chunks = [uncached_indices[start : start + _CHUNK_SIZE] for start in range(0, len(uncached_indices), _CHUNK_SIZE)]
    try:
        with (
            # `open_image` rejects the images that Pillow would warn about.
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            ThreadPoolExecutor(torch.get_num_threads() if images.is_thread_safe else 1) as executor,
            show_progress(f"checking {images.origin}", len(images), len(images) - len(uncached_indices)) as advance,
        ):
            for scanned_count in executor.map(scan_chunk, chunks):
                advance(scanned_count)
    finally:  # Save partial results too, so that an interrupted scan resumes.
        if records["image_size"][uncached_indices].any():
            cache.save_records(records)

    scanned_images = dataclasses.replace(
        images,
        content_hashes=records["content_hash"].copy(),
        descriptors=records["descriptor"],
        bit_depth=int(records["bit_depth"].max()) or None,
        max_image_size=int(records["image_size"].max()),
        skipped_images=tuple(errors_by_index[index] for index in sorted(errors_by_index)),
    )
    if not errors_by_index:
        return scanned_images
    return scanned_images.select(np.delete(np.arange(len(images)), list(errors_by_index)))


def _scan_image(images: ImageSet, index: int) -> _ScannedImage:
    raw_image = images.reader(int(images.rows[index]))
    content = raw_image if isinstance(raw_image, bytes) else raw_image.tobytes()
    header = open_image(raw_image)
    image_size, comment = max(header.size), header.info.get("comment")
    # The dataset's depth is not known yet, so the descriptor of a deep image uses the image's own.
    bit_depth = measure_bit_depth(raw_image)
    # Decoding at a reduced scale modifies a PIL image in place, and the caller's Dataset may own that image.
    min_size = _MIN_DECODE_SIZE if isinstance(raw_image, bytes) else image_size
    image = decode_image(raw_image, min_size, bit_depth=bit_depth or 16)
    content_hash = int.from_bytes(hashlib.sha256(content).digest()[:8], "little")
    return _ScannedImage(content_hash, image_size, bit_depth, downscale_image(image), comment)


def _build_records(results: list[_ScannedImage]) -> np.ndarray:
    content_hashes, image_sizes, bit_depths, downscaled_images, comments = zip(*results, strict=True)
    records = np.empty(len(results), SCAN_RECORD_DTYPE)
    records["content_hash"], records["image_size"] = np.array(content_hashes, np.uint64), image_sizes
    records["bit_depth"] = bit_depths
    records["descriptor"] = compute_descriptors(np.stack(downscaled_images), records["content_hash"], list(comments))
    return records
