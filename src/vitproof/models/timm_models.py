"""timm's models: creating one by name, reading its configuration, and changing its input size."""

import inspect
from typing import Any

import timm
import torch
from timm.data import infer_imagenet_subset, resolve_input_data_config
from timm.models import get_arch_pretrained_cfgs, split_model_name_tag
from torch import nn

from vitproof.config.image_size import ImageSize
from vitproof.errors import InputError, format_suggestions
from vitproof.label_map import LabelMap, get_imagenet_lemmas
from vitproof.models.class_names import create_label_map, create_placeholder_label_map
from vitproof.models.metadata import ModelMetadata
from vitproof.preprocessing import IMAGE_MODES, Preprocessing

# timm stores the projection of these image-text models as a head. Its outputs are an embedding, not classes.
_IMAGE_TEXT_NAME_PARTS = ("clip", "pe_core")


def is_timm_name(name: str) -> bool:
    """Return whether `name` is a timm architecture, with or without a tag."""
    return "/" not in name and ":" not in name and timm.is_model(name)


def is_timm_tag(name: str) -> bool:
    """Return whether `name` is a timm architecture with one of its own tags."""
    return is_timm_name(name) and "." in name and name in get_arch_pretrained_cfgs(split_model_name_tag(name)[0])


def get_timm_config(name: str) -> Any:
    """Return the pretrained configuration of the timm model `name`, if any. Raise InputError if `name` is unknown."""
    architecture, tag = split_model_name_tag(name)
    if not is_timm_name(name):
        raise InputError(f"Unknown model '{name}'.{format_suggestions(name, timm.list_models(include_tags=bool(tag)))}")
    if tag and name not in (known_names := get_arch_pretrained_cfgs(architecture)):
        raise InputError(f"Unknown model '{name}'.{format_suggestions(name, known_names)}")
    return timm.get_pretrained_cfg(name)


def create_timm_model(name: str, pretrained: bool, model_arguments: dict[str, Any]) -> nn.Module:
    """Return `timm.create_model(name, ...)`. Raise InputError if `name` is unknown or has no pretrained weights."""
    config = get_timm_config(name)
    if pretrained and not (config and config.has_weights):
        raise InputError(f"timm has no weights for '{name}'. Choose another model, or train with --pretrained false.")
    return timm.create_model(name, pretrained=pretrained, **model_arguments)


def describe_timm_model(model: Any, name: str, is_run: bool = False) -> ModelMetadata:
    """Return the preprocessing and the class names in the configuration of `model`. See `resolve_preprocessing`.

    Unless it `is_run`, whose configuration has the size of its training, an `img_size` argument gives the input size.
    """
    preprocessing = resolve_preprocessing(model, name)
    # The configuration of a model that accepts any size keeps the size of its architecture's pretraining.
    if not is_run and (built_size := getattr(model, "_model_args", {}).get("img_size")):
        preprocessing = preprocessing.with_size(ImageSize.parse(built_size))
    return ModelMetadata.from_preprocessing(preprocessing, _infer_label_map(model))


def resolve_preprocessing(model: Any, name: str) -> Preprocessing:
    """Return the preprocessing in the configuration of the timm `model`.

    Raises:
        InputError: If the input is neither RGB nor grayscale. The message refers to the model as `name`.
    """
    return parse_data_config(resolve_input_data_config(model), name)


def parse_data_config(config: dict[str, Any], name: str) -> Preprocessing:
    """Return the preprocessing in timm's data `config`. See `resolve_preprocessing`."""
    channel_count, height, width = config["input_size"]
    if channel_count not in IMAGE_MODES:
        raise InputError(f"{name} has in_chans={channel_count}, but it must be 3 (RGB) or 1 (grayscale).")
    return Preprocessing(
        size=ImageSize(height, width),
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        interpolation=config["interpolation"],
        crop_pct=config["crop_pct"],
        crop_mode=config["crop_mode"],
    )


def has_projection_head(model: Any) -> bool:
    """Return whether the head of `model` has the width of the embedding of a published image-text model."""
    configs = get_arch_pretrained_cfgs(model.pretrained_cfg["architecture"])
    return not infer_imagenet_subset({"num_classes": model.num_classes}) and any(
        config.num_classes == model.num_classes and any(part in name for part in _IMAGE_TEXT_NAME_PARTS)
        for name, config in configs.items()
    )


@torch.no_grad()
def set_input_size(model: Any, size: ImageSize) -> None:
    """Call `model.set_input_size`, which resamples position embeddings, and keep any attention windows."""
    arguments = {}
    if "window_size" in inspect.signature(model.set_input_size).parameters:
        # By default timm scales windows with the image, down to a single token at 32 px. Swin has a size per stage.
        arguments["window_size"] = getattr(model, "_ref_window_sizes", None) or next(
            module.window_size for module in model.modules() if hasattr(module, "window_size")
        )
    model.set_input_size(img_size=tuple(size), **arguments)


def _infer_label_map(model: Any) -> LabelMap:
    names = model.pretrained_cfg.get("label_names")
    if names and len(names) == model.num_classes:
        items = names.items() if isinstance(names, dict) else enumerate(names)
        names_by_index = {int(index): name for index, name in items}
        return create_label_map([names_by_index[index] for index in range(len(names))])
    if subset := infer_imagenet_subset(model):
        return LabelMap(tuple(get_imagenet_lemmas(subset)))
    return create_placeholder_label_map(model.num_classes)
