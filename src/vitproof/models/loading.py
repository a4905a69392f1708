"""Loading of a classifier of any kind: a name, a directory, a file, a module or a callable."""

import dataclasses
import os
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub.utils import httpx
from safetensors import SafetensorError
from torch import Tensor, nn

from vitproof.artifacts.model import CONFIG_FILE
from vitproof.config.recipes import parse_model_arguments
from vitproof.config.schema import ModelConfig
from vitproof.errors import InputError, format_exception
from vitproof.label_map import LabelMap
from vitproof.models.adapter import MODULE_PREFIX, TORCHVISION_PREFIX, ModuleAdapter
from vitproof.models.base import BaseClassifier
from vitproof.models.classifier import Classifier
from vitproof.models.directories import load_from_repository
from vitproof.models.instances import get_module_name, load_module
from vitproof.models.metadata import ModelMetadata
from vitproof.models.onnx_file import ONNX_SUFFIXES, load_onnx_file
from vitproof.models.opaque import OpaqueClassifier
from vitproof.models.repository import Repository
from vitproof.models.request import LoadedModule, LoadRequest
from vitproof.models.scores import require_evaluation_mode
from vitproof.models.timm_models import (
    create_timm_model,
    describe_timm_model,
    has_projection_head,
    is_timm_name,
    is_timm_tag,
)
from vitproof.models.weights_file import WeightsForModule, load_weights_file

ModelSource = str | os.PathLike[str] | nn.Module
"""A timm name, a Hugging Face id, a model or run directory, a weights file, or a module."""

InferenceSource = ModelSource | Callable[[Tensor], Any]
"""Also an ONNX file, or a function from a normalized float32 batch (B, C, H, W) on the CPU to its scores."""

