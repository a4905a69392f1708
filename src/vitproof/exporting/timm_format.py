"""Export to a directory that `timm.create_model("local-dir:PATH", pretrained=True)` loads."""

import json
from pathlib import Path

import timm
import torch
from torch import Tensor

from vitproof.artifacts.storage import write_text
from vitproof.exporting.model_card import MODEL_CARD_FILE
from vitproof.exporting.verification import ExportMismatchError, ReferenceOutputs
from vitproof.models.classifier import CONFIG_FILE, Classifier, resolve_preprocessing

REQUIRED_PACKAGES = ()
IS_DIRECTORY = True


def write_export(classifier: Classifier, model_card: str, path: Path) -> None:
    """Write the weights and config of `classifier`, and `model_card`, to the directory `path`."""
    classifier.save(path)
    write_text(path / MODEL_CARD_FILE, model_card)
    config, label_map = json.loads((path / CONFIG_FILE).read_bytes()), classifier.label_map
    if label_map.display_names != label_map.names:  # WordNet ids are not human-readable.
        config["label_descriptions"] = dict(zip(label_map.names, label_map.display_names, strict=True))
    if classifier.bit_depth:
        config["bit_depth"] = classifier.bit_depth
    write_text(path / CONFIG_FILE, json.dumps(config, indent=1))


def compute_exported_logits(classifier: Classifier, reference: ReferenceOutputs, path: Path) -> Tensor:
    """Load the directory `path` with timm, and return its logits (B, K) for `reference.inputs`.

    Raises:
        ExportMismatchError: If timm cannot load the export, or if its preprocessing differs from that of `classifier`.
    """
    try:
        model = timm.create_model(f"local-dir:{path}", pretrained=True).eval()
    except RuntimeError as error:
        raise ExportMismatchError(f"timm's {CONFIG_FILE} cannot represent its architecture") from error
    exported_preprocessing = resolve_preprocessing(model, classifier.name)
    if exported_preprocessing != classifier.preprocessing:
        raise ExportMismatchError(
            f"timm loads the preprocessing as '{exported_preprocessing}' instead of '{classifier.preprocessing}'"
        )
    with torch.no_grad():
        return model(reference.inputs)
