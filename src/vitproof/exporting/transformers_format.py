"""Export to a directory for transformers' `AutoModelForImageClassification`, `AutoImageProcessor` and `pipeline`."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vitproof.artifacts.storage import write_tensors, write_text
from vitproof.artifacts.training_images import encode_weights_metadata
from vitproof.exporting.model_card import MODEL_CARD_FILE
from vitproof.exporting.verification import ExportMismatchError, ReferenceOutputs
from vitproof.models.classifier import CONFIG_FILE, WEIGHTS_FILE, Classifier
from vitproof.models.huggingface.loading import PROCESSOR_CONFIG_FILE
from vitproof.models.huggingface.saving import convert_to_checkpoint
from vitproof.preprocessing import Preprocessing

REQUIRED_PACKAGES = ("transformers",)
IS_DIRECTORY = True

# Mean absolute error on a scale from 0 to 255. torchvision's resampling rounds a few pixels differently from Pillow's.
_MAX_PIXEL_ERROR = 0.5


def write_export(classifier: Classifier, model_card: str, path: Path) -> None:
    """Write the weights, config and image processor config of `classifier`, and `model_card`, to the directory `path`.

    Raises:
        InputError: If transformers has no equivalent of the model's architecture.
        ExportMismatchError: If transformers has no equivalent of the model's preprocessing.
    """
    config, state_dict = convert_to_checkpoint(classifier)
    write_text(path / CONFIG_FILE, json.dumps(config, indent=1))
    processor_config = _build_processor_config(classifier.preprocessing.with_rgb())
    write_text(path / PROCESSOR_CONFIG_FILE, json.dumps(processor_config, indent=1))
    write_text(path / MODEL_CARD_FILE, model_card)
    write_tensors(
        path / WEIGHTS_FILE, state_dict, {"format": "pt"} | encode_weights_metadata(classifier.training_images)
    )


def compute_exported_logits(classifier: Classifier, reference: ReferenceOutputs, path: Path) -> Tensor:
    """Load the directory `path` with transformers, and return its logits (B, K) for `reference.inputs`.

    Raises:
        ExportMismatchError: If the image processor does not reproduce `reference.inputs`, or if transformers cannot
            load the model.
    """
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    inputs = AutoImageProcessor.from_pretrained(path)(reference.images, return_tensors="pt").pixel_values
    rgb_inputs = reference.inputs.expand(-1, 3, -1, -1)
    pixel_error = 255 * max(classifier.preprocessing.std) * (inputs - rgb_inputs).abs().mean((1, 2, 3)).max().item()
    if pixel_error > _MAX_PIXEL_ERROR:
        raise ExportMismatchError(
            f"its image processor differs from the model's preprocessing by a mean pixel error of {pixel_error:.2g}, "
            f"and the limit is {_MAX_PIXEL_ERROR}"
        )
    try:
        model = AutoModelForImageClassification.from_pretrained(path)
    except RuntimeError as error:
        raise ExportMismatchError(f"the {CONFIG_FILE} of a ViT cannot represent its architecture") from error
    with torch.no_grad():
        return model(rgb_inputs).logits


def _build_processor_config(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the contents of preprocessor_config.json for the RGB `preprocessing`."""
    if preprocessing.crop_mode == "border":
        raise ExportMismatchError("the resize and crop settings of transformers cannot describe crop_mode='border'")
    is_squashed, resize_size = preprocessing.crop_mode == "squash", preprocessing.resize_size
    config = {
        # BitImageProcessor only resizes, crops and normalizes. ViTImageProcessor cannot crop before transformers 5.
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": True,
        "do_resize": True,
        "size": resize_size._asdict() if is_squashed else {"shortest_edge": min(resize_size)},
        "resample": int(preprocessing.resampling),
        "do_center_crop": True,
        "crop_size": preprocessing.size._asdict(),
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }
    # transformers rounds half of an odd crop margin down, and timm to the nearest even number. They differ for
    # margins of 3, 7, 11... pixels, and without squashing, the margin depends on the image.
    margins = [length - input_length for length, input_length in zip(resize_size, preprocessing.size, strict=True)]
    if is_squashed and not any(margin > 0 and margin % 4 == 3 for margin in margins):
        return config
    return config | {
        "image_processor_type": "TimmWrapperImageProcessor",
        "pretrained_cfg": preprocessing.to_data_config(),
    }
