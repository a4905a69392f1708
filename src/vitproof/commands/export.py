"""The `export` command, which writes a model in another library's format."""

import logging
import os
from pathlib import Path
from typing import Any, Literal

from vitproof.artifacts.audit import AUDIT_SUBDIRECTORY, AUDIT_SUMMARY_FILE, Audit
from vitproof.config.fields import apply_overrides
from vitproof.config.schema import ModelConfig
from vitproof.errors import InputError, format_truncated_list
from vitproof.exporting import onnx_format, timm_format, transformers_format
from vitproof.exporting.model_card import render_model_card
from vitproof.exporting.staging import require_packages, require_unused_path, stage_export, suppress_library_output
from vitproof.exporting.verification import ExportMismatchError, ReferenceOutputs
from vitproof.models.adapter import ModuleAdapter
from vitproof.models.classifier import Classifier
from vitproof.models.loading import ModelSource, bind_architecture, load_classifier

logger = logging.getLogger(__name__)

_EXPORTERS = {"timm": timm_format, "transformers": transformers_format, "onnx": onnx_format}


def export(
    model: ModelSource,
    out: str | os.PathLike[str],
    *,
    format: Literal["timm", "transformers", "onnx"],
    audit: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Path:
    """Write a model in another library's format, after verifying that this library reproduces its logits.

    Args:
        model: A run directory, or any other PyTorch model.
        out: A new or empty directory; for ONNX, a new file.
        format: `"timm"`, `"transformers"` or `"onnx"`.
        audit: The audit whose scores go into the model card. By default, the one in the run directory, if any.
        **settings: The model settings of `audit`, such as `architecture` and `classes`.

    Returns:
        The path of the export.

    Raises:
        InputError: If `out` exists, a package is missing, the audit is of another model, or the format cannot
            represent the model.
    """
    if format not in _EXPORTERS:
        raise InputError(f"Unknown format '{format}'. Choose from {format_truncated_list(_EXPORTERS)}.")
    output_path, exporter = Path(out).expanduser(), _EXPORTERS[format]
    require_unused_path(output_path, exporter.IS_DIRECTORY)
    require_packages(exporter.REQUIRED_PACKAGES, format)
    model = bind_architecture(model, settings)
    config = apply_overrides(ModelConfig(), settings)
    classifier = load_classifier(model, config)
    classifier.require_head()
    classifier.set_image_size(config.image_size)
    if isinstance(classifier.model, ModuleAdapter) and format != "onnx":
        raise InputError(
            f"Cannot export {classifier.name} to {format}, because it is no timm model. Use --format onnx."
        )
    if isinstance(classifier.model, ModuleAdapter):
        classifier.model.disable_fused_attention()
    model_card = render_model_card(classifier, _find_audit(classifier, audit), format)
    reference = ReferenceOutputs.from_classifier(classifier)
    try:
        with stage_export(output_path) as staging_path, suppress_library_output():
            exporter.write_export(classifier, model_card, staging_path)
            max_difference = reference.verify_logits(
                exporter.compute_exported_logits(classifier, reference, staging_path)
            )
    except ExportMismatchError as error:
        raise InputError(f"Cannot export {classifier.name} to {format}: {error}. Try another --format.") from error
    logger.info("Wrote %s. Reloaded, it reproduces the model's logits to within %.1g.", output_path, max_difference)
    return output_path


def _find_audit(classifier: Classifier, audit_path: str | os.PathLike[str] | None) -> Audit | None:
    if audit_path is not None:
        audit = Audit.open(Path(audit_path).expanduser())
    elif classifier.directory and (classifier.directory / AUDIT_SUBDIRECTORY / AUDIT_SUMMARY_FILE).is_file():
        audit = Audit.open(classifier.directory / AUDIT_SUBDIRECTORY)
    else:
        return None
    if audit.record.protocol.model_fingerprint != classifier.compute_fingerprint():
        raise InputError(
            f"{audit.directory} audits a model whose weights, classes or preprocessing differ from {classifier.name}. "
            "Audit this model at its own image size, and pass that directory as --audit."
        )
    return audit
