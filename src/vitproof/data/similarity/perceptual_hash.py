"""Perceptual hashes, which identify re-encoded, resized and mirrored copies of an image.

Runs and exports store these hashes, so the way in which they are computed is part of the format.
"""

import hashlib

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vitproof.seeding import derive_seed

INPUT_SIZE = 32
PERCEPTUAL_HASH_DTYPE = np.dtype([("bits", np.uint8, 16), ("chroma", np.int8, 2), ("brightness", np.uint8)])

_FREQUENCY_COUNT = 12
# Where independent images look alike, as parts under one camera do, a copy must be nearer. Its distance limit is
# interpolated from the distance to the 8th nearest of 256 sampled hashes, which is about 52 bits for photographs.
_REFERENCE_COUNT, _REFERENCE_RANK = 256, 8
_REFERENCE_DISTANCES = (28, 52)
_DISTANCE_LIMITS = (11, 22)
_REFERENCE_CHUNK_SIZE = 4096
_MAX_CHROMA_DISTANCE = 6
# Encoding and resizing preserve the mean luminance. If it differs by more, the lowest distance limit applies.
_MAX_BRIGHTNESS_DISTANCE = 5
# Below this standard deviation, in gray levels, the coefficients are rounding noise.
_MIN_CONTRAST = 0.25
_SORT_ROUND_COUNT = 24
_SORT_WINDOW_SIZE = 8
_MAX_EXHAUSTIVE_COUNT = 400


def compute_perceptual_hashes(images: np.ndarray, content_hashes: np.ndarray) -> np.ndarray:
    """Return the (N,) hashes of the RGB `images` (N, 32, 32, 3).

    Each of the 128 bits says whether two random projections of the luminance's low-frequency DCT coefficients have the
    same sign. Both use coefficients of the same horizontal symmetry, so mirroring changes no bit. No bit gives the sign
    of a projection, so the image cannot be reconstructed. A blank image takes its bits from `content_hashes` (N,).
    """
    images = images.astype(np.float32)
    luminance = images @ np.array([0.299, 0.587, 0.114], np.float32)
    brightness = luminance.mean(axis=(1, 2))
    luminance -= brightness[:, None, None]
    coefficients = (_DCT_MATRIX @ luminance @ _DCT_MATRIX.T).reshape(len(images), -1)
    # The square root keeps the few largest coefficients, which similar images share, from determining every bit.
    is_positive = np.copysign(np.sqrt(np.abs(coefficients)), coefficients) @ _PROJECTIONS > 0
    red, green, blue = images.mean(axis=(1, 2)).T
    hashes = np.empty(len(images), PERCEPTUAL_HASH_DTYPE)
    hashes["bits"] = np.packbits(is_positive[:, ::2] == is_positive[:, 1::2], axis=1)
    hashes["chroma"] = np.round(np.stack([red - green, blue - green], axis=1) * (127 / 255))
    hashes["brightness"] = np.round(brightness)
    is_blank = luminance.std(axis=(1, 2)) < _MIN_CONTRAST
    hashes["bits"][is_blank] = np.repeat(content_hashes[is_blank], 2).view(np.uint8).reshape(-1, 16)
    return hashes


