"""The `audit` command, which scores a model and writes its report."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vitproof.artifacts.audit import Audit
from vitproof.artifacts.manifests import build_audit_manifest
from vitproof.artifacts.output_directory import check_output_directory, lock_output_directory
from vitproof.artifacts.resumption import inherit_legacy_probes
from vitproof.auditing.datasets import load_audit_datasets, load_clean_set
from vitproof.auditing.runner import AuditRunner
from vitproof.config.classes import expand_character_classes
from vitproof.config.fields import apply_overrides
from vitproof.config.gates import check_gate_metrics, parse_gates
from vitproof.config.schema import DEFAULT_MODEL, AuditConfig
from vitproof.data.sources import DataSource
from vitproof.models.loading import InferenceSource, bind_architecture, load_for_inference
from vitproof.report.pages import write_audit_report
from vitproof.runtime import distributed
from vitproof.runtime.device import DeviceContext
from vitproof.runtime.rng import preserve_rng_state


@preserve_rng_state()
def audit(
    data: DataSource,
    out: str | os.PathLike[str],
    *,
    model: InferenceSource = DEFAULT_MODEL,
    shift: Mapping[str, DataSource] | None = None,
    cue_conflict: str | os.PathLike[str] | None = None,
    classes: Sequence[str] | os.PathLike[str] | None = None,
    gates: Sequence[str] = (),
    **settings: Any,
) -> Audit:
    """Score a model on clean, scrambled, corrupted and shifted images, write a report, and print its summary.

    Args:
        data: The clean images: a path, a dataset name, or a `Dataset` of (image, label) pairs.
        out: The audit directory. It must be new, empty, or the output of the same call, which then resumes.
        model: A timm name, a Hugging Face id, a model or run directory, a weights file, an ONNX file, an `nn.Module`,
            which is not modified, or a callable from a normalized batch (B, C, H, W) on the CPU to its scores.
        shift: Further datasets to score, by name.
        cue_conflict: The directory of the cue-conflict stimuli, to measure shape bias.
        classes: The class name of each output, a text file with one on each line, or `"imagenet"`.
        gates: Conditions on the metrics, such as `"clean/top1.low>=0.9"`. The result's `passed` reports on them.
        **settings: Audit settings, such as `probes=["patch"]` or `limit=500`, and what a model does not state:
            `architecture`, `model_args`, `mean`, `std`, `image_size`, `crop_pct`, `crop_mode` and `interpolation`.

    Returns:
        The finished audit.

    Raises:
        InputError: If an argument, a setting or an image is invalid, or the classes do not match the model's.
    """
    audit_directory = Path(out).expanduser()
    model, parsed_gates = bind_architecture(model, settings), parse_gates(gates)
    config = apply_overrides(AuditConfig(), settings | {"classes": expand_character_classes(classes)})
    distributed.init_distributed()
    check_output_directory(audit_directory, "audit")
    config = inherit_legacy_probes(config, audit_directory)
    DeviceContext.from_config(config)  # Reports an invalid device before the slow steps.
    classifier = load_for_inference(model, config)
    if classes is not None and not isinstance(data, str | os.PathLike):
        # The integer labels of a Dataset index `classes`.
        classifier.label_map = dataclasses.replace(classifier.label_map, accepts_indices=True)
    with distributed.main_process_first():
        clean = load_clean_set(data, classifier.training_images, config)
        datasets = load_audit_datasets(data, clean, shift or {}, cue_conflict, config, classifier.label_map)
    runner = AuditRunner(classifier, datasets, config)
    if parsed_gates:
        check_gate_metrics(runner.select_measurable_gates(parsed_gates), runner.metric_names)
    with lock_output_directory(audit_directory, build_audit_manifest(runner.protocol, config.group)):
        result = runner.run(audit_directory, parsed_gates)
        distributed.run_on_main_process(lambda: write_audit_report(result))
    return result
