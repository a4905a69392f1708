import itertools
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from vitproof import diversity
from vitproof.objective.regularizers import ACROSS_MEASURES, MEASURES
from vitproof.objective.token_mixing import compute_patch_weights

INITIAL_VECTORS = torch.rand(2, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
EDGE_CASE_FACTORIES = {
    "random": lambda: torch.randn(2, 49, 32),
    "identical": lambda: torch.randn(2, 1, 32).repeat(1, 49, 1),
    "nearly_identical": lambda: torch.randn(2, 1, 32) + 1e-3 * torch.randn(2, 49, 32),
    "zero": lambda: torch.zeros(2, 49, 32),
    "orthonormal": lambda: torch.eye(32).repeat(2, 1, 1),
    "single_vector": lambda: torch.randn(2, 1, 32),
}


def compute_cosine_matrix(first, last):
    return torch.stack([torch.stack([x @ y / (x.norm() * y.norm()) for y in last]) for x in first])


def compute_pairwise_squared_distances(vectors):
    return [(x - y).square().sum() for x, y in itertools.permutations(vectors, 2)]


def compute_reference_gap(vectors, initial_vectors):
    def estimate_dominant_eigenvalue(matrix, initial_vector):
        iterate = matrix @ initial_vector
        return iterate @ matrix @ iterate / (iterate @ iterate)

    gram = vectors @ vectors.T
    max_eigenvalue = estimate_dominant_eigenvalue(gram, initial_vectors[0])
    shifted_gram = gram - max_eigenvalue * torch.eye(len(gram)).double()
    min_eigenvalue = estimate_dominant_eigenvalue(shifted_gram, initial_vectors[1]) + max_eigenvalue
    return (max_eigenvalue - min_eigenvalue) ** 2


def compute_reference_contrastive(first, last):
    cosines = compute_cosine_matrix(first, last)
    token_losses = [F.softplus((row.sum() - row[i]) / (len(row) - 1) - row[i]) for i, row in enumerate(cosines)]
    return sum(token_losses) / len(token_losses)


def test_measures_match_official_implementation(shared_directory):
    inputs = load_file(shared_directory / "reference/diversity-inputs.safetensors")
    first, last, weight = inputs["first_tokens"][:, 1:], inputs["last_tokens"][:, 1:], inputs["weight"]
    heads = inputs["attention"].flatten(2)
    # The reference has a full target distribution per patch. The loss is linear in it, so sum over the classes.
    logits, targets = inputs["token_logits"][:, 1:].reshape(-1, 1, 1, 5), inputs["patch_targets"].flatten(0, 1)
    token_mixing_loss = sum(
        target[label] * diversity.token_mixing(patch_logits, torch.tensor([label]), torch.tensor([0]), torch.ones(1), 0)
        for patch_logits, target in zip(logits, targets, strict=True)
        for label in range(5)
    ) / len(targets)
    actual = {
        "token_cosine": diversity.cosine(last),
        "token_cosine_first": diversity.cosine(first),
        "token_cosine_abs_first": diversity.absolute_cosine(first),
        "cross_layer_contrastive": diversity.contrastive(first, last),
        "head_cosine": diversity.cosine(heads),
        "token_mixing_mean_over_patches": token_mixing_loss,
        "soft_orthogonality_weight": diversity.soft_orthogonality(weight),
        "soft_orthogonality_heads": diversity.soft_orthogonality(heads),
        "soft_orthogonality_unit_tokens": diversity.soft_orthogonality(diversity.unit(last)),
        "separation_weight": diversity.separation(weight),
        "separation_tokens": diversity.separation(last),
        "gram_determinant_weight": diversity.gram_determinant(weight),
        "gram_determinant_tokens": diversity.gram_determinant(last),
        "gram_determinant_heads": diversity.gram_determinant(heads),
        "eigenvalue_gap_weight_exact": diversity.exact_eigenvalue_gap(weight),
        "eigenvalue_gap_weight_estimate": diversity.eigenvalue_gap(weight, starts=inputs["start_vectors"]),
    }
    expected = json.loads((shared_directory / "reference/diversity-values.json").read_text())
    assert {name: values.mean().item() for name, values in actual.items()} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("measure", "reference"),
    [
        (diversity.cosine, lambda x: compute_cosine_matrix(x, x).mean()),
        (diversity.absolute_cosine, lambda x: compute_cosine_matrix(x, x).abs().mean()),
        (diversity.soft_orthogonality, lambda x: torch.linalg.matrix_norm(x @ x.T - torch.eye(5)) ** 2),
        (diversity.separation, lambda x: -min(compute_pairwise_squared_distances(x / x.norm(dim=1, keepdim=True)))),
        (
            diversity.gram_determinant,
            lambda x: -torch.logdet(torch.exp(2 * compute_cosine_matrix(x, x) - 2) + 1e-6 * torch.eye(5)),
        ),
        (diversity.mean_squared_distance, lambda x: torch.stack(compute_pairwise_squared_distances(x)).mean()),
        (
            lambda x: diversity.eigenvalue_gap(x, starts=INITIAL_VECTORS),
            lambda x: compute_reference_gap(x, INITIAL_VECTORS),
        ),
        (lambda x: diversity.contrastive(x, x.cos()), lambda x: compute_reference_contrastive(x, x.cos())),
        (
            lambda x: diversity.aligned_cosine(x, x.cos()),
            lambda x: compute_cosine_matrix(x, x.cos()).diag().abs().mean(),
        ),
    ],
)
def test_values_and_gradients_match_definition(measure, reference):
    inputs = torch.randn(3, 5, 7, dtype=torch.float64, requires_grad=True)
    actual, expected = measure(inputs), torch.stack([reference(vectors) for vectors in inputs])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("edge_case", EDGE_CASE_FACTORIES)
