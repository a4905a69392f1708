"""The uint64 keys that identify an image across the conditions of an audit, and across audits."""

import numpy as np

from vitproof.data.image_set import ImageSet
from vitproof.seeding import derive_seed


def derive_keys_from_content(images: ImageSet) -> np.ndarray:
    """Return the (N,) content hashes of `images`, with i added to the i-th duplicate of each."""
    order = np.argsort(images.content_hashes, kind="stable")
    sorted_hashes, keys = images.content_hashes[order], images.content_hashes.copy()
    keys[order] += (np.arange(len(order)) - np.searchsorted(sorted_hashes, sorted_hashes)).astype(np.uint64)
    return keys


def derive_keys_from_names(images: ImageSet) -> np.ndarray:
    """Return (N,) hashes of the names of `images`. In a benchmark, the corrupted copies of an image have one name."""
    return np.array([derive_seed(images.get_name(index)) for index in range(len(images))], np.uint64)
