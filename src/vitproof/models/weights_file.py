"""Loading of a file of weights into the architecture that the user, or the configuration of a run, names."""

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
from timm.data import infer_imagenet_subset
from timm.models import PretrainedCfg
from torch import Tensor, nn

from vitproof.artifacts.model import CONFIG_FILE
from vitproof.artifacts.training_images import read_training_images
from vitproof.config.image_size import ImageSize
from vitproof.errors import InputError
from vitproof.label_map import LabelMap, get_imagenet_lemmas
from vitproof.models.adapter import TORCHVISION_PREFIX
from vitproof.models.instances import load_module
from vitproof.models.metadata import ModelMetadata
from vitproof.models.request import LoadedModule, LoadRequest
from vitproof.models.state_dicts import SAFETENSORS_SUFFIX, load_weights, read_tensors, select_state_dict
from vitproof.models.timm_models import get_timm_config, parse_data_config, set_input_size
from vitproof.models.torchvision_models import AUXILIARY_HEAD_PREFIXES, create_torchvision_model, describe_architecture


@dataclass(frozen=True)
class WeightsForModule:
    """The weights file or the run directory `path`, and an instance `module` of the class that they belong to."""

    path: str | os.PathLike[str]
    module: nn.Module

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def load_weights_file(
    path: Path, architecture: str | nn.Module | None, request: LoadRequest, metadata: ModelMetadata | None = None
) -> LoadedModule:
    """Load the weights in `path` into a new model of `architecture`, with a head of the size of theirs.

    Args:
        path: A safetensors or PyTorch file.
        architecture: A timm name, "torchvision:NAME", or a module to copy. A name with a tag also states the
            preprocessing and the class names of that tag's weights.
        request: The user's settings.
        metadata: What the configuration beside the file of a run states.

    Raises:
        InputError: If the file is unreadable or does not fit `architecture`, or a setting is missing.
    """
    tensors = read_tensors(path)
    if architecture is None:
        hint = f" Or pass the directory {path.parent}." if path.with_name(CONFIG_FILE).is_file() else ""
        raise InputError(
            f"{path} holds only weights. Pass --architecture, with a timm name or torchvision:NAME, and also "
            f"--classes, --mean, --std and --image-size.{hint}"
        )
    if isinstance(architecture, nn.Module):
        loaded = load_module(architecture, request, metadata)
        if not isinstance(loaded, LoadedModule):
            raise InputError(f"The architecture of {request.name} must be a float module that ends in a linear layer.")
        model, metadata = loaded
    elif architecture.startswith(TORCHVISION_PREFIX):
        metadata = metadata or describe_architecture(architecture)
        model = create_torchvision_model(architecture, request.resolve_preprocessing(metadata), request.model_arguments)
    else:
        model, metadata = _create_timm_architecture(architecture, tensors, request)
    if not request.pretrained:
        return LoadedModule(model, metadata)
    ignored_prefixes = AUXILIARY_HEAD_PREFIXES if str(architecture).startswith(TORCHVISION_PREFIX) else ()
    load_weights(model, tensors, request.name, ignored_prefixes)
    training_images = read_training_images(path) if path.suffix.lower() == SAFETENSORS_SUFFIX else None
    return LoadedModule(model, dataclasses.replace(metadata, training_images=training_images))


def _create_timm_architecture(architecture: str, tensors: dict[str, Tensor], request: LoadRequest) -> LoadedModule:
    """Create `architecture` with the input channels and the position embeddings that `tensors` require."""
    config = get_timm_config(architecture) or PretrainedCfg()
    published = parse_data_config(vars(config), architecture)
    metadata = ModelMetadata.from_architecture(published)
    if "." in architecture:
        subset = infer_imagenet_subset(vars(config))
        label_map = LabelMap(tuple(get_imagenet_lemmas(subset))) if subset else None
        metadata = ModelMetadata.from_preprocessing(published, label_map)
    stem_shape = _find_weight_shape(tensors, config.first_conv)
    channel_count = stem_shape[1] if len(stem_shape) == 4 else published.channel_count
    requested_size = ImageSize.parse(request.config.image_size) if request.config.image_size else metadata.size
    metadata = dataclasses.replace(metadata, channel_count=channel_count, size=requested_size)
    size = request.resolve_preprocessing(metadata).size

    arguments: dict[str, Any] = {
        "in_chans": channel_count,
        "img_size": tuple(size) if config.fixed_input_size else None,
    }
    # If the configuration misnames the head, `load_weights` resizes it, for which the model must have one.
    class_count = next(iter(_find_weight_shape(tensors, config.classifier)), 2)
    model: Any = timm.create_model(architecture, num_classes=class_count, **arguments | request.model_arguments)
    if hasattr(model, "set_input_size"):
        if not config.fixed_input_size:
            set_input_size(model, size)
        if stored_size := _find_stored_size(model, select_state_dict(tensors, model, request.name)):
            set_input_size(model, stored_size)
            metadata = dataclasses.replace(metadata, size=stored_size)
    return LoadedModule(model, metadata)


def _find_weight_shape(tensors: dict[str, Tensor], layer_names: str | tuple[str, ...] | None) -> tuple[int, ...]:
    """Return the shape of the weight of the first of `layer_names`, under any prefix, or () if there is none."""
    suffix = f".{layer_names[0] if isinstance(layer_names, tuple) else layer_names}.weight"
    keys = [key for key in tensors if f".{key}".endswith(suffix)]
    return tuple(tensors[min(keys, key=len)].shape) if keys else ()


def _find_stored_size(model: Any, state_dict: dict[str, Tensor]) -> ImageSize | None:
    """Return the square input size of the position embeddings in `state_dict`, if their count is not `model`'s."""
    stored, expected = state_dict.get("pos_embed"), getattr(model, "pos_embed", None)
    if stored is None or expected is None or not stored.ndim == expected.ndim == 3 or stored.shape == expected.shape:
        return None
    patch_count = stored.shape[1] - expected.shape[1] + math.prod(model.patch_embed.grid_size)
    grid_size = math.isqrt(max(patch_count, 1))
    return ImageSize(*(grid_size * length for length in model.patch_embed.patch_size))
