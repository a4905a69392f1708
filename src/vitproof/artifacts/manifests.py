"""The inputs that each command stores in its manifest.

A setting that a stored manifest lacks takes its legacy default, so adding a setting invalidates no output directory.
"""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vitproof.artifacts.audit import AuditProtocol
from vitproof.artifacts.output_directory import Manifest, read_manifest_inputs
from vitproof.artifacts.run import RECIPE_CODEC
from vitproof.config.fields import create_legacy_config, flatten_mapping
from vitproof.config.identity import get_result_settings
from vitproof.config.schema import AuditConfig, CorruptConfig, Recipe


def build_train_manifest(
    recipe: Recipe,
    *,
    plugin_hashes: Mapping[str, str],
    world_size: int,
    precision: str,
    initial_model_fingerprint: str | None,
    train_fingerprint: str,
    val_fingerprint: str,
) -> Manifest:
    """Return the manifest of a run.

    Args:
        recipe: The requested recipe, before its defaults are resolved.
        plugin_hashes: The hash of each plugin's source file, by plugin name.
        world_size: Number of processes.
        precision: The resolved precision: "fp32", "bf16" or "fp16".
        initial_model_fingerprint: Fingerprint of the pretrained model, or None when training from scratch.
        train_fingerprint: Fingerprint of the training split.
        val_fingerprint: Fingerprint of the validation split.
    """
    inputs = {
        "settings": RECIPE_CODEC.encode(recipe),
        "own_functions": plugin_hashes,
        "processes": world_size,
        "precision": precision,
        "starting_weights": initial_model_fingerprint,
        "training_images": train_fingerprint,
        "validation_images": val_fingerprint,
    }
    return Manifest("train", inputs, _migrate_train_inputs)


def read_legacy_recipe(run_directory: Path) -> Recipe | None:
    """Return the requested recipe of the run in `run_directory` if version 0.2 started it, and otherwise None."""
    inputs = read_manifest_inputs(run_directory, "train")
    return RECIPE_CODEC.decode(inputs["settings"]) if inputs and "whole_image" not in inputs["settings"] else None


def build_audit_manifest(protocol: AuditProtocol, group: str) -> Manifest:
    """Return `protocol` and the setting `group` as a manifest, without paths, which may change before a resume."""
    datasets = protocol.datasets
    inputs = protocol.to_dict() | {
        "model": None,
        "sets": {prefix: metadata.fingerprint for prefix, metadata in datasets.items()},
        "order": list(datasets),
        "bit_depth": {
            prefix: metadata.bit_depth for prefix, metadata in datasets.items() if metadata.bit_depth not in (None, 16)
        },
        "group": group,
    }
    # Version 0.2 scored every image, so its outcomes serve any value of `group`.
    defaults = {"group": group}
    # The weights determine these, but version 0.2 could read them from fewer architectures.
    structure = {key: inputs[key] for key in ("stages", "patch_size")}
    return Manifest("audit", inputs, lambda stored: _fill_defaults(defaults, stored) | structure)


def read_legacy_audit_inputs(audit_directory: Path) -> dict[str, Any] | None:
    """Return the manifest inputs of the audit in `audit_directory` if version 0.2 started it, and otherwise None."""
    inputs = read_manifest_inputs(audit_directory, "audit")
    return inputs if inputs and "group" not in inputs else None


def build_compare_manifest(protocols: Sequence[AuditProtocol]) -> Manifest:
    """Return the manifest of a comparison of the audits with `protocols`, in that order."""
    inputs = {str(index): protocol.to_dict() for index, protocol in enumerate(protocols, 1)}
    return Manifest("compare", inputs, _migrate_compare_inputs)


def build_harden_manifest(
    config: AuditConfig,
    *,
    dataset_fingerprints: Sequence[str],
    shift_names: Sequence[str],
    cue_conflict_fingerprint: str | None,
) -> Manifest:
    """Return the manifest of `harden`. It omits recipes and seeds, which may be added to a finished comparison.

    Args:
        config: The settings of every audit.
        dataset_fingerprints: Fingerprint of each labeled set that is scored.
        shift_names: The names of the shift sets and corruption benchmarks.
        cue_conflict_fingerprint: Fingerprint of the cue-conflict stimuli, or None if there are none.
    """
    inputs = {
        "scored images": dataset_fingerprints,
        "shift sets": shift_names,
        "cue conflict": cue_conflict_fingerprint,
        **_get_audit_settings(config),
    }
    return Manifest(
        "harden", inputs, functools.partial(_fill_defaults, _get_audit_settings(create_legacy_config(AuditConfig)))
    )


def build_corrupt_manifest(config: CorruptConfig, dataset_fingerprint: str) -> Manifest:
    """Return the manifest of `corrupt` with `config`, on the dataset with `dataset_fingerprint`."""
    inputs = get_result_settings(config) | {"images": dataset_fingerprint}
    return Manifest(
        "corrupt", inputs, functools.partial(_fill_defaults, get_result_settings(create_legacy_config(CorruptConfig)))
    )


def _migrate_train_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    return inputs | {"settings": RECIPE_CODEC.encode(RECIPE_CODEC.decode(inputs["settings"]))}


def _migrate_compare_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    return {index: AuditProtocol.from_dict(protocol).to_dict() for index, protocol in inputs.items()}


def _get_audit_settings(config: AuditConfig) -> dict[str, Any]:
    # The scores of an audit do not depend on its batch size.
    return {key: value for key, value in get_result_settings(config).items() if key != "batch_size"}


def _fill_defaults(defaults: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    return defaults | flatten_mapping(inputs)
