"""Replacement, initialization and inspection of a classifier's head. A distilled DeiT has two heads."""

from typing import Any

import torch
from torch import Tensor, nn

from vitproof.errors import InputError
from vitproof.label_map import LabelMap
from vitproof.models.adapter import get_output_layer
from vitproof.models.backbones import create_backbone
from vitproof.models.classifier import Classifier


def replace_head(classifier: Classifier, label_map: LabelMap, zero_init: bool) -> None:
    """Give `classifier` a new head for the classes of `label_map`.

    With `zero_init`, the output layer starts at zero, so that a random head does not perturb pretrained features.
    """
    create_backbone(classifier.model).reset_head(len(label_map.names))
    classifier.label_map, classifier.has_new_head = label_map, True
    if zero_init:
        for head in _get_heads(classifier):
            # Zeros in an earlier layer would block all gradients.
            for parameter in get_output_layer(head).parameters():
                nn.init.zeros_(parameter)


def require_linear_head(classifier: Classifier) -> None:
    """Raise InputError unless each head of `classifier` is a single linear layer."""
    heads = _get_heads(classifier)
    if not heads or not all(isinstance(head, nn.Linear | nn.Conv2d) for head in heads):
        raise InputError(f"The head of {classifier.name} is not one linear layer. Omit --fit-head.")


@torch.no_grad()
def set_head_weights(classifier: Classifier, weight: Tensor, bias: Tensor) -> None:
    """Copy `weight` (K, D) and `bias` (K,) into each linear head of `classifier`."""
    for head in _get_heads(classifier):
        head.weight.copy_(weight.view_as(head.weight))
        if head.bias is not None:
            head.bias.copy_(bias)


def get_head_parameters(classifier: Classifier) -> list[nn.Parameter]:
    """Return the parameters of the heads of `classifier`."""
    return [parameter for head in _get_heads(classifier) for parameter in head.parameters()]


def get_head_tensors(classifier: Classifier) -> list[Tensor]:
    """Return the parameters and buffers of the heads of `classifier`."""
    return [tensor for head in _get_heads(classifier) for tensor in head.state_dict(keep_vars=True).values()]


def _get_heads(classifier: Classifier) -> tuple[Any, ...]:
    return create_backbone(classifier.model).get_heads()
