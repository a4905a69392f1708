"""The similarity measures of Chen et al. (2022), used as regularizers and as audit metrics.

A measure maps sets of N vectors (..., N, D) to one value per set (...). A set is the tokens of an image, its flattened
attention heads, or the rows of a weight matrix. Lower values mean more diverse vectors, unless noted. Each measure runs
with autocast disabled and casts half-precision inputs to float32.
"""

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from vitproof.runtime.device import to_device
from vitproof.runtime.precision import upcast_to_float32

__all__ = [
    "absolute_cosine",
    "aligned_cosine",
    "contrastive",
    "cosine",
    "eigenvalue_gap",
    "exact_eigenvalue_gap",
    "gram_determinant",
    "mean_squared_distance",
    "separation",
    "soft_orthogonality",
    "token_mixing",
    "unit",
]

_EPSILON = 1e-12


@upcast_to_float32
def unit(vectors: Tensor) -> Tensor:
    """Normalize vectors to unit L2 norm.

    A zero vector maps to zero. Unlike that of `F.normalize`, its gradient does not overflow in half precision.

    Args:
        vectors: Vectors of shape (..., D).

    Returns:
        Unit vectors of shape (..., D).
    """
    norms = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors / torch.where(norms > _EPSILON, norms, 1)


@upcast_to_float32
def cosine(vectors: Tensor) -> Tensor:
    """Compute the mean signed cosine similarity over all N * N pairs, including the diagonal.

    Args:
        vectors: Sets of vectors, of shape (..., N, D).

    Returns:
        One value per set, of shape (...).
    """
    # This equals the mean of the Gram matrix of the unit vectors, without the O(N^2) product.
    return unit(vectors).mean(dim=-2).square().sum(dim=-1)


@upcast_to_float32
def absolute_cosine(vectors: Tensor, diagonal: bool = True) -> Tensor:
    """Compute the mean absolute cosine similarity over pairs of vectors.

    Args:
        vectors: Sets of vectors, of shape (..., N, D).
        diagonal: Whether to include the pair of each vector with itself.

    Returns:
        One value per set, of shape (...).
    """
    similarities = _compute_gram_matrix(unit(vectors)).abs()
    return similarities.mean(dim=(-2, -1)) if diagonal else _average_off_diagonal(similarities)


@upcast_to_float32
def soft_orthogonality(vectors: Tensor) -> Tensor:
    """Compute the squared Frobenius norm of the Gram matrix minus the identity.

    Args:
        vectors: Sets of vectors, of shape (..., N, D). They are not normalized first.

    Returns:
        One value per set, of shape (...).
    """
    gram = _compute_gram_matrix(vectors)
    return (gram - _create_identity_like(gram)).square().sum(dim=(-2, -1))


@upcast_to_float32
def eigenvalue_gap(vectors: Tensor, generator: Generator | None = None, starts: Tensor | None = None) -> Tensor:
    """Estimate the squared gap between the extreme eigenvalues of the Gram matrix, by one power iteration for each.

    The published loss weights assume this estimate, which is far below `exact_eigenvalue_gap`.

    Args:
        vectors: Sets of vectors, of shape (..., N, D).
        generator: CPU generator for the initial vectors. Defaults to the global generator.
        starts: Initial vectors of the two power iterations, of shape (2, ..., N). Defaults to samples from U[0, 1).

    Returns:
        One value per set, of shape (...).
    """
    if starts is None:
        starts = torch.rand(2, *vectors.shape[:-1], generator=generator)

    initial_vectors = to_device(starts, vectors.device, vectors.dtype).movedim(0, -2)
    gram_products = (initial_vectors @ vectors) @ vectors.mT

    def compute_rayleigh_quotient(index: int, shift: Tensor | float) -> Tensor:
        """Estimate the dominant eigenvalue of `gram - shift * I` from initial vector `index`."""
        iterate = gram_products[..., index : index + 1, :] - shift * initial_vectors[..., index : index + 1, :]
        squared_norm = iterate.square().sum(dim=-1, keepdim=True)
        quadratic_form = (iterate @ vectors).square().sum(dim=-1, keepdim=True) - shift * squared_norm
        return quadratic_form / torch.where(squared_norm > _EPSILON, squared_norm, 1)

    max_eigenvalue = compute_rayleigh_quotient(0, 0.0)
    # The dominant eigenvalue of the shifted matrix is min_eigenvalue - max_eigenvalue.
    return compute_rayleigh_quotient(1, max_eigenvalue).square()[..., 0, 0]


@upcast_to_float32
def exact_eigenvalue_gap(vectors: Tensor) -> Tensor:
    """Compute the squared gap between the extreme eigenvalues of the Gram matrix, by eigendecomposition.

    Args:
        vectors: Sets of vectors, of shape (..., N, D).

    Returns:
        One value per set, of shape (...).
    """
    eigenvalues = torch.linalg.eigvalsh(_compute_gram_matrix(vectors))
    return (eigenvalues[..., -1] - eigenvalues[..., 0]).square()


@upcast_to_float32
def separation(vectors: Tensor) -> Tensor:
    """Compute the negated minimum squared distance between two distinct vectors, after normalization.

    Args:
        vectors: Sets of vectors, of shape (..., N, D).

    Returns:
        One value per set, of shape (...).
    """
    squared_distances = _compute_squared_distances(unit(vectors))
    # Squared distances between unit vectors are at most 4, so adding 4 excludes the diagonal from the minimum.
    return -(squared_distances + 4 * _create_identity_like(squared_distances)).amin(dim=(-2, -1))


