import pytest
import timm
import torch
from samples import create_tiny_model
from torch.nn import functional as F
from training_samples import read_log_entries

import vitproof
from vitproof import InputError
from vitproof.training.linear_probe import fit_logistic_regression


@pytest.fixture
def labels():
    return torch.arange(300) % 3


@pytest.fixture
def features(labels):
    return torch.randn(300, 8) + F.one_hot(labels, 8)


def test_logistic_regression_reaches_stationary_point_of_penalized_loss(features, labels):
    weight, bias = fit_logistic_regression(features, labels, class_count=3)
    centered_features = features - features.mean(0)
    residuals = F.linear(features, weight, bias).softmax(1) - F.one_hot(labels)
    cross_entropy_gradient = residuals.T @ centered_features
    penalty_gradient = 2 * 0.1 * 8 * centered_features.square().mean() * weight
    torch.testing.assert_close(cross_entropy_gradient, -penalty_gradient, atol=0.1, rtol=0)


def test_logistic_regression_is_invariant_to_feature_scale_and_offset(features, labels):
    transformed_features = 50 * features + 7
    actual = F.linear(transformed_features, *fit_logistic_regression(transformed_features, labels, class_count=3))
    expected = F.linear(features, *fit_logistic_regression(features, labels, class_count=3))
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("family", ["plain", "distilled", "resnet"])
def test_fit_head_reduces_cross_entropy_of_first_step(tmp_path, image_directory, fast_train_settings, family):
    model = timm.create_model("test_resnet") if family == "resnet" else create_tiny_model(family)
    settings = fast_train_settings | {"model": model, "recipe": "plain", "lr": 0, "max_steps": 1, "image_size": 32}

    def compute_initial_cross_entropy(fit_head):
        run = vitproof.train(image_directory, tmp_path / str(fit_head), fit_head=fit_head, **settings)
        return read_log_entries(run, "cross_entropy")[0]["cross_entropy"]

    assert compute_initial_cross_entropy(fit_head=True) < 0.5 * compute_initial_cross_entropy(fit_head=False)


def test_fit_head_rejects_head_with_normalization_layer(tmp_path, image_directory):
    model = timm.create_model("levit_128s", embed_dim=(16, 32, 48), depth=(1, 1, 1), num_heads=(1, 1, 1))
    with pytest.raises(InputError, match="not one linear layer"):
        vitproof.train(image_directory, tmp_path / "run", model=model, fit_head=True)
    assert not (tmp_path / "run").exists()
