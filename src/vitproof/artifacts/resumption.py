"""What a command inherits from the runs and audits that are already in its output directory: splits and defaults."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vitproof.artifacts.checkpoint import has_checkpoint
from vitproof.artifacts.manifests import read_legacy_audit_inputs, read_legacy_recipe
from vitproof.artifacts.run import CONTENT_HASHES_FILE, RUN_SUMMARY_FILE, get_trial_directory, read_content_hashes
from vitproof.config.fields import get_setting_specs, get_setting_values, replace_values
from vitproof.config.identity import find_inactive_keys
from vitproof.config.schema import AuditConfig, Recipe

logger = logging.getLogger(__name__)


class StoredSplit(NamedTuple):
    """The content hashes of the images that a run held out from its source, and of its validation images."""

    held_out_hashes: np.ndarray
    val_hashes: np.ndarray


def find_stored_split(run_directories: Iterable[Path]) -> StoredSplit | None:
    """Return the split of the first of `run_directories` that has a checkpoint or is finished, and stores a split.

    Resuming with it does not depend on whether this version and this machine would form the same groups.
    """
    for run_directory in run_directories:
        for directory in (run_directory, get_trial_directory(run_directory, 1)):
            is_started = has_checkpoint(directory) or (directory / RUN_SUMMARY_FILE).is_file()
            if is_started and (directory / CONTENT_HASHES_FILE).is_file():
                hashes = read_content_hashes(directory)
                return StoredSplit(hashes.held_out, hashes.validated)
    return None


def inherit_legacy_defaults(recipe: Recipe, run_directories: Iterable[Path]) -> Recipe:
    """Return `recipe` with the defaults of version 0.2, if that version started one of `run_directories`.

    A setting changes only if `recipe` has its current default, and the first such run has its legacy default. The
    command that started the run therefore resumes it.
    """
    for run_directory in run_directories:
        if stored_recipe := read_legacy_recipe(run_directory):
            requested_values, stored_values = get_setting_values(recipe), get_setting_values(stored_recipe)
            specs, inactive_keys = get_setting_specs(Recipe), find_inactive_keys(recipe)
            values = {
                key: spec.legacy_default
                for key, spec in specs.items()
                if requested_values[key] == spec.default != spec.legacy_default
                and (stored_values[key] == spec.legacy_default or key in find_inactive_keys(stored_recipe))
                and key not in inactive_keys
            }
            logger.warning(
                f"{run_directory} was started by an earlier version, so recipe {recipe.recipe} keeps that version's "
                f"{', '.join(f'{key}={value}' for key, value in values.items())}. "
                "For the current defaults, choose another --out."
            )
            return replace_values(recipe, values)
    return recipe


def inherit_legacy_probes(config: AuditConfig, audit_directory: Path) -> AuditConfig:
    """Return `config` with the default probes and tiles of version 0.2, if that version started `audit_directory`.

    They differ from the current ones only for a model whose blocks that version could not access.
    """
    inputs = read_legacy_audit_inputs(audit_directory)
    if inputs is None or inputs["stages"]:
        return config
    values = {"probes": ("clean", "patch", "corruption")} if config.probes is None else {}
    if config.patch.tiles is None and "patch" in inputs:
        values["patch.tiles"] = inputs["patch"]["tiles"]
    return replace_values(config, values)
