"""Loading of a model from a directory or a Hub repository, whose config.json says which kind it is."""

import dataclasses
import inspect
from pathlib import Path
from typing import Any

import timm
from torch import nn

from vitproof.artifacts.model import CONFIG_FILE, PREPROCESSING_CODEC, WEIGHTS_FILE
from vitproof.artifacts.training_images import TrainingImages, read_training_images
from vitproof.errors import InputError
from vitproof.models.adapter import MODULE_PREFIX, TRANSFORMERS_PREFIX
from vitproof.models.class_names import create_label_map
from vitproof.models.huggingface.loading import convert_checkpoint, find_conversion_obstacle
from vitproof.models.huggingface.native import TIMM_WRAPPER_TYPE, load_transformers_checkpoint
from vitproof.models.metadata import ModelMetadata
from vitproof.models.repository import Repository
from vitproof.models.request import LoadedModule, LoadRequest
from vitproof.models.state_dicts import load_weights, read_tensors
from vitproof.models.timm_models import create_timm_model, describe_timm_model
from vitproof.models.weights_file import load_weights_file


def load_from_repository(repository: Repository, request: LoadRequest, module: nn.Module | None) -> LoadedModule:
    """Load the model in `repository`. `module` is an instance of the user's class, for a run that trained one.

    Raises:
        InputError: If a file is missing or does not fit the configuration, or a setting is missing.
    """
    config = repository.read_config()
    weights_paths = repository.fetch_weights() if request.pretrained else []
    if request.config.architecture or (module and not str(config.get("architecture")).startswith(MODULE_PREFIX)):
        raise InputError(f"The {CONFIG_FILE} of {request.name} states its architecture. Omit --architecture.")

    if "preprocessing" in config and "architecture" in config:
        model, metadata = _load_adapter_run(repository, config, request, module)
    elif config.get("model_type") == TIMM_WRAPPER_TYPE and "pretrained_cfg" not in config:
        model, metadata = _load_untagged_timm_wrapper(config, weights_paths, request)
    elif config.get("model_type") == TIMM_WRAPPER_TYPE or ("model_type" not in config and "architecture" in config):
        model_id = f"local-dir:{repository.directory}" if repository.directory else f"hf-hub:{repository.hub_id}"
        # timm reads neither shards nor the key prefix of transformers' wrapper.
        is_read_by_timm = "model_type" not in config and [path.name for path in weights_paths] == [WEIGHTS_FILE]
        model = timm.create_model(model_id, pretrained=is_read_by_timm, **request.model_arguments)
        if not is_read_by_timm:
            _load_shards(model, weights_paths, request.name)
        metadata = describe_timm_model(model, request.name, is_run=_read_training_images(weights_paths) is not None)
    elif find_conversion_obstacle(config):
        model, metadata = load_transformers_checkpoint(repository, config, request)
    else:
        model, metadata = convert_checkpoint(repository, config, request)
    return LoadedModule(model, dataclasses.replace(metadata, training_images=_read_training_images(weights_paths)))


def _load_untagged_timm_wrapper(
    config: dict[str, Any], weights_paths: list[Path], request: LoadRequest
) -> LoadedModule:
    """Load a `TimmWrapper` that was built from an architecture's name, so that `config` states no normalization."""
    # A file must not set the factory's own parameters, such as checkpoint_path.
    factory_parameters = inspect.signature(timm.create_model).parameters
    stored = {key: value for key, value in (config.get("model_args") or {}).items() if key not in factory_parameters}
    arguments = {"num_classes": config.get("num_classes")} | stored | request.model_arguments
    model: Any = create_timm_model(config["architecture"], False, arguments)
    _load_shards(model, weights_paths, request.name)
    model.pretrained_cfg["label_names"] = config.get("label_names")
    return LoadedModule(model, dataclasses.replace(describe_timm_model(model, request.name), mean=None, std=None))


def _load_shards(model: nn.Module, weights_paths: list[Path], name: str) -> None:
    if tensors := {key: tensor for path in weights_paths for key, tensor in read_tensors(path).items()}:
        load_weights(model, tensors, name)


def _read_training_images(weights_paths: list[Path]) -> TrainingImages | None:
    return read_training_images(weights_paths[0]) if weights_paths else None


def _load_adapter_run(
    repository: Repository, config: dict[str, Any], request: LoadRequest, module: nn.Module | None
) -> LoadedModule:
    """Load what `Classifier.save` wrote for a model that is not timm's."""
    architecture = config["architecture"]
    metadata = ModelMetadata.from_preprocessing(
        PREPROCESSING_CODEC.decode(config["preprocessing"]), create_label_map(config["label_names"])
    )
    if architecture.startswith(TRANSFORMERS_PREFIX):
        return load_transformers_checkpoint(repository, config, request, metadata)
    if architecture.startswith(MODULE_PREFIX) and module is None:
        raise InputError(
            f"{request.name} holds the weights of your class {architecture.removeprefix(MODULE_PREFIX)}. In Python, "
            "pass an instance of it as architecture=, with this directory as model=."
        )
    request = dataclasses.replace(request, model_arguments=config["model_args"] | request.model_arguments)
    return load_weights_file(repository.fetch_weights()[0], module or architecture, request, metadata)