@upcast_to_float32
def gram_determinant(vectors: Tensor) -> Tensor:
    """Compute the negated log determinant of the Gaussian kernel matrix of the normalized vectors, in float64.

    Args:
        vectors: Sets of vectors, of shape (..., N, D).

    Returns:
        One value per set, of shape (...).
    """
    # Nearly equal vectors give NaN in float32, and MPS does not support float64.
    vectors_float64 = (vectors.cpu() if vectors.is_mps else vectors).double()
    kernel = torch.exp(-_compute_squared_distances(unit(vectors_float64)))
    cholesky_factor = torch.linalg.cholesky_ex(kernel + 1e-6 * _create_identity_like(kernel)).L
    return (-2 * cholesky_factor.diagonal(dim1=-2, dim2=-1).log().sum(dim=-1)).to(vectors)


@upcast_to_float32
def mean_squared_distance(vectors: Tensor) -> Tensor:
    """Compute the mean squared Euclidean distance between two distinct vectors. Higher values are more diverse.

    Args:
        vectors: Sets of vectors, of shape (..., N, D).

    Returns:
        One value per set, of shape (...).
    """
    return _average_off_diagonal(_compute_squared_distances(vectors))


@upcast_to_float32
def contrastive(first: Tensor, last: Tensor) -> Tensor:
    """Compute the cross-layer contrastive loss.

    It is low when token i of `first` is more similar to token i of `last` than to the other tokens of `last`.

    Args:
        first: Tokens of an earlier layer, of shape (..., N, D).
        last: Tokens of the last layer, of shape (..., N, D).

    Returns:
        One value per set, of shape (...).
    """
    first, last = unit(first), unit(last)
    positive_similarities = (first * last).sum(dim=-1)
    similarity_sums = (first * last.sum(dim=-2, keepdim=True)).sum(dim=-1)
    negative_similarities = (similarity_sums - positive_similarities) / max(first.shape[-2] - 1, 1)
    return F.softplus(negative_similarities - positive_similarities).mean(dim=-1)


@upcast_to_float32
def aligned_cosine(first: Tensor, last: Tensor) -> Tensor:
    """Compute the mean absolute cosine similarity between the vectors at the same index in two layers.

    Args:
        first: Vectors of an earlier layer, of shape (..., N, D).
        last: Vectors of the last layer, of shape (..., N, D).

    Returns:
        One value per set, of shape (...).
    """
    return (unit(first) * unit(last)).sum(dim=-1).abs().mean(dim=-1)


@upcast_to_float32
def token_mixing(logits: Tensor, labels: Tensor, partner_labels: Tensor, shares: Tensor, smoothing: float) -> Tensor:
    """Compute the cross-entropy of per-patch logits against the labels of two mixed images (eq. 9).

    Args:
        logits: Logits of each patch, of shape (B, N, K).
        labels: Class indices of the original images, of shape (B,).
        partner_labels: Class indices of the images that were mixed in, of shape (B,).
        shares: Weight of `labels` in each patch, broadcastable to (B, N). `partner_labels` has weight `1 - shares`.
        smoothing: Label smoothing, from 0 to 1.

    Returns:
        The scalar loss, averaged over images and patches.
    """
    label_pairs = torch.stack([labels, partner_labels], dim=1).unsqueeze(1).expand(-1, logits.shape[1], -1)
    log_probabilities = logits.log_softmax(dim=2)
    label_log_probabilities, partner_log_probabilities = log_probabilities.gather(2, label_pairs).unbind(dim=2)
    log_likelihood = (shares * label_log_probabilities + (1 - shares) * partner_log_probabilities).mean()
    return -(1 - smoothing) * log_likelihood - smoothing * log_probabilities.sum() / logits.numel()


@upcast_to_float32
def compute_spectrum(matrix: Tensor) -> Tensor:
    """Compute the squared singular values (min(M, N),) of `matrix` (M, N), in descending order."""
    return torch.linalg.eigvalsh(_compute_gram_matrix(min(matrix, matrix.mT, key=len))).flip(-1).clamp(min=0)


def compute_residual_energy(squared_singular_values: Tensor) -> Tensor:
    """Compute the relative squared Frobenius error (R + 1,) of the best rank-k approximation, for k = 0, ..., R.

    `squared_singular_values` (R,) is in descending order.
    """
    tail_sums = F.pad(squared_singular_values.flip(0).cumsum(0).flip(0), (0, 1))
    return tail_sums / tail_sums[0].clamp(min=_EPSILON)


def compute_effective_rank(squared_singular_values: Tensor) -> Tensor:
    """Compute the exponential of the entropy of the L1-normalized singular values (Roy and Vetterli, 2007)."""
    return torch.special.entr(F.normalize(squared_singular_values.sqrt(), p=1, dim=-1)).sum(dim=-1).exp()


def _compute_gram_matrix(vectors: Tensor) -> Tensor:
    return vectors @ vectors.mT


def _create_identity_like(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


def _compute_squared_distances(vectors: Tensor) -> Tensor:
    gram = _compute_gram_matrix(vectors)
    squared_norms = gram.diagonal(dim1=-2, dim2=-1)
    return squared_norms.unsqueeze(-1) + squared_norms.unsqueeze(-2) - 2 * gram


def _average_off_diagonal(matrices: Tensor) -> Tensor:
    size = matrices.shape[-1]
    return (matrices.sum(dim=(-2, -1)) - matrices.diagonal(dim1=-2, dim2=-1).sum(dim=-1)) / max(size * (size - 1), 1)
