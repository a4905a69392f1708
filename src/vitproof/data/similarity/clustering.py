"""Clustering of each class into series: video frames, bursts, and cropped or augmented copies.

Every class is first clustered at a high similarity, which independent images seldom reach. How much further it is
merged depends on a test of whether the resulting clusters are still related. For independent images, the nearest
neighbor by color histogram is not especially near by luminance pattern. For parts of one series, it is near by both.
"""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse import csr_array
from scipy.spatial.distance import squareform

from vitproof.data.similarity import features
from vitproof.data.similarity.features import normalize_rows
from vitproof.seeding import derive_seed

_LAYOUT_WEIGHT = 0.7
_INITIAL_SIMILARITY = 0.8
# The final similarity is interpolated from the mean neighbor rank, which is 0.4 to 0.5 for independent images.
_NEIGHBOR_RANKS = (0.18, 0.24, 0.36)
_FINAL_SIMILARITIES = (0.1, 0.5, 0.7)
# The mean rank of a class is shrunk towards that of the dataset, and that towards the rank of independent images.
_INDEPENDENT_RANK = 0.45
_DATASET_PRIOR_COUNT = 10
_CLASS_PRIOR_COUNT = 50
_RANK_SAMPLE_SIZE = 256
_WHITENING_SAMPLE_SIZE = 4096
_MAX_BLOCK_SIZE = 512
_PARTITION_ROUND_COUNT = 6