def find_copy_components(hashes: np.ndarray) -> np.ndarray:
    """Return an (N,) component index for the (N,) `hashes`, which is equal for images that are linked by copies.

    A large set is sorted by several random subsets of the bits, and each hash is compared with the next few in each
    order (Charikar, 2002), which takes O(N log N) time.
    """
    hash_bytes = np.ascontiguousarray(hashes).view(f"V{PERCEPTUAL_HASH_DTYPE.itemsize}")
    unique_hashes, inverse_indices = np.unique(hash_bytes, return_inverse=True)
    unique_hashes = unique_hashes.view(PERCEPTUAL_HASH_DTYPE)
    words = np.ascontiguousarray(unique_hashes["bits"]).view(np.uint64).T.copy()
    chroma, hash_count = unique_hashes["chroma"].astype(np.int16), len(unique_hashes)
    is_exhaustive = hash_count <= _MAX_EXHAUSTIVE_COUNT
    candidates = [np.empty((2, 0), np.int64)]
    for round_index in range(1 if is_exhaustive else _SORT_ROUND_COUNT):
        order = _sort_by_random_bits(words, round_index)
        sorted_words = words[:, order]
        for offset in range(1, hash_count if is_exhaustive else _SORT_WINDOW_SIZE + 1):
            distances = _count_different_bits(sorted_words[:, offset:], sorted_words[:, :-offset])
            rows = np.flatnonzero(distances <= _DISTANCE_LIMITS[-1])
            first, second = order[rows], order[rows + offset]
            has_same_color = np.abs(chroma[first] - chroma[second]).max(axis=1) <= _MAX_CHROMA_DISTANCE
            candidates.append(np.stack([first, second])[:, has_same_color])
    edges = np.concatenate(candidates, axis=1)
    limits = _compute_distance_limits(words, np.flatnonzero(np.bincount(edges.ravel())))[edges].min(axis=0)
    limits[np.ptp(unique_hashes["brightness"][edges], axis=0) > _MAX_BRIGHTNESS_DISTANCE] = _DISTANCE_LIMITS[0]
    is_copy = _count_different_bits(words[:, edges[0]], words[:, edges[1]]) <= limits
    return label_components(hash_count, edges[:, is_copy])[inverse_indices]


def label_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return the connected component of each of `node_count` nodes, given the undirected `edges` (2, E)."""
    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]


def _count_different_bits(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the Hamming distances between the broadcast uint64 words `first` and `second`, each (2, ...)."""
    return np.bitwise_count(first[0] ^ second[0]) + np.bitwise_count(first[1] ^ second[1])


def _compute_distance_limits(words: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the (N,) largest distance of a copy from each of `words` (2, N). Only those at `indices` are adapted."""
    hash_count = words.shape[1]
    limits = np.full(hash_count, _DISTANCE_LIMITS[-1], np.uint8)
    if hash_count > _REFERENCE_RANK:
        sample = np.random.default_rng(derive_seed("reference hashes")).permutation(hash_count)[:_REFERENCE_COUNT]
        for chunk in np.array_split(indices, len(indices) // _REFERENCE_CHUNK_SIZE + 1):
            distances = _count_different_bits(words[:, chunk, None], words[:, None, sample])
            reference_distances = np.sort(distances, axis=1)[:, _REFERENCE_RANK]
            limits[chunk] = np.interp(reference_distances, _REFERENCE_DISTANCES, _DISTANCE_LIMITS)
    return limits


def _sort_by_random_bits(words: np.ndarray, round_index: int) -> np.ndarray:
    """Return the order of the (2, N) uint64 `words` by 32 of their bits, which `round_index` selects."""
    keys = np.zeros(words.shape[1], np.uint64)
    for bit in sorted(range(128), key=lambda bit: derive_seed("sort bits", round_index, bit))[:32]:
        keys = keys << np.uint64(1) | words[bit // 64] >> np.uint64(bit % 64) & np.uint64(1)
    return np.argsort(keys)


def _build_projections() -> np.ndarray:
    """Return (144, 256) random signs. The first half weights even horizontal frequencies, and the second odd ones."""
    coefficient_count = _FREQUENCY_COUNT**2
    random_bytes = hashlib.shake_128(b"vitproof perceptual hash").digest(coefficient_count * 256 // 8)
    signs = np.unpackbits(np.frombuffer(random_bytes, np.uint8)).reshape(coefficient_count, 256) * np.float32(2) - 1
    signs[0] = 0  # The mean has been subtracted, so its coefficient is rounding error.
    return signs * (np.arange(coefficient_count)[:, None] % 2 == np.arange(256) // 128)


_DCT_MATRIX = np.cos(np.pi / INPUT_SIZE * np.outer(np.arange(_FREQUENCY_COUNT), np.arange(INPUT_SIZE) + 0.5)).astype(
    np.float32
)
_PROJECTIONS = _build_projections()
