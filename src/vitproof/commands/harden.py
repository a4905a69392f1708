"""The `harden` command, which trains, audits and compares several recipes."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vitproof.analysis.comparison import compare_groups, list_difference_names
from vitproof.analysis.pairing import AuditGroups
from vitproof.artifacts.audit import AUDIT_SUBDIRECTORY, Audit
from vitproof.artifacts.comparison import Comparison
from vitproof.artifacts.manifests import build_audit_manifest, build_harden_manifest
from vitproof.artifacts.output_directory import check_manifest, check_output_directory, lock_output_directory
from vitproof.artifacts.resumption import find_stored_split, inherit_legacy_defaults, inherit_legacy_probes
from vitproof.artifacts.run import Run
from vitproof.auditing.datasets import AuditDatasets, load_audit_datasets
from vitproof.auditing.runner import AuditRunner
from vitproof.config.fields import apply_overrides
from vitproof.config.gates import Gate, check_gate_metrics, parse_gates
from vitproof.config.harden import DEFAULT_RECIPES, resolve_harden_config, share_settings_with_audit
from vitproof.config.recipes import RecipeSource
from vitproof.config.schema import AuditConfig
from vitproof.data.sources import DataSource
from vitproof.data.training_data import load_training_data
from vitproof.errors import InputError, format_truncated_list
from vitproof.models.classifier import Classifier
from vitproof.models.loading import ModelSource, bind_architecture, require_trainable
from vitproof.report.pages import REPORT_FILE, write_audit_report, write_comparison_report
from vitproof.runtime import distributed
from vitproof.runtime.rng import preserve_rng_state
from vitproof.training.defaults import resolve_model_name
from vitproof.training.job import TrainingJob
from vitproof.training.setup import InitialModelLoader

type _JobsByRecipe = Mapping[str, list[TrainingJob]]
"""For each recipe name, one job per seed."""


@preserve_rng_state()
def harden(
    data: DataSource,
    out: str | os.PathLike[str],
    *,
    val: DataSource | None = None,
    shift: Mapping[str, DataSource] | None = None,
    cue_conflict: str | os.PathLike[str] | None = None,
    model: ModelSource | None = None,
    recipes: Sequence[RecipeSource] = DEFAULT_RECIPES,
    seeds: Sequence[int] | None = None,
    gates: Sequence[str] = (),
    **settings: Any,
) -> Comparison:
    """Train each recipe with each seed, audit each run, and compare each recipe with the first.

    Args:
        data: The training images: a path, a dataset name, or a `Dataset` of (image, label) pairs.
        out: The output directory, for the report and for one run `<recipe>-<seed>/` per pair. It must be new,
            empty, or the output of the same call, which then resumes and may add recipes or seeds.
        val: The validation images. By default, the validation split of `data`, or a held-out fraction of it.
        shift: Further datasets to score, by name.
        cue_conflict: The directory of the cue-conflict stimuli, to measure shape bias.
        model: A timm name, a Hugging Face id, a model or run directory, a weights file, or an `nn.Module`, which is
            not modified.
        recipes: At least two recipe names or YAML files. The first is the baseline.
        seeds: The seeds of each recipe. By default, the baseline's seed.
        gates: Conditions on each difference from the baseline, such as `"robustness/top1.low>0"`.
        **settings: Recipe and audit settings. Each applies to the recipes that use it.

    Returns:
        The finished comparison.

    Raises:
        InputError: If an argument, a setting or an image is invalid, or training diverges.
    """
    output_directory, parsed_gates = Path(out).expanduser(), parse_gates(gates)
    require_trainable(model)
    model = bind_architecture(model, settings)
    config = resolve_harden_config(recipes, seeds, settings)
    distributed.init_distributed()
    check_output_directory(output_directory, "harden")
    model_loader, resolved_recipes, previous_stages = InitialModelLoader(model), {}, None
    existing_directories = sorted(path for path in output_directory.glob("*") if path.is_dir())
    for name, recipe in config.recipes.items():
        # Shape bias is measured through ImageNet's classes.
        head = "keep" if cue_conflict is not None and recipe.head == "auto" else recipe.head
        recipe = resolve_model_name(dataclasses.replace(recipe, head=head, seed=config.seeds[0]), model, data)
        recipe = inherit_legacy_defaults(recipe, [output_directory / f"{name}-{recipe.seed}", *existing_directories])
        # Loading the model first reports an invalid one before the slow scan of the images.
        if training_images := model_loader.load_initial_model(recipe).training_images:
            previous_stages = training_images.merge(previous_stages)
        resolved_recipes[name] = recipe

    baseline = next(iter(resolved_recipes.values()))
    config = config._replace(audit=share_settings_with_audit(baseline, config.audit))
    needs_selection_set = any(recipe.search or recipe.keep == "best" for recipe in resolved_recipes.values())
    with distributed.main_process_first():
        stored_split = find_stored_split(existing_directories)
        training_data = load_training_data(
            data,
            val,
            baseline,
            include_test_split=True,
            needs_selection_set=needs_selection_set,
            previous_stages=previous_stages,
            stored_split=stored_split,
        )
        datasets = load_audit_datasets(data, training_data.evaluation, shift or {}, cue_conflict, config.audit)
    if needs_selection_set:
        training_data = training_data.hold_out_selection_set(baseline, stored_split)
    jobs = {
        name: [
            TrainingJob(
                dataclasses.replace(recipe, seed=seed), training_data, output_directory / f"{name}-{seed}", model_loader
            )
            for seed in config.seeds
        ]
        for name, recipe in resolved_recipes.items()
    }
    _validate_jobs(jobs, datasets, config.audit, parsed_gates)

    manifest = build_harden_manifest(
        config.audit,
        dataset_fingerprints=[images.compute_fingerprint() for images in datasets.list_labeled_sets()],
        shift_names=[*datasets.shifts, *datasets.benchmarks],
        cue_conflict_fingerprint=None if datasets.cue_conflict is None else datasets.cue_conflict.compute_fingerprint(),
    )
    check_manifest(output_directory, manifest)
    _check_no_run_is_omitted(output_directory, jobs)
    with lock_output_directory(output_directory, manifest):
        groups = _train_and_audit(jobs, datasets, config.audit)
        return distributed.run_on_main_process(lambda: _write_comparison(groups, output_directory, parsed_gates))


def _validate_jobs(jobs: _JobsByRecipe, datasets: AuditDatasets, config: AuditConfig, gates: Sequence[Gate]) -> None:
    """Raise any InputError that would stop one of `jobs` or its audit later."""
    first_seed_jobs, *other_seed_jobs = zip(*jobs.values(), strict=True)
    for job in first_seed_jobs:
        runner = AuditRunner(job.validate(), datasets, config)
        if gates:
            check_gate_metrics(runner.select_measurable_gates(gates), list_difference_names(runner.metric_names))
    for seed_jobs in other_seed_jobs:
        for job in seed_jobs:
            # The settings of a job with a search are known only after its first seed has run.
            if job.run_directory.exists() and not job.recipe.search:
                job.validate()


def _check_no_run_is_omitted(output_directory: Path, jobs: _JobsByRecipe) -> None:
    planned_directories = {job.run_directory for recipe_jobs in jobs.values() for job in recipe_jobs}
    other_directories = set(output_directory.glob("*")) - planned_directories
    if omitted_names := sorted(directory.name for directory in other_directories if Run.find(directory)):
        raise InputError(
            f"{output_directory} also contains {format_truncated_list(omitted_names)}, "
            "which its new report would omit. Include them with --recipes and --seeds, or choose another --out."
        )


def _train_and_audit(jobs: _JobsByRecipe, datasets: AuditDatasets, config: AuditConfig) -> AuditGroups:
    """Run `jobs` seed by seed, so that the recipes share each loaded model.

    The first seed of a recipe runs its search, and the other seeds use the best trial's settings.
    """
    groups: AuditGroups = {name: [] for name in jobs}
    search_overrides: dict[str, dict[str, Any]] = {name: {} for name in jobs}
    for seed_jobs in zip(*jobs.values(), strict=True):
        for name, job in zip(jobs, seed_jobs, strict=True):
            run = dataclasses.replace(job, recipe=apply_overrides(job.recipe, search_overrides[name])).run()
            if run.record.search:
                search_overrides[name] = {**run.record.search.best_overrides, "search": ()}
            groups[name].append(_audit_run(run, job.model_loader.load_trained_model(run), datasets, config))
    return groups


def _audit_run(run: Run, classifier: Classifier, datasets: AuditDatasets, config: AuditConfig) -> Audit:
    audit_directory = run.directory / AUDIT_SUBDIRECTORY
    runner = AuditRunner(classifier, datasets, inherit_legacy_probes(config, audit_directory))
    with lock_output_directory(audit_directory, build_audit_manifest(runner.protocol, config.group)):
        if distributed.run_on_main_process((audit_directory / REPORT_FILE).exists):
            return Audit.open(audit_directory)
        audit = runner.run(audit_directory)
        distributed.run_on_main_process(lambda: write_audit_report(audit, print_to_console=False))
    return audit


def _write_comparison(groups: AuditGroups, output_directory: Path, gates: Sequence[Gate]) -> Comparison:
    comparison = Comparison.write(output_directory, compare_groups(groups, output_directory, gates))
    write_comparison_report(comparison, groups)
    return comparison
