"""The per-image record that the scan computes, and from which related images are found."""

import re

import numpy as np
from PIL import Image

from vitproof.data.similarity.perceptual_hash import INPUT_SIZE, PERCEPTUAL_HASH_DTYPE, compute_perceptual_hashes

THUMBNAIL_SIZE = 8
DESCRIPTOR_DTYPE = np.dtype(
    [
        ("source_hash", np.uint64),
        ("perceptual_hash", PERCEPTUAL_HASH_DTYPE),
        ("thumbnail", np.uint8, (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)),
    ]
)
"""`source_hash` is the content hash of the image, or of its original if `vitproof corrupt` wrote it."""

_SOURCE_TAG_PREFIX = "vitproof source "
_SOURCE_TAG_DTYPE = np.dtype([("source_hash", "<u8"), ("perceptual_hash", PERCEPTUAL_HASH_DTYPE)])
_SOURCE_TAG_PATTERN = re.compile(f"{_SOURCE_TAG_PREFIX}([0-9a-f]{{{2 * _SOURCE_TAG_DTYPE.itemsize}}})")


def downscale_image(image: Image.Image) -> np.ndarray:
    """Return the RGB `image` as the (32, 32, 3) array from which its descriptor is computed."""
    return np.asarray(image.resize((INPUT_SIZE, INPUT_SIZE), Image.Resampling.BILINEAR))


def compute_descriptors(images: np.ndarray, content_hashes: np.ndarray, comments: list[object]) -> np.ndarray:
    """Return the (N,) descriptors of the downscaled `images` (N, 32, 32, 3) with `content_hashes` (N,).

    `comments` holds the comment in each file's metadata. A source tag there replaces the image's own hashes.
    """
    descriptors = np.empty(len(images), DESCRIPTOR_DTYPE)
    descriptors["source_hash"] = content_hashes
    descriptors["perceptual_hash"] = compute_perceptual_hashes(images, content_hashes)
    factor = INPUT_SIZE // THUMBNAIL_SIZE
    rows = images.reshape(-1, THUMBNAIL_SIZE, factor, THUMBNAIL_SIZE, factor, 3).sum(axis=2, dtype=np.uint16)
    descriptors["thumbnail"] = (rows.sum(axis=3) + factor**2 // 2) // factor**2
    for index, comment in enumerate(comments):
        text = comment.decode("latin-1") if isinstance(comment, bytes) else comment
        if isinstance(text, str) and (match := _SOURCE_TAG_PATTERN.fullmatch(text)):
            (tag,) = np.frombuffer(bytes.fromhex(match[1]), _SOURCE_TAG_DTYPE)
            descriptors["source_hash"][index] = tag["source_hash"]
            descriptors["perceptual_hash"][index] = tag["perceptual_hash"]
    return descriptors


def format_source_tag(descriptor: np.void) -> str:
    """Return the file comment that marks an image as derived from the image with `descriptor`."""
    tag = np.array((descriptor["source_hash"], descriptor["perceptual_hash"]), _SOURCE_TAG_DTYPE)
    return _SOURCE_TAG_PREFIX + tag.tobytes().hex()
