"""Loading of a copy of a live `nn.Module`, without the wrappers of compilation, distribution and training."""

import copy
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from vitproof.artifacts.model import WEIGHTS_FILE
from vitproof.artifacts.training_images import read_training_images
from vitproof.errors import InputError, format_exception
from vitproof.models.adapter import MODULE_PREFIX, ModuleAdapter, get_output_layer
from vitproof.models.backbones import create_backbone
from vitproof.models.huggingface.native import is_transformers_model, load_transformers_instance
from vitproof.models.metadata import ModelMetadata
from vitproof.models.opaque import OpaqueClassifier
from vitproof.models.request import LoadedModule, LoadRequest
from vitproof.models.scores import compute_scores, create_sample_inputs, infer_channel_count, sample_scores
from vitproof.models.timm_models import describe_timm_model
from vitproof.models.torchvision_models import describe_architecture, identify_architecture

_OPAQUE_MODULE_KIND = "a module whose output layer is not accessible"


def get_module_name(module: nn.Module) -> str:
    """Return the timm architecture of `module`, or its class name, ignoring its wrappers."""
    return create_backbone(_strip_wrappers(module)).name


def load_module(
    source: nn.Module, request: LoadRequest, metadata: ModelMetadata | None = None
) -> LoadedModule | OpaqueClassifier:
    """Return a float32 copy of `source` on the CPU. If its head cannot be found, return a copy that only predicts.

    `metadata` replaces what `source` states about itself.

    Raises:
        InputError: If `source` cannot be copied or run, or a setting is missing.
    """
    if request.model_arguments or not request.pretrained or request.config.architecture:
        raise InputError(
            "With a model instance, set the architecture, pretrained, drop_path and model_args where you create it, "
            "such as in timm.create_model."
        )
    module = _copy_module(_strip_wrappers(source), request.name)
    if not _is_eager_float_module(module):
        return _load_opaque_module(module, request, metadata or ModelMetadata())
    module = module.float().cpu().eval()
    if is_transformers_model(module):
        return load_transformers_instance(module, request)
    if timm_model := _find_equivalent_timm_model(module, request):
        return _load_timm_instance(timm_model, request)
    if _is_timm_model(module):
        metadata = metadata or describe_timm_model(module, request.name)
    architecture = identify_architecture(module)
    metadata = metadata or (describe_architecture(architecture) if architecture else ModelMetadata())
    architecture = architecture or MODULE_PREFIX + type(module).__name__
    if metadata.channel_count is None:
        channel_count = infer_channel_count(module, request.resolve_preprocessing(metadata))
        metadata = dataclasses.replace(metadata, channel_count=channel_count)
    adapter = ModuleAdapter.from_module(module, architecture, request.resolve_preprocessing(metadata), request.name)
    return LoadedModule(adapter, metadata) if adapter else _load_opaque_module(module, request, metadata)


def _strip_wrappers(module: Any) -> nn.Module:
    while True:
        if isinstance(module, nn.DataParallel | DistributedDataParallel | AveragedModel):
            module = module.module
        elif hasattr(module, "_orig_mod"):
            module = module._orig_mod
        else:
            return module


def _copy_module(module: nn.Module, name: str) -> nn.Module:
    """Return a deep copy of `module` in which no submodule is compiled or distributed."""
    try:
        # A LightningModule refers to its trainer, and through it to the data.
        module_copy = copy.deepcopy(module, {id(vars(module).get("_trainer")): None})
    except Exception as error:  # Copying runs the code of the user's classes.
        raise InputError(
            f"Cannot copy this {name}: {format_exception(error)} To audit it, pass `lambda images: model(images)`."
        ) from error
    for parent in list(module_copy.modules()):
        for child_name, child in parent.named_children():
            if (stripped_child := _strip_wrappers(child)) is not child:
                setattr(parent, child_name, stripped_child)
    return module_copy


def _is_eager_float_module(module: nn.Module) -> bool:
    """Return whether `module` is neither scripted, nor exported as a graph, nor quantized."""
    return not isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule) and all(
        isinstance(value, Tensor) and not value.is_quantized for value in module.state_dict().values()
    )


def _load_opaque_module(module: nn.Module, request: LoadRequest, metadata: ModelMetadata) -> OpaqueClassifier:
    if request.for_training:
        raise InputError(f"{request.name} cannot be trained, because it is not a float module with a linear head.")
    for submodule in module.modules():
        submodule.training = False  # A module from torch.export refuses eval().
    reference = next(module.parameters(), torch.zeros(()))
    return OpaqueClassifier.from_function(
        lambda images: module(images.to(reference)), request.name, _OPAQUE_MODULE_KIND, metadata, request.config
    )


def _find_equivalent_timm_model(module: nn.Module, request: LoadRequest) -> Any:
    """Return the timm model that `module` is, or that it holds and whose logits it returns unchanged, if any."""
    for candidate in module.modules():
        if not _is_timm_model(candidate):
            continue
        try:
            heads = create_backbone(candidate).get_heads()
        except AttributeError:  # The user has replaced the module that contains the head.
            continue
        # A replaced head may end in a softmax or a sigmoid. Training replaces it again, or refuses to keep it.
        returns_logits = request.for_training or all(
            isinstance(head, nn.Linear | nn.Conv2d | nn.Identity) for head in heads
        )
        if candidate is module and returns_logits:
            return module
        preprocessing = request.resolve_preprocessing(describe_timm_model(candidate, request.name))
        if candidate is not module and not _return_equal_scores(module, candidate, create_sample_inputs(preprocessing)):
            continue
        if returns_logits or not sample_scores(candidate, preprocessing, request.name).are_probabilities:
            return candidate
    return None


def _is_timm_model(module: nn.Module) -> bool:
    return bool(getattr(module, "pretrained_cfg", None)) and hasattr(module, "get_classifier")


def _return_equal_scores(first: Callable[..., Any], second: Callable[..., Any], inputs: Tensor) -> bool:
    try:
        first_scores, second_scores = (compute_scores(function, inputs, "") for function in (first, second))
    except InputError:  # The two take different inputs.
        return False
    # The constant output of an untrained head would hide a wrapper that changes the inputs.
    return torch.equal(first_scores, second_scores) and not torch.equal(*first_scores)


def _load_timm_instance(model: Any, request: LoadRequest) -> LoadedModule:
    # Assigning a new head directly does not update timm's num_classes.
    output_layer = get_output_layer(create_backbone(model).get_class_head())
    model.num_classes = len(output_layer.weight) if hasattr(output_layer, "weight") else 0
    config, training_images = model.pretrained_cfg, None
    if config.get("source") == "local-dir" and (weights_path := Path(config["file"], WEIGHTS_FILE)).is_file():
        training_images = read_training_images(weights_path)
    metadata = describe_timm_model(model, request.name, is_run=training_images is not None)
    return LoadedModule(model, dataclasses.replace(metadata, training_images=training_images))
