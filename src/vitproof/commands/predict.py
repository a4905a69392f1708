"""The `predict` command, which classifies image files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from vitproof.config.classes import expand_character_classes
from vitproof.config.fields import apply_overrides
from vitproof.config.schema import DEFAULT_MODEL, RuntimeConfig
from vitproof.data.scanning import scan_image_sets
from vitproof.data.sources.directory import create_unlabeled_set, find_images
from vitproof.errors import InputError
from vitproof.inference.evaluator import DatasetEvaluator
from vitproof.inference.factory import create_inference_model, resolve_precision
from vitproof.models.loading import InferenceSource, bind_architecture, load_for_inference
from vitproof.runtime.device import DeviceContext
from vitproof.runtime.rng import preserve_rng_state


class Prediction(NamedTuple):
    """The most probable class of one image.

    Attributes:
        file: The path of the image.
        label: The name of the class.
        confidence: The softmax probability of that class.
    """

    file: str
    label: str
    confidence: float


@preserve_rng_state()
def predict(
    images: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    model: InferenceSource = DEFAULT_MODEL,
    classes: Sequence[str] | os.PathLike[str] | None = None,
    **settings: Any,
) -> list[Prediction]:
    """Classify image files.

    Args:
        images: One path or several. A directory is searched recursively for images.
        model: A timm name, a Hugging Face id, a model or run directory, a weights file, an ONNX file, an `nn.Module`,
            which is not modified, or a callable from a normalized batch (B, C, H, W) on the CPU to its scores.
        classes: The class name of each output, a text file with one on each line, or `"imagenet"`.
        **settings: `device`, `precision`, `batch_size`, `workers`, `bit_depth`, `skip_unreadable`, and the model
            settings of `audit`.

    Returns:
        One prediction per readable image, in the order of `images`.

    Raises:
        InputError: If a path, a setting, an image or the model is invalid.
    """
    model = bind_architecture(model, settings)
    config = apply_overrides(RuntimeConfig(), settings | {"classes": expand_character_classes(classes)})
    device_context = DeviceContext.from_config(config)
    paths = [images] if isinstance(images, str | os.PathLike) else images
    files = [file for path in paths for file in _list_image_files(Path(path).expanduser())]
    classifier = load_for_inference(model, config)
    resolve_precision(classifier, config, device_context)  # Reports a precision that cannot apply.
    (image_set,) = scan_image_sets([create_unlabeled_set("input", Path(), files)], config.skip_unreadable)
    image_set = image_set.with_min_bit_depth(config.bit_depth or classifier.bit_depth)
    inference_model = create_inference_model(classifier, device_context, config.batch_size)
    inference_model.cast_weights()

    def classify_batch(_indices: np.ndarray, batch: Tensor) -> dict[str, np.ndarray]:
        confidences, class_indices = inference_model.compute_logits(batch).softmax(dim=1).max(dim=1)
        return {"class_indices": class_indices.numpy(), "confidences": confidences.numpy()}

    with device_context.activate():
        outputs = DatasetEvaluator(image_set, inference_model, is_sharded=False).evaluate(classify_batch, "predicting")
    rows = zip(image_set.rows, outputs["class_indices"].tolist(), outputs["confidences"].tolist(), strict=True)
    display_names = classifier.label_map.display_names
    return [Prediction(files[row], display_names[class_index], confidence) for row, class_index, confidence in rows]


def _list_image_files(path: Path) -> list[str]:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    files = [str(path / name) for name in find_images(path)] if path.is_dir() else [str(path)]
    if not files:
        raise InputError(f"Found no images in {path}.")
    return files