def cluster_series(thumbnails: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return an (N,) cluster index for `thumbnails` (N, 8, 8, 3). A cluster lies within one class of `labels` (N,).

    The images must be in an order that is unrelated to their content and class, such as that of their hashes.
    """
    extractor = FeatureExtractor(thumbnails, labels)
    order = np.argsort(labels, kind="stable")
    indices_by_class = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    embeddings, initial_clusters, ranks = [], [], []
    for indices in indices_by_class:
        embeddings.append(extractor.compute_embeddings(thumbnails[indices]))
        initial_clusters.append(_merge_clusters(embeddings[-1], np.arange(len(indices)), _INITIAL_SIMILARITY))
        ranks.append(_rank_neighbors(*extractor.compute_test_features(thumbnails[indices]), initial_clusters[-1]))

    dataset_rank = _shrink_mean(np.concatenate(ranks), _INDEPENDENT_RANK, _DATASET_PRIOR_COUNT)
    clusters = np.empty(len(labels), np.int64)
    cluster_count = 0
    for class_index, indices in enumerate(indices_by_class):
        class_rank = _shrink_mean(ranks[class_index], dataset_rank, _CLASS_PRIOR_COUNT)
        min_similarity = float(np.interp(class_rank, _NEIGHBOR_RANKS, _FINAL_SIMILARITIES))
        class_clusters = _merge_clusters(embeddings[class_index], initial_clusters[class_index], min_similarity)
        clusters[indices] = cluster_count + class_clusters
        cluster_count += class_clusters.max() + 1
    return clusters


class FeatureExtractor:
    """Whitened features of the images of one class. The whitening is fitted on the first `thumbnails` and `labels`."""

    def __init__(self, thumbnails: np.ndarray, labels: np.ndarray) -> None:
        thumbnails, labels = thumbnails[:_WHITENING_SAMPLE_SIZE], labels[:_WHITENING_SAMPLE_SIZE]
        functions = (
            features.compute_color_features,
            features.compute_layout_features,
            features.compute_histogram_features,
            features.compute_luminance_features,
        )
        self._projections: dict[features.FeatureFunction, np.ndarray] = {
            function: features.fit_whitening(function(thumbnails), labels) for function in functions
        }

    def compute_embeddings(self, thumbnails: np.ndarray) -> np.ndarray:
        """Return the unit vectors (N, D) by whose cosines the images are clustered."""
        color = self._whiten(features.compute_color_features, thumbnails)
        layout = self._whiten(features.compute_layout_features, thumbnails)
        return normalize_rows(np.hstack([color, _LAYOUT_WEIGHT * layout]))

    def compute_test_features(self, thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return two sets of unit vectors (N, D) that carry nearly independent information."""
        histogram = self._whiten(features.compute_histogram_features, thumbnails)
        return histogram, self._whiten(features.compute_luminance_features, thumbnails)

    def _whiten(self, function: features.FeatureFunction, thumbnails: np.ndarray) -> np.ndarray:
        vectors = function(thumbnails)
        return normalize_rows((vectors - vectors.mean(axis=0)) @ self._projections[function])


def _merge_clusters(embeddings: np.ndarray, clusters: np.ndarray, min_similarity: float) -> np.ndarray:
    """Merge `clusters` (N,) by average linkage of `embeddings` (N, D), down to a mean cosine of `min_similarity`.

    Average linkage takes quadratic time, so a large set is merged within the blocks of several random partitions.
    """
    rng = np.random.default_rng(derive_seed("partition"))
    for _ in range(_PARTITION_ROUND_COUNT):
        # The dot product of two cluster means is the mean cosine between their members.
        means = _compute_cluster_means(embeddings, clusters)
        blocks = _partition_into_blocks(means, np.arange(len(means)), rng)
        merged_clusters, cluster_count = np.empty(len(means), np.int64), 0
        for block in blocks:
            block_clusters = _cluster_by_average_linkage(means[block], min_similarity)
            merged_clusters[block] = cluster_count + block_clusters
            cluster_count += block_clusters.max() + 1
        clusters = merged_clusters[clusters]
        if len(blocks) == 1:
            break
    return clusters


def _cluster_by_average_linkage(means: np.ndarray, min_similarity: float) -> np.ndarray:
    """Return consecutive cluster indices (N,) for the vectors `means` (N, D)."""
    similarities = np.triu(means @ means.T, 1)
    # A vector with no neighbor above the threshold stays alone, and omitting it saves most of the time.
    is_similar = similarities >= min_similarity
    candidates = np.flatnonzero(is_similar.any(axis=0) | is_similar.any(axis=1))
    clusters = -np.arange(len(means))
    if len(candidates):
        distances = squareform(1 - similarities[np.ix_(candidates, candidates)], checks=False).clip(0)
        clusters[candidates] = fcluster(linkage(distances, "average"), 1 - min_similarity, "distance")
    return np.unique(clusters, return_inverse=True)[1]


def _partition_into_blocks(vectors: np.ndarray, indices: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Bisect `indices` recursively, along the difference of two random `vectors`, into blocks of similar vectors."""
    if len(indices) <= _MAX_BLOCK_SIZE:
        return [indices]
    first, second = vectors[rng.choice(indices, 2, replace=False)]
    halves = np.array_split(indices[np.argsort(vectors[indices] @ (first - second), kind="stable")], 2)
    return [block for half in halves for block in _partition_into_blocks(vectors, half, rng)]


def _rank_neighbors(search_features: np.ndarray, rank_features: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """For a sample of `clusters`, find the nearest one by `search_features`, and rank it by `rank_features`.

    A rank is the fraction of the other clusters that are nearer, so it is uniform from 0 to 1 for independent features.
    """
    cluster_count = clusters.max() + 1
    if cluster_count < 3:
        return np.empty(0)
    queries = np.random.default_rng(derive_seed("rank sample")).permutation(cluster_count)[:_RANK_SAMPLE_SIZE]
    rows = np.arange(len(queries))

    def compute_similarities(vectors: np.ndarray) -> np.ndarray:
        means = normalize_rows(_compute_cluster_means(vectors, clusters))
        similarities = means[queries] @ means.T
        similarities[rows, queries] = -np.inf
        return similarities

    neighbors = compute_similarities(search_features).argmax(axis=1)
    similarities = compute_similarities(rank_features)
    neighbor_similarities = similarities[rows, neighbors][:, None]
    # Ties count half, so that a constant feature is no evidence.
    nearer_counts = (
        (similarities > neighbor_similarities).sum(axis=1) + (similarities >= neighbor_similarities).sum(axis=1)
    ) / 2
    return nearer_counts / (cluster_count - 1)


def _compute_cluster_means(vectors: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    weights = (1 / np.bincount(clusters)[clusters]).astype(np.float32)
    return csr_array((weights, (clusters, np.arange(len(clusters))))) @ vectors


def _shrink_mean(values: np.ndarray, prior_mean: float, prior_count: int) -> float:
    return float((values.sum() + prior_mean * prior_count) / (len(values) + prior_count))
