"""Image classifiers that run in transformers, because they have no conversion to timm. No remote code is executed."""

import dataclasses
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from vitproof.artifacts.model import CONFIG_FILE
from vitproof.errors import InputError, format_exception, format_truncated_list
from vitproof.models.adapter import TRANSFORMERS_PREFIX, ModuleAdapter
from vitproof.models.class_names import create_label_map
from vitproof.models.huggingface.loading import PROCESSOR_CONFIG_FILE, convert_checkpoint, find_conversion_obstacle
from vitproof.models.huggingface.processor import ProcessorMeasurement, measure_processor
from vitproof.models.metadata import ModelMetadata
from vitproof.models.repository import Repository
from vitproof.models.request import LoadedModule, LoadRequest
from vitproof.models.scores import compute_scores, create_sample_inputs
from vitproof.models.timm_models import describe_timm_model

TIMM_WRAPPER_TYPE = "timm_wrapper"

# Relative to the largest absolute logit.
_TOLERANCE = 1e-3


def is_transformers_model(module: nn.Module) -> bool:
    """Return whether transformers defines the exact class of `module`."""
    return type(module).__module__.startswith("transformers.models.")


def load_transformers_checkpoint(
    repository: Repository, config: dict[str, Any], request: LoadRequest, metadata: ModelMetadata | None = None
) -> LoadedModule:
    """Load the checkpoint in `repository` with transformers. `metadata` replaces that of its image processor.

    Raises:
        InputError: If transformers is not installed or cannot load it, or a setting is missing.
    """
    if request.model_arguments:
        raise InputError(f"{request.name} runs in transformers, so it takes neither model_args nor drop_path.")
    directory = repository.fetch_weights()[0].parent if request.pretrained else None
    try:
        import transformers

        if config.get("model_type") not in transformers.CONFIG_MAPPING:
            raise ValueError("it is no architecture of transformers, and a repository's own code is never run")
        model_config = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config)
        auto_class = transformers.AutoModelForImageClassification
        with _silence_transformers():
            if directory is None:
                module, missing_keys = auto_class.from_config(model_config, trust_remote_code=False), []
            else:
                module, loading_info = auto_class.from_pretrained(
                    directory,
                    config=model_config,
                    dtype=torch.float32,
                    trust_remote_code=False,
                    use_safetensors=True,
                    output_loading_info=True,
                )
                missing_keys = sorted(loading_info["missing_keys"])
    except Exception as error:  # transformers validates a configuration with exceptions of its own.
        hint = " Install it with `pip install transformers`." if isinstance(error, ImportError) else ""
        raise InputError(
            f"{request.name} cannot be converted to timm, because its {CONFIG_FILE} has "
            f"{find_conversion_obstacle(config)}, and transformers cannot load it: {format_exception(error)}{hint}"
        ) from error

    measurement = _measure_repository_processor(repository)
    if metadata is not None:
        measurement = ProcessorMeasurement(metadata, config.get("flips_channels", False))
    adapter, metadata = _wrap_model(module, measurement, request)
    head_prefixes = tuple(f"{name}." for name in adapter.head_names)
    if missing_backbone_keys := [key for key in missing_keys if not key.startswith(head_prefixes)]:
        raise InputError(
            f"{request.name} is missing weights that its {CONFIG_FILE} requires: "
            f"{format_truncated_list(missing_backbone_keys, 3)}. Download or save the checkpoint again."
        )
    if missing_keys and not request.for_training:
        raise InputError(f"{request.name} has no classification head. Fine-tune it first, with `vitproof train`.")
    return LoadedModule(adapter, metadata)


