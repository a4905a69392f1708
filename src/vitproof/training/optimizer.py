"""The optimizer, its parameter groups and its learning rate schedule."""

import math
from collections import defaultdict
from typing import Any

import torch
from timm.optim import param_groups_layer_decay

from vitproof.config.schema import OptimizerConfig
from vitproof.models.backbones.structure import find_layer_indices, get_position_embedding
from vitproof.models.classifier import Classifier
from vitproof.models.head import get_head_parameters
from vitproof.objective import Objective


def create_optimizer(objective: Objective, classifier: Classifier, config: OptimizerConfig) -> torch.optim.Optimizer:
    """Return the optimizer of `config` for all parameters of `objective`, which wraps the model of `classifier`.

    Each parameter group has an `lr_scale`, from the layer decay, `config.position_lr_scale` or `config.head_lr_scale`.
    """
    assert config.weight_decay is not None and config.layer_decay is not None
    groups = _create_parameter_groups(classifier.model, config.weight_decay, config.layer_decay)
    if config.position_lr_scale not in (None, 1):
        _scale_learning_rate(groups, get_position_embedding(classifier.model), config.position_lr_scale)
    head_parameters = get_head_parameters(classifier)
    if objective.token_mixing is not None:
        head_parameters += objective.token_mixing.parameters()
    head_parameter_ids = set(map(id, head_parameters))
    for group in groups:
        group["params"] = [parameter for parameter in group["params"] if id(parameter) not in head_parameter_ids]
    for parameter in head_parameters:
        weight_decay = config.weight_decay if parameter.ndim > 1 else 0.0
        groups.append({"params": [parameter], "lr_scale": config.head_lr_scale, "weight_decay": weight_decay})
    groups = [group for group in groups if group["params"]]
    if config.name == "sgd":
        return torch.optim.SGD(groups, momentum=config.momentum, fused=True)
    return torch.optim.AdamW(groups, betas=(config.momentum, 0.999), fused=True)


def compute_learning_rate(step: int, total_steps: int, peak_learning_rate: float, warmup_fraction: float) -> float:
    """Return the learning rate at `step`: linear warmup, then a cosine decay that reaches 0 at `total_steps`."""
    warmup_steps = round(total_steps * warmup_fraction)
    if step < warmup_steps:
        return peak_learning_rate * (step + 1) / warmup_steps
    return peak_learning_rate * (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps))) / 2


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    """Set the learning rate of each parameter group of `optimizer` to `learning_rate` times its `lr_scale`."""
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group["lr_scale"]


def _scale_learning_rate(groups: list[dict[str, Any]], parameter: torch.Tensor | None, lr_scale: float) -> None:
    """Move `parameter`, if it is in one of `groups`, to a new group whose learning rate is `lr_scale` times as high."""
    for group in list(groups):
        other_parameters = [other for other in group["params"] if other is not parameter]
        if len(other_parameters) < len(group["params"]):
            group["params"] = other_parameters
            groups.append(group | {"params": [parameter], "lr_scale": group["lr_scale"] * lr_scale})


def _create_parameter_groups(model: Any, weight_decay: float, layer_decay: float) -> list[dict[str, Any]]:
    """Group the trainable parameters of `model` by layer, and by whether `weight_decay` applies to them."""
    if hasattr(model, "group_matcher"):
        no_decay_names = model.no_weight_decay() if hasattr(model, "no_weight_decay") else ()
        return param_groups_layer_decay(model, weight_decay, no_decay_names, layer_decay=layer_decay)
    layer_indices = find_layer_indices(model)
    last_index = max(layer_indices.values())
    parameters_by_setting = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            lr_scale = layer_decay ** (last_index - layer_indices[name])
            parameters_by_setting[lr_scale, weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
    return [
        {"params": parameters, "lr_scale": lr_scale, "weight_decay": group_decay}
        for (lr_scale, group_decay), parameters in parameters_by_setting.items()
    ]
