"""Loading of an ONNX classifier, which ONNX Runtime runs on the CPU."""

import dataclasses
import hashlib
import json
import mmap
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vitproof.artifacts.training_images import decode_weights_metadata
from vitproof.config.fields import apply_overrides
from vitproof.config.image_size import ImageSize
from vitproof.config.schema import ModelConfig
from vitproof.errors import InputError, format_exception, format_truncated_list
from vitproof.models.class_names import create_label_map, read_class_names
from vitproof.models.metadata import ModelMetadata, compute_crop_pct
from vitproof.models.opaque import OpaqueClassifier
from vitproof.models.scores import extract_scores
from vitproof.preprocessing import IMAGE_MODES

ONNX_SUFFIXES = (".onnx", ".ort")

_FLOAT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
_INPUT_DTYPES = _FLOAT_DTYPES | {"tensor(uint8)": np.uint8}
_FATAL_LOG_SEVERITY = 4
# A run is fastest per image while its activations fit the CPU's cache.
_PIXELS_PER_THREAD = 2 * 224**2
# These operators derive one scale from the whole batch, so an image's scores would depend on its neighbors.
_DYNAMIC_QUANTIZATION_OPERATORS = (b"DynamicQuantizeLinear", b"DynamicQuantizeMatMul", b"QAttention")


@dataclasses.dataclass(frozen=True)
class _SessionFunction:
    """Runs `session` on a batch of any size, in the layout, data type and batch size of its input.

    Attributes:
        batch_size: The number of images in each run, or None for any.
    """

    session: Any
    input_name: str
    output_name: str
    dtype: type
    is_channels_last: bool
    batch_size: int | None

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.dtype is np.uint8:
            inputs = inputs.round().clamp(0, 255)
        array: np.ndarray = np.ascontiguousarray(
            (inputs.permute(0, 2, 3, 1) if self.is_channels_last else inputs).numpy(), self.dtype
        )
        if self.batch_size and (padding := -len(array) % self.batch_size):
            array = np.concatenate([array, array[-1:].repeat(padding, axis=0)])
        batch_size = self.batch_size or max(_PIXELS_PER_THREAD * torch.get_num_threads() // inputs[0, 0].numel(), 1)
        batches = np.split(array, range(batch_size, len(array), batch_size))
        outputs = [self.session.run([self.output_name], {self.input_name: batch})[0] for batch in batches]
        # The output for a single image may lack the batch axis.
        scores = [extract_scores(output, len(batch)) for output, batch in zip(outputs, batches, strict=True)]
        return torch.cat(scores)[: len(inputs)]


def load_onnx_file(path: Path, config: ModelConfig) -> OpaqueClassifier:
    """Load the ONNX file `path`. `config` supplies what its metadata and its input do not state.

    Raises:
        InputError: If ONNX Runtime is not installed, the file is not an image classifier, or a setting is missing.
    """
    session = _create_session(path)
    image_input = _get_image_input(session, path)
    lengths = [length if isinstance(length, int) and length > 0 else None for length in image_input.shape]
    is_channels_last = lengths[1] not in IMAGE_MODES and lengths[3] in IMAGE_MODES
    batch_size, channel_count, height, width = (lengths[0], lengths[3], *lengths[1:3]) if is_channels_last else lengths
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        file_digest = hashlib.sha256(content).digest()
        if batch_size is None and any(content.find(operator) >= 0 for operator in _DYNAMIC_QUANTIZATION_OPERATORS):
            batch_size = 1

    properties = session.get_modelmeta().custom_metadata_map
    metadata = dataclasses.replace(_parse_metadata(properties, path), channel_count=channel_count)
    if height and width:
        metadata = dataclasses.replace(metadata, size=ImageSize(height, width))
    dtype = _INPUT_DTYPES[image_input.type]
    if dtype is np.uint8:
        if config.mean or config.std:
            raise InputError(f"{path} takes uint8 pixels, which are not normalized. Omit --mean and --std.")
        count = channel_count or 3
        metadata = dataclasses.replace(metadata, mean=(0.0,) * count, std=(1 / 255,) * count)
    output_name = _select_output(session, path, config)
    function = _SessionFunction(session, image_input.name, output_name, dtype, is_channels_last, batch_size)
    classifier = OpaqueClassifier.from_function(function, str(path), "an ONNX file", metadata, config)
    classifier.file_digest = file_digest
    if (patch_size := properties.get("patch_size", "")).isdecimal():
        classifier.stated_patch_size = int(patch_size)
    return classifier


def _create_session(path: Path) -> Any:
    try:
        import onnxruntime  # type: ignore[import-untyped]
    except ImportError as error:
        hint = "Install it with `pip install onnxruntime`."
        if sys.version_info >= (3, 15):
            hint = "It has no build for Python 3.15, so use Python 3.14."
        raise InputError(f"{path} is an ONNX file, which requires onnxruntime ({error}). {hint}") from error
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_LOG_SEVERITY  # ONNX Runtime logs from C++, which bypasses sys.stderr.
    options.intra_op_num_threads = torch.get_num_threads()
    # Between runs, the cores decode and corrupt images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class.
        raise InputError(f"ONNX Runtime cannot load {path}: {format_exception(error)} Export it again.") from error


def _get_image_input(session: Any, path: Path) -> Any:
    inputs = session.get_inputs()
    if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _INPUT_DTYPES:
        raise InputError(
            f"{path} must have one input, a float or uint8 batch of images in NCHW or NHWC layout, but has: "
            f"{_format_nodes(inputs) or 'none'}."
        )
    return inputs[0]


def _select_output(session: Any, path: Path, config: ModelConfig) -> str:
    """Return the only floating-point output, else the one named "logits", else the first with a score per class."""
    outputs = [output for output in session.get_outputs() if output.type in _FLOAT_DTYPES]
    if len(outputs) > 1 and config.classes:
        class_count = len(read_class_names(config.classes))
        matches = [output for output in outputs if class_count in output.shape[1:]]
        binary_matches = [output for output in outputs if class_count == 2 and output.shape[1:] in ([], [1])]
        outputs = matches or binary_matches or outputs
    if not outputs:
        raise InputError(
            f"{path} must have an output of floating-point scores: {_format_nodes(session.get_outputs())}."
        )
    return next((output for output in outputs if output.name == "logits"), outputs[0]).name


def _format_nodes(nodes: list[Any]) -> str:
    return format_truncated_list((f"{node.name} {node.type} {node.shape}" for node in nodes), 3)


def _parse_metadata(properties: Mapping[str, str], path: Path) -> ModelMetadata:
    """Return what `vitproof export` stored in the metadata `properties` of the file `path`."""
    metadata = ModelMetadata(training_images=decode_weights_metadata(properties, path))
    if not {"preprocessing", "class_names"} <= properties.keys():
        return metadata
    try:
        stored = json.loads(properties["preprocessing"])
        size = ImageSize.parse(stored["size"])
        crop_pct = stored.get("crop_pct") or compute_crop_pct(size, ImageSize.parse(stored["resized"]))
        settings = {key: stored[key] for key in ("mean", "std", "interpolation", "crop_mode")} | {"crop_pct": crop_pct}
        validated = apply_overrides(ModelConfig(), settings)
        label_map = create_label_map(json.loads(properties.get("class_ids", properties["class_names"])))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} has corrupt metadata: {format_exception(error)} Export it again.") from error
    return dataclasses.replace(
        metadata, label_map=label_map, size=size, **{key: getattr(validated, key) for key in settings}
    )
