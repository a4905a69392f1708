"""The losses on negative views of Qin et al. (2022, section 4).

Each runs with autocast disabled and casts half-precision inputs to float32.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from vitproof.runtime.precision import upcast_to_float32

__all__ = ["contrastive", "l2", "uniform"]


@upcast_to_float32
def uniform(negative_logits: Tensor) -> Tensor:
    """Compute the cross-entropy against the uniform distribution over the K classes (eq. 2).

    Args:
        negative_logits: Logits of the negative views, of shape (B, K).

    Returns:
        The scalar loss, averaged over the batch.
    """
    return -negative_logits.log_softmax(dim=-1).mean()


@upcast_to_float32
def l2(logits: Tensor, negative_logits: Tensor) -> Tensor:
    """Compute the negated Euclidean distance between the class probabilities of images and of their views (eq. 3).

    Args:
        logits: Logits of the images, of shape (B, K).
        negative_logits: Logits of their negative views in the same order, of shape (B, K).

    Returns:
        The scalar loss, averaged over the batch.
    """
    # The gradient of vector_norm at zero is zero, whereas that of square().sum().sqrt() is NaN.
    return -torch.linalg.vector_norm(logits.softmax(dim=-1) - negative_logits.softmax(dim=-1), dim=-1).mean()


@upcast_to_float32
def contrastive(features: Tensor, labels: Tensor, negatives: Tensor | None = None, temperature: float = 0.1) -> Tensor:
    """Compute the supervised contrastive loss, with the negative views in every denominator (eq. 4).

    Args:
        features: Features of the images, of shape (B, D). They need not be normalized.
        labels: Class indices of shape (B,), or class distributions of shape (B, K).
        negatives: Features of the negative views, of shape (M, D).
        temperature: Divisor of the cosine similarities.

    Returns:
        The scalar loss, averaged over the anchors that have a positive. It is 0 if no anchor has one.
    """
    candidates = F.normalize(features if negatives is None else torch.cat([features, negatives]), dim=-1)
    batch_size = len(features)
    logits = candidates[:batch_size] @ candidates.T / temperature
    self_mask = torch.eye(*logits.shape, dtype=torch.bool, device=logits.device)
    # Mask with the lowest finite value, because -inf gives NaN for batch_size=1.
    log_denominators = logits.masked_fill(self_mask, torch.finfo(logits.dtype).min).logsumexp(dim=1, keepdim=True)

    positive_weights = compute_positive_weights(labels).to(logits.dtype)
    weight_sums = positive_weights.sum(dim=1, keepdim=True)
    has_positive = weight_sums > 0
    normalized_weights = positive_weights / torch.where(has_positive, weight_sums, 1)
    return (normalized_weights * (log_denominators - logits[:, :batch_size])).sum() / has_positive.sum().clamp(min=1)


@upcast_to_float32
def compute_positive_weights(labels: Tensor) -> Tensor:
    """Compute the probability (B, B) that samples i and j have the same class, with a zero diagonal.

    `labels` holds class indices (B,) or class distributions (B, K).
    """
    probabilities = (labels[:, None] == labels).float() if labels.ndim == 1 else labels @ labels.T
    return probabilities.masked_fill(torch.eye(len(labels), dtype=torch.bool, device=labels.device), 0)