def load_transformers_instance(module: Any, request: LoadRequest) -> LoadedModule:
    """Load the live `module`, with the image processor of the checkpoint that it came from, if it has one.

    Raises:
        InputError: If `module` is no image classifier, or a setting is missing.
    """
    config = module.config.to_dict()
    if config["model_type"] == TIMM_WRAPPER_TYPE:
        model = module.timm_model
        model.pretrained_cfg = model.pretrained_cfg | config.get("pretrained_cfg", {})
        model.pretrained_cfg["label_names"] = _list_class_names(module)
        return LoadedModule(model, describe_timm_model(model, request.name))
    origin = module.config.name_or_path
    measurement = ProcessorMeasurement(ModelMetadata(), False)
    if origin and (Path(origin).is_dir() or not Path(origin).is_absolute()):
        measurement = _measure_repository_processor(Repository(origin, Path(origin) if Path(origin).is_dir() else None))
    adapter, metadata = _wrap_model(module, measurement, request)
    converted = None if find_conversion_obstacle(config) else _convert_instance(adapter, metadata, request)
    return LoadedModule(converted or adapter, metadata)


def serialize_transformers_model(
    adapter: ModuleAdapter, class_names: tuple[str, ...]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the configuration and the tensors from which transformers loads the module of `adapter`."""
    module: Any = adapter.module
    with tempfile.TemporaryDirectory() as directory, _silence_transformers():
        module.save_pretrained(directory)  # The keys of a checkpoint differ from those of the state dictionary.
        config = json.loads(Path(directory, CONFIG_FILE).read_bytes())
        tensors = {
            key: tensor.clone()
            for path in Path(directory).glob("*.safetensors")
            for key, tensor in load_file(path).items()
        }
    output_names = class_names[-len(adapter.get_classifier()[0].weight) :]
    config["id2label"] = dict(enumerate(output_names))
    config["label2id"] = {name: index for index, name in enumerate(output_names)}
    return config | {"flips_channels": adapter.flips_channels}, tensors


def _convert_instance(adapter: Any, metadata: ModelMetadata, request: LoadRequest) -> nn.Module | None:
    """Return the timm model that computes the logits of `adapter`, or None if the user has changed its layers."""
    preprocessing = request.resolve_preprocessing(metadata)
    inputs = create_sample_inputs(preprocessing)
    with tempfile.TemporaryDirectory() as directory, _silence_transformers():
        adapter.module.save_pretrained(directory)
        repository = Repository(request.name, Path(directory))
        config = repository.read_config()
        try:
            model, _ = convert_checkpoint(repository, config, dataclasses.replace(request, for_training=False))
            expected, actual = (compute_scores(module.eval(), inputs, request.name) for module in (adapter, model))
            torch.testing.assert_close(actual, expected, rtol=0, atol=_TOLERANCE * expected.abs().max().item())
        except (InputError, RuntimeError, AssertionError):
            return None
        return convert_checkpoint(repository, config, request).model if request.for_training else model


def _wrap_model(module: Any, measurement: ProcessorMeasurement, request: LoadRequest) -> LoadedModule:
    channel_count = getattr(module.config, "num_channels", 3)
    metadata = dataclasses.replace(measurement.metadata, channel_count=channel_count)
    if metadata.label_map is None:
        metadata = dataclasses.replace(metadata, label_map=create_label_map(_list_class_names(module)))
    architecture = TRANSFORMERS_PREFIX + type(module).__name__
    adapter = ModuleAdapter.from_module(module, architecture, request.resolve_preprocessing(metadata), request.name)
    if adapter is None:
        raise InputError(f"{request.name} does not end in a linear layer with one output per class.")
    adapter.flips_channels = measurement.flips_channels
    return LoadedModule(adapter, metadata)


def _list_class_names(module: Any) -> list[str]:
    return [name for _, name in sorted(module.config.id2label.items())]


def _measure_repository_processor(repository: Repository) -> ProcessorMeasurement:
    import transformers

    if (path := repository.fetch_file(PROCESSOR_CONFIG_FILE)) is None:
        return ProcessorMeasurement(
            ModelMetadata(hint=f"Or save its image processor as {PROCESSOR_CONFIG_FILE}."), False
        )
    repository.read_json(PROCESSOR_CONFIG_FILE)  # Reports a malformed file.
    with _silence_transformers():
        return measure_processor(transformers.AutoImageProcessor.from_pretrained(path.parent, trust_remote_code=False))


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Hide the progress bars and the loading report of transformers, whose findings become InputErrors."""
    from transformers.utils import logging

    verbosity, has_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bars:
            logging.enable_progress_bar()
