"""Detection of the images in one split that continue a series of another, such as later frames of its videos."""

import numpy as np

from vitproof.data.similarity.clustering import FeatureExtractor

# Most video frames reach this cosine with another frame of their series, and about 1 in 50 does with another series.
_MIN_SIMILARITY = 0.68
_MAX_MATRIX_SIZE = 1 << 24


def match_series(
    thumbnails: np.ndarray, labels: np.ndarray, reference_thumbnails: np.ndarray, reference_labels: np.ndarray
) -> np.ndarray:
    """Return for each of `thumbnails` (N, 8, 8, 3) the index of a reference image of the same series, or -1.

    Images are compared within a label. A match extends to the images that are similar to a matched one. The
    references must be in an order that is unrelated to their content and class.
    """
    extractor = FeatureExtractor(reference_thumbnails, reference_labels)
    matches = np.full(len(labels), -1)
    for label in np.intersect1d(labels, reference_labels):
        indices, key_matches = np.flatnonzero(labels == label), np.flatnonzero(reference_labels == label)
        embeddings = extractor.compute_embeddings(
            np.concatenate([reference_thumbnails[key_matches], thumbnails[indices]])
        )
        keys, queries = np.split(embeddings, [len(key_matches)])
        while len(keys) and len(queries):
            nearest_rows = _find_nearest_rows(queries, keys)
            is_matched = (queries * keys[nearest_rows]).sum(axis=1) >= _MIN_SIMILARITY
            # The matched queries are the keys of the next round.
            key_matches = key_matches[nearest_rows[is_matched]]
            matches[indices[is_matched]] = key_matches
            keys, queries, indices = queries[is_matched], queries[~is_matched], indices[~is_matched]
    return matches


def _find_nearest_rows(queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    chunks = np.array_split(queries, len(queries) * len(keys) // _MAX_MATRIX_SIZE + 1)
    return np.concatenate([(chunk @ keys.T).argmax(axis=1) for chunk in chunks])
