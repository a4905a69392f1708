"""Resolution of the settings whose defaults depend on the model and on the data."""

import dataclasses
import math
import os

from torch import nn

from vitproof.config.fields import apply_overrides, get_setting_values
from vitproof.config.schema import DEFAULT_MODEL, Recipe
from vitproof.data.sources import DataSource, demo, is_demo
from vitproof.errors import InputError
from vitproof.models.backbones import create_backbone
from vitproof.models.backbones.base import Backbone
from vitproof.models.backbones.structure import has_untrained_position_embedding
from vitproof.models.classifier import Classifier
from vitproof.models.loading import ModelSource
from vitproof.runtime import distributed

_TARGET_FINE_TUNING_STEPS = 200
_MIN_FINE_TUNING_EPOCHS, _MAX_FINE_TUNING_EPOCHS = 5, 20
_FROM_SCRATCH_EPOCHS = 100
_REFERENCE_BATCH_SIZE = 64
_REFERENCE_WIDTH = 192
# Patch tokens start at about 0.6, so a position embedding must be able to grow to this size to affect them.
_TARGET_POSITION_MAGNITUDE = 0.2
_MAX_POSITION_LR_SCALE = 50


def resolve_model_name(recipe: Recipe, model: ModelSource | None, data: DataSource) -> Recipe:
    """Return `recipe` with `model` as its model name. Without any model, use the default one for `data`."""
    if isinstance(model, nn.Module):
        architecture = getattr(model, "pretrained_cfg", {}).get("architecture", type(model).__name__)
        return dataclasses.replace(recipe, model=architecture)
    name = recipe.model if model is None else os.fspath(model)
    if name is None and is_demo(data):
        image_size, epochs = recipe.image_size or demo.IMAGE_SIZE, recipe.epochs or demo.EPOCHS
        return dataclasses.replace(recipe, model=demo.MODEL, image_size=image_size, epochs=epochs)
    return dataclasses.replace(recipe, model=name or DEFAULT_MODEL)


def resolve_defaults(recipe: Recipe, classifier: Classifier, image_count: int) -> Recipe:
    """Return `recipe` with a value for each unset setting of the schedule, given `image_count` training images.

    Raises:
        InputError: If `recipe.batch_size` is not divisible by the world size.
    """
    batch_size = _resolve_batch_size(recipe.batch_size, image_count)
    images_per_step = batch_size * recipe.optimizer.accumulate
    fine_tuning_epochs = math.ceil(_TARGET_FINE_TUNING_STEPS * images_per_step / image_count)
    fine_tuning_epochs = min(max(fine_tuning_epochs, _MIN_FINE_TUNING_EPOCHS), _MAX_FINE_TUNING_EPOCHS)
    backbone = create_backbone(classifier.model)
    defaults = {
        "epochs": fine_tuning_epochs if recipe.pretrained else _FROM_SCRATCH_EPOCHS,
        "lr": float(f"{_compute_default_learning_rate(recipe, backbone, images_per_step):.2g}"),
        "optimizer.weight_decay": 0.05 if recipe.optimizer.name == "adamw" else 0.0,
        "optimizer.layer_decay": 0.85 if recipe.pretrained and backbone.is_transformer else 1.0,
        "optimizer.head_lr_scale": 10.0 if recipe.pretrained and classifier.has_new_head else 1.0,
    }
    values = get_setting_values(recipe)
    overrides = {key: default for key, default in defaults.items() if values[key] is None}
    recipe = apply_overrides(
        recipe, overrides | {"batch_size": batch_size, "image_size": classifier.preprocessing.size}
    )
    if recipe.optimizer.position_lr_scale is not None:
        return recipe
    position_lr_scale = _compute_position_lr_scale(recipe, backbone, math.ceil(image_count / images_per_step))
    return apply_overrides(recipe, {"optimizer.position_lr_scale": position_lr_scale})


def _compute_position_lr_scale(recipe: Recipe, backbone: Backbone, steps_per_epoch: int) -> float:
    """Return 1, or more if the position embedding is untrained and the schedule is too short to train it."""
    assert recipe.epochs is not None and recipe.lr is not None
    if recipe.optimizer.name != "adamw" or not recipe.lr or not has_untrained_position_embedding(backbone.model):
        return 1.0
    # AdamW moves a parameter by up to the learning rate in each step, and the schedule averages half of its peak.
    max_change = min(recipe.epochs * steps_per_epoch, recipe.max_steps or math.inf) * recipe.lr / 2
    return float(min(max(round(_TARGET_POSITION_MAGNITUDE / max_change), 1), _MAX_POSITION_LR_SCALE))


def _resolve_batch_size(requested_batch_size: int | None, image_count: int) -> int:
    world_size = distributed.get_world_size()
    if requested_batch_size and requested_batch_size % world_size:
        raise InputError(f"batch_size={requested_batch_size} must be divisible by world_size={world_size}.")
    batch_size = requested_batch_size or (32 if image_count < 5000 else 64 * world_size)
    return math.ceil(min(batch_size, image_count) / world_size) * world_size


def _compute_default_learning_rate(recipe: Recipe, backbone: Backbone, images_per_step: int) -> float:
    if recipe.optimizer.name == "sgd":
        return (0.01 if recipe.pretrained else 0.05) * images_per_step / _REFERENCE_BATCH_SIZE
    if not recipe.pretrained:
        return min(5e-4 * math.sqrt(images_per_step / _REFERENCE_BATCH_SIZE), 1e-3)
    # Wider transformers need lower learning rates. A CNN's features are wide for its size, so its width is ignored.
    width = backbone.attention_width or _REFERENCE_WIDTH
    return 3e-4 * math.sqrt(images_per_step / _REFERENCE_BATCH_SIZE * _REFERENCE_WIDTH / width)