_DEFAULT_CONFIG = ModelConfig()
_FILE_SUFFIXES = (*ONNX_SUFFIXES, ".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
_LOADING_ERRORS = (
    *(OSError, httpx.HTTPError, SafetensorError),
    *(AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError),
)


def load_model(
    source: InferenceSource,
    config: ModelConfig = _DEFAULT_CONFIG,
    *,
    pretrained: bool = True,
    for_training: bool = False,
    model_arguments: Mapping[str, Any] | None = None,
) -> BaseClassifier:
    """Load `source` as a classifier that the caller may modify. A module is copied.

    Args:
        source: The model.
        config: What `source` does not state, and overrides of what it does. `config.image_size` is used only where
            `source` states no size; `Classifier.set_image_size` changes one.
        pretrained: Whether to load the weights, rather than initialize them randomly.
        for_training: Whether to require trainable weights, not to require class names, and to omit the features of a
            Hugging Face checkpoint that a run cannot store.
        model_arguments: Keyword arguments of the architecture. By default, those of `config`.

    Raises:
        InputError: If `source` cannot be loaded, or a setting is missing or contradicts it.
    """
    arguments = parse_model_arguments(config) if model_arguments is None else dict(model_arguments)
    request = LoadRequest(get_model_name(source), config, pretrained, for_training, arguments)
    if for_training:
        require_trainable(source)
    if isinstance(source, nn.Module):
        loaded = load_module(source, request)
        return _create_classifier(loaded, request) if isinstance(loaded, LoadedModule) else loaded
    if not isinstance(source, str | os.PathLike):
        classifier = OpaqueClassifier.from_function(source, request.name, "a callable", ModelMetadata(), config)
        require_evaluation_mode(source, classifier.preprocessing, request.name)
        return classifier
    return _load_by_name(request, source.module if isinstance(source, WeightsForModule) else None)


def load_classifier(
    source: ModelSource,
    config: ModelConfig = _DEFAULT_CONFIG,
    *,
    class_names: Sequence[str] | None = None,
    **options: Any,
) -> Classifier:
    """Return `load_model(source, config, **options)`, with any `class_names` in place of `config.classes`.

    It crops with timm's rounding, which is the only one that a run or an export can record.

    Raises:
        InputError: Also if the model has no accessible weights.
    """
    config = config if class_names is None else dataclasses.replace(config, classes=tuple(class_names))
    classifier = load_model(source, config, **options)
    if not isinstance(classifier, Classifier):
        raise InputError(f"{classifier.name} is {classifier.description}, but this requires a PyTorch model.")
    classifier.preprocessing = dataclasses.replace(classifier.preprocessing, floors_crop_offset=False)
    return classifier


def load_for_inference(source: InferenceSource, config: ModelConfig = _DEFAULT_CONFIG) -> BaseClassifier:
    """Load `source` at `config.image_size`, and raise InputError if it has no classification head."""
    classifier = load_model(source, config)
    classifier.require_head()
    if isinstance(classifier, Classifier):
        classifier.set_image_size(config.image_size)
    return classifier


def load_descendant(directory: str | os.PathLike[str], initial_classifier: Classifier) -> Classifier:
    """Load the model in `directory`, which was trained from `initial_classifier` and may need its class."""
    model = initial_classifier.model
    is_own_class = isinstance(model, ModuleAdapter) and model.architecture.startswith(MODULE_PREFIX)
    return load_classifier(WeightsForModule(directory, model.module) if is_own_class else directory)


def bind_architecture[S](source: S, settings: MutableMapping[str, Any]) -> S | WeightsForModule:
    """If the setting `architecture` is a module and not a name, move it from `settings` into the returned source."""
    if isinstance(settings.get("architecture"), nn.Module) and isinstance(source, str | os.PathLike):
        return WeightsForModule(source, settings.pop("architecture"))
    return source


def get_model_name(source: InferenceSource) -> str:
    """Return the name of `source` in messages and stored files. Raise InputError if it is no kind of model."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, nn.Module):
        return get_module_name(source)
    if not callable(source):
        raise InputError(f"model must be a name, a path, an nn.Module or a callable, not a {type(source).__name__}.")
    return getattr(source, "__name__", type(source).__name__)


def require_trainable(source: InferenceSource | None) -> None:
    """Raise InputError if `source` is a callable or an ONNX file."""
    if source is None or isinstance(source, nn.Module):
        return
    name = get_model_name(source)
    if callable(source) or name.lower().endswith(ONNX_SUFFIXES):
        raise InputError(f"{name} has no weights that can be trained. Start from the PyTorch model behind it.")


def _load_by_name(request: LoadRequest, module: nn.Module | None) -> BaseClassifier:
    name, directory = request.name, None
    path = Path(name.removeprefix("local-dir:")).expanduser()
    # A few of timm's tags look like a suffix: beit3_base_patch16_224.pt.
    has_file_suffix = name.lower().endswith(_FILE_SUFFIXES) and not is_timm_tag(name)
    is_path = has_file_suffix or name.count("/") > 1 or name.startswith(("/", ".", "~"))
    # An unrelated file or directory named "resnet50" must not shadow timm's model.
    is_timm_model = is_timm_name(name) and not (
        is_path or request.config.architecture or (path / CONFIG_FILE).is_file()
    )
    is_local = path.exists() and not is_timm_model
    if is_path and not is_local:
        raise InputError(f"The model {name} does not exist.")
    try:
        if is_local and path.is_dir():
            directory = path
            loaded = load_from_repository(Repository(name, path), request, module)
        elif is_local and path.suffix.lower() in ONNX_SUFFIXES:
            return load_onnx_file(path, request.config)
        elif is_local:
            loaded = load_weights_file(path, module or request.config.architecture, request)
        elif "/" in name:
            loaded = load_from_repository(Repository(name, None), request, module)
        elif module or request.config.architecture:
            raise InputError(f"--architecture describes a weights file, but the file {name} does not exist.")
        elif name.startswith(TORCHVISION_PREFIX):
            raise InputError(f"Pass {name} as --architecture, with a file of its weights as --model.")
        else:
            model = create_timm_model(name, request.pretrained, request.model_arguments)
            loaded = LoadedModule(model, describe_timm_model(model, name))
        return _create_classifier(loaded, request, directory)
    except InputError:
        raise
    except _LOADING_ERRORS as error:
        hint = "" if is_local else " Check the name and the network, or pass a local directory."
        if not is_local and "/" in name and path.parent.is_dir():
            hint = f" The directory {name} does not exist, so it was taken for a Hugging Face id.{hint}"
        raise InputError(f"Cannot load model '{name}': {format_exception(error)}{hint}") from error


def _create_classifier(loaded: LoadedModule, request: LoadRequest, directory: Path | None = None) -> Classifier:
    model, metadata = loaded
    classifier = Classifier(
        model=model.eval(),
        name=request.name,
        label_map=LabelMap(()),
        preprocessing=request.resolve_preprocessing(metadata),
        directory=directory,
        training_images=metadata.training_images,
    )
    if model.num_classes == 1:
        classifier.expand_single_output()
    if model.num_classes:
        classifier.label_map = metadata.resolve_label_map(
            request.config, request.name, model.num_classes, requires_classes=not request.for_training
        )
    is_unnamed = classifier.label_map.has_placeholder_names and not isinstance(model, ModuleAdapter)
    if is_unnamed and not request.for_training and has_projection_head(model):
        classifier.label_map = LabelMap(())
    return classifier
