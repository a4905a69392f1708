import copy

import pytest
import timm
import torch
from samples import create_tiny_model
from torch import nn
from torch.nn import functional as F

from vitproof import InputError, Objective, losses, patches


def compute_pre_logits(model, images):
    return model.forward_head(model.forward_features(images), pre_logits=True)


@pytest.mark.parametrize("fraction", [1, 0.25])
@pytest.mark.parametrize("loss_name", ["uniform", "l2", "contrastive"])
def test_loss_and_gradients_match_two_timm_forward_passes(images, labels, create_generator, loss_name, fraction):
    model, generator = create_tiny_model("plain"), create_generator()
    objective = Objective(model, "negative", negative={"loss": loss_name, "weight": 1.5, "fraction": fraction})
    actual = objective(images, labels, create_generator()).loss

    image_indices = torch.arange(8) if fraction == 1 else torch.randperm(8, generator=generator)[:2]
    views = patches.rotate(images[image_indices], 8, generator)
    negative_term = {
        "uniform": losses.uniform(model(views)),
        "l2": losses.l2(model(images)[image_indices], model(views)),
        "contrastive": losses.contrastive(compute_pre_logits(model, images), labels, compute_pre_logits(model, views)),
    }[loss_name]
    expected = F.cross_entropy(model(images), labels) + 1.5 * negative_term
    torch.testing.assert_close(actual, expected)
    parameters = list(model.parameters())
    torch.testing.assert_close(torch.autograd.grad(actual, parameters), torch.autograd.grad(expected, parameters))


def test_contrastive_loss_without_views_matches_reference_and_reports_positive_fraction(images, labels):
    model = create_tiny_model("plain")
    output = Objective(model, "negative", negative={"loss": "contrastive", "views": []})(images, labels)
    expected = losses.contrastive(compute_pre_logits(model, images), labels)
    torch.testing.assert_close(output.terms["negative_contrastive"], expected)
    assert output.statistics["anchors_with_positive"] == 6 / 8


def test_contrastive_loss_rejects_model_without_pre_logits():
    with pytest.raises(InputError, match="pre-logits"):
        Objective(nn.Flatten(), "negative", negative={"loss": "contrastive"})


def test_negative_pass_does_not_update_batch_norm_statistics(images, labels):
    model = timm.create_model("test_resnet", num_classes=5)
    reference_model = copy.deepcopy(model)
    Objective(model, "negative", negative={"loss": "contrastive"})(images, labels).loss.backward()
    reference_model(images)
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict())
    assert all(module.training for module in model.modules())


def test_gradient_checkpointing_preserves_batch_norm_model_gradients(images, labels, create_generator):
    initial_model = timm.create_model("test_resnet", num_classes=5, zero_init_last=False)

    def compute_gradients(gradient_checkpointing):
        model = copy.deepcopy(initial_model)
        model.set_grad_checkpointing(gradient_checkpointing)
        Objective(model, "negative")(images, labels, create_generator()).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    expected = compute_gradients(gradient_checkpointing=False)
    actual = compute_gradients(gradient_checkpointing=True)
    torch.testing.assert_close(actual, expected)
