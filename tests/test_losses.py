import pytest
import torch
from torch.nn import functional as F

from vitproof import losses


def create_leaf_tensor(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def assert_values_and_gradients_close(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, inputs), torch.autograd.grad(expected, inputs))


def compute_reference_contrastive(features, distributions, negatives, temperature):
    candidates = [vector / vector.norm() for vector in (*features, *negatives)]
    anchor_losses = []
    for i, anchor in enumerate(candidates[: len(features)]):
        denominator = sum(torch.exp(anchor @ other / temperature) for j, other in enumerate(candidates) if j != i)
        weights = {j: distributions[i] @ distributions[j] for j in range(len(features)) if j != i}
        if sum(weights.values()) > 0:
            log_likelihood = sum(
                weight * torch.log(torch.exp(anchor @ candidates[j] / temperature) / denominator)
                for j, weight in weights.items()
            )
            anchor_losses.append(-log_likelihood / sum(weights.values()))
    return sum(anchor_losses) / len(anchor_losses)


def test_uniform_matches_definition():
    logits = create_leaf_tensor(5, 7)
    expected = sum(-torch.log(row.exp()[k] / row.exp().sum()) / 7 for row in logits for k in range(7)) / 5
    assert_values_and_gradients_close(losses.uniform(logits), expected, logits)


def test_l2_matches_definition():
    logits, negative_logits = create_leaf_tensor(5, 7), create_leaf_tensor(5, 7)
    distances = [
        ((row.softmax(0) - negative_row.softmax(0)) ** 2).sum().sqrt()
        for row, negative_row in zip(logits, negative_logits, strict=True)
    ]
    actual, expected = losses.l2(logits, negative_logits), -sum(distances) / 5
    assert_values_and_gradients_close(actual, expected, (logits, negative_logits))


def test_l2_has_finite_gradients_for_equal_predictions():
    logits = create_leaf_tensor(3, 4)
    assert torch.autograd.grad(losses.l2(logits, logits.detach()), logits)[0].isfinite().all()


@pytest.mark.parametrize("negative_count", [0, 2, 6])
@pytest.mark.parametrize("use_soft_labels", [False, True])
def test_contrastive_matches_definition(negative_count, use_soft_labels):
    features, negatives = create_leaf_tensor(6, 8), create_leaf_tensor(negative_count, 8)
    labels = torch.tensor([0, 0, 0, 1, 1, 2])
    distributions = F.one_hot(labels).double()
    if use_soft_labels:
        labels = distributions = 0.7 * distributions + 0.3 * distributions.flip(0)
    actual = losses.contrastive(features, labels, negatives if negative_count else None, 0.2)
    expected = compute_reference_contrastive(features, distributions, negatives, 0.2)
    assert_values_and_gradients_close(actual, expected, (features, negatives) if negative_count else features)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_contrastive_without_positives_has_zero_value_and_gradient(batch_size):
    features = create_leaf_tensor(batch_size, 8)
    loss = losses.contrastive(features, torch.arange(batch_size))
    assert loss == 0
    assert torch.equal(torch.autograd.grad(loss, features)[0], torch.zeros_like(features))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_losses_compute_in_float32_under_autocast(dtype):
    outputs, negatives, labels = torch.randn(6, 9).to(dtype), torch.randn(6, 9).to(dtype), torch.arange(6) % 2

    def compute_all_losses(outputs, negatives):
        return torch.stack(
            [
                losses.uniform(outputs),
                losses.l2(outputs, negatives),
                losses.contrastive(outputs, labels, negatives=negatives),
            ]
        )

    with torch.autocast("cpu", dtype):
        actual = compute_all_losses(outputs, negatives)
    assert torch.equal(actual, compute_all_losses(outputs.float(), negatives.float()))
