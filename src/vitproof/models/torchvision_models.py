"""torchvision's classification architectures: building one by name, and recognizing an instance."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchvision import models

from vitproof.config.image_size import ImageSize
from vitproof.errors import InputError, format_suggestions
from vitproof.label_map import LabelMap, get_imagenet_ids
from vitproof.models.adapter import TORCHVISION_PREFIX, ModuleAdapter, get_output_layer
from vitproof.models.metadata import ModelMetadata, compute_crop_pct
from vitproof.preprocessing import Preprocessing

AUXILIARY_HEAD_PREFIXES = ("AuxLogits.", "aux1.", "aux2.")
"""The keys of Inception's and GoogLeNet's auxiliary heads, which only torchvision's own training script uses."""

_INCEPTION_ARCHITECTURES = ("inception_v3", "googlenet")
_IMAGENET_CLASS_COUNT = 1000


def describe_architecture(architecture: str) -> ModelMetadata:
    """Return what "torchvision:NAME" or "torchvision:NAME.WEIGHTS" states about a model.

    Raises:
        InputError: If torchvision has no such classifier or weights.
    """
    name, _, tag = architecture.removeprefix(TORCHVISION_PREFIX).partition(".")
    if name not in (known_names := models.list_models(models)):
        raise InputError(f"torchvision has no classifier '{name}'.{format_suggestions(name, known_names)}")
    weights_by_tag = models.get_model_weights(name).__members__
    if tag and tag not in weights_by_tag:
        raise InputError(f"torchvision's {name} has no weights '{tag}'. It has {', '.join(weights_by_tag)}.")
    transform = weights_by_tag[tag or "DEFAULT"].transforms()
    size = ImageSize.parse(transform.crop_size)
    crop_pct = compute_crop_pct(size, ImageSize.parse(transform.resize_size))
    assert crop_pct is not None
    preprocessing = Preprocessing(
        size, tuple(transform.mean), tuple(transform.std), transform.interpolation.value, crop_pct, "center"
    )
    if tag:
        return ModelMetadata.from_preprocessing(preprocessing, LabelMap(get_imagenet_ids()))
    return ModelMetadata.from_architecture(preprocessing)


def create_torchvision_model(
    architecture: str, preprocessing: Preprocessing, model_arguments: Mapping[str, Any]
) -> ModuleAdapter:
    """Build the `architecture` that `describe_architecture` accepts, with random weights, for `preprocessing`.

    Raises:
        InputError: If a required argument is missing, or the model cannot run at the size of `preprocessing`.
    """
    name = architecture.removeprefix(TORCHVISION_PREFIX).partition(".")[0]
    arguments = dict(model_arguments)
    if name.startswith("vit_"):
        arguments.setdefault("image_size", preprocessing.size.height)
    if name in _INCEPTION_ARCHITECTURES:
        if "transform_input" not in arguments:
            raise InputError(
                f"The weights of {name} do not state whether it rescales its input. Pass --model-args "
                "transform_input=true if training started from torchvision's weights, and otherwise false."
            )
        arguments |= {"aux_logits": False, "init_weights": False}
    module = models.get_model(name, weights=None, **arguments)
    adapter = ModuleAdapter.from_module(module, TORCHVISION_PREFIX + name, preprocessing, architecture)
    assert adapter is not None
    adapter.model_arguments = arguments
    return adapter


def identify_architecture(module: nn.Module) -> str | None:
    """Return "torchvision:NAME" if `module` is that architecture, with no change but to its number of classes."""
    if not type(module).__module__.startswith("torchvision.models."):
        return None
    output_layer = get_output_layer(module)
    class_count = len(output_layer.weight)
    parameters_per_class = _count_parameters(output_layer) // class_count
    parameter_count = _count_parameters(module) + (_IMAGENET_CLASS_COUNT - class_count) * parameters_per_class
    for name in set(models.list_models(models)) - set(_INCEPTION_ARCHITECTURES):
        if models.get_model_weights(name).DEFAULT.meta["num_params"] == parameter_count:
            with torch.random.fork_rng(devices=()):
                if repr(models.get_model(name, num_classes=class_count)) == repr(module):
                    return TORCHVISION_PREFIX + name
    return None


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