@pytest.mark.parametrize("name", [*MEASURES, *ACROSS_MEASURES])
def test_gradients_are_finite_in_half_precision(name, edge_case, dtype):
    vectors = (0.2 * EDGE_CASE_FACTORIES[edge_case]()).to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype):
        values = MEASURES[name](vectors) if name in MEASURES else ACROSS_MEASURES[name](vectors, vectors.flip(0))
    assert values.dtype == torch.float32
    assert values.isfinite().all()
    assert torch.autograd.grad(values.mean(), vectors)[0].isfinite().all()


def test_token_mixing_matches_cross_entropy_with_soft_targets():
    logits = torch.randn(4, 6, 5, dtype=torch.float64, requires_grad=True)
    labels, weights = torch.tensor([0, 3, 3, 1]), torch.rand(4, 6, 1, dtype=torch.float64)
    one_hot_labels = F.one_hot(labels, 5)[:, None]
    targets = weights * one_hot_labels + (1 - weights) * one_hot_labels.flip(0)
    expected = F.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1), label_smoothing=0.1)
    actual = diversity.token_mixing(logits, labels, labels.flip(0), weights[..., 0], 0.1)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))


@pytest.mark.parametrize(
    ("height", "width", "row_count", "column_count"), [(16, 24, 2, 3), (20, 20, 2, 2), (20, 20, 3, 3)]
)
def test_patch_weights_equal_mask_mean_per_patch(height, width, row_count, column_count):
    mask = (torch.rand(height, width) < 0.5).float()
    expected = [
        mask[8 * row : 8 * row + 8, 8 * column : 8 * column + 8].mean()
        for row in range(row_count)
        for column in range(column_count)
    ]
    torch.testing.assert_close(compute_patch_weights(mask, 8, row_count, column_count), torch.stack(expected))


def test_residual_energy_and_effective_rank_match_svd():
    matrix = torch.randn(9, 6, dtype=torch.float64)
    u, s, vt = np.linalg.svd(matrix.numpy(), full_matrices=False)
    approximations = [(u[:, :rank] * s[:rank]) @ vt[:rank] for rank in range(7)]
    expected_energy = [((matrix.numpy() - low_rank) ** 2).sum() / (s**2).sum() for low_rank in approximations]
    expected_rank = np.exp(-(s / s.sum() * np.log(s / s.sum())).sum())
    spectrum = diversity.compute_spectrum(matrix)
    assert diversity.compute_residual_energy(spectrum).tolist() == pytest.approx(expected_energy)
    assert diversity.compute_effective_rank(spectrum) == pytest.approx(expected_rank)
