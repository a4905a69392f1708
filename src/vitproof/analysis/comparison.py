"""Paired differences between the audits of several contenders."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vitproof.analysis import statistics
from vitproof.analysis.common_images import CommonImages
from vitproof.analysis.gates import evaluate_gate
from vitproof.analysis.metrics import (
    MAIN_CORRUPTION_METRIC,
    RELATIVE_ERROR_METRIC,
    ROBUSTNESS_METRIC,
    find_shift_metrics,
    score_outcomes,
)
from vitproof.analysis.pairing import AuditGroups, diff_common_keys, select_comparable_metrics
from vitproof.analysis.statistics import Score
from vitproof.analysis.verdict import build_verdict
from vitproof.artifacts.audit import Audit, Estimate
from vitproof.artifacts.comparison import CandidateRecord, ComparisonRecord, ContenderRecord
from vitproof.config.gates import Gate

type _ScoresByMetric = Mapping[str, list[Score]]
"""For each metric, one score per seed."""


def compare_groups(groups: AuditGroups, output_directory: Path, gates: Sequence[Gate] = ()) -> ComparisonRecord:
    """Compare each of `groups` with the first, and evaluate `gates` on each candidate's differences.

    Every contender is scored on the images that all the audits scored. The record refers to the audits by their paths
    relative to `output_directory`.

    Raises:
        InputError: If no clean image was scored by all the audits.
    """
    all_audits = [audit for audits in groups.values() for audit in audits]
    common = CommonImages.from_audits(all_audits)
    seed_scores = {name: [_score_audit(audit, common) for audit in audits] for name, audits in groups.items()}
    paired_names = set.intersection(*(set(scores) for all_scores in seed_scores.values() for scores in all_scores))
    metric_names, exclusion_notes = select_comparable_metrics(all_audits, paired_names, common.exclusion_reasons)
    scores = {name: _collect_scores(all_scores, metric_names) for name, all_scores in seed_scores.items()}
    contenders = {name: _summarize_group(audits, scores[name], output_directory) for name, audits in groups.items()}
    baseline_name, *candidate_names = groups
    candidates = {}
    for name in candidate_names:
        differences = _estimate_differences(scores[baseline_name], scores[name])
        confounders = _describe_confounders(groups[name][0], groups[baseline_name][0])
        verdict = build_verdict(name, baseline_name, differences, contenders, confounders)
        candidates[name] = CandidateRecord(differences=differences, verdict=verdict)
    return ComparisonRecord(
        headline=" ".join(candidate.verdict.headline for candidate in candidates.values()),
        baseline_name=baseline_name,
        covers_seed_noise=all(len(audits) > 1 for audits in groups.values()),
        exclusion_notes=exclusion_notes,
        datasets=common.datasets,
        contenders=contenders,
        candidates=candidates,
        gates=[
            evaluate_gate(
                gate, candidate.differences, common.datasets, description_suffix=f" ({name} - {baseline_name})"
            )
            for name, candidate in candidates.items()
            for gate in gates
        ],
    )


def list_difference_names(metric_names: Sequence[str]) -> list[str]:
    """Return the names of the differences that a comparison of audits with `metric_names` reports."""
    names = list(metric_names)
    if find_shift_metrics(metric_names):
        names.append(ROBUSTNESS_METRIC)
    if MAIN_CORRUPTION_METRIC in metric_names:
        names.append(RELATIVE_ERROR_METRIC)
    return names


def _score_audit(audit: Audit, common: CommonImages) -> dict[str, Score]:
    return score_outcomes(common.read_outcomes(audit), audit.record.protocol.mce_prefixes, common.scored_images)


def _collect_scores(seed_scores: Sequence[Mapping[str, Score]], metric_names: list[str]) -> _ScoresByMetric:
    scores_by_audit = [_select_scores(scores, metric_names) for scores in seed_scores]
    return {name: [scores[name] for scores in scores_by_audit] for name in scores_by_audit[0]}


def _select_scores(all_scores: Mapping[str, Score], metric_names: list[str]) -> dict[str, Score]:
    scores = {name: all_scores[name] for name in metric_names}
    # The verdict uses one aggregate metric, because one of several would often be significant by chance.
    if shift_metrics := find_shift_metrics(metric_names):
        terms = [(1 / len(shift_metrics), scores[name]) for name in shift_metrics]
        scores[ROBUSTNESS_METRIC] = (
            terms[0][1] if len(terms) == 1 else statistics.estimate_weighted_sum(terms, is_fraction=True)
        )
    return scores


def _summarize_group(audits: Sequence[Audit], scores: _ScoresByMetric, output_directory: Path) -> ContenderRecord:
    runs = [audit.record.run for audit in audits if audit.record.run]
    return ContenderRecord(
        audit_paths=[os.path.relpath(audit.directory, output_directory) for audit in audits],
        seeds=[run.seed for run in runs],
        training_seconds=float(np.mean([run.training_seconds for run in runs])) if runs else None,
        metrics={name: statistics.aggregate_seeds(seed_scores) for name, seed_scores in scores.items()},
    )


def _estimate_differences(baseline: _ScoresByMetric, candidate: _ScoresByMetric) -> dict[str, Estimate]:
    differences = {name: statistics.estimate_difference(baseline[name], candidate[name]) for name in baseline}
    if MAIN_CORRUPTION_METRIC in baseline and (
        ratio := _estimate_error_ratio(baseline[MAIN_CORRUPTION_METRIC], candidate[MAIN_CORRUPTION_METRIC])
    ):
        differences[RELATIVE_ERROR_METRIC] = ratio
    return differences


def _estimate_error_ratio(baseline: list[Score], candidate: list[Score]) -> Estimate | None:
    """Estimate the error of `candidate` over that of `baseline` by the delta method, or None if the latter is 0."""
    baseline_error, candidate_error = (
        1 - float(np.mean([score.values.mean() for score in scores])) for scores in (baseline, candidate)
    )
    if baseline_error < 1e-9:
        return None
    ratio = candidate_error / baseline_error

    def scale_errors(scores: list[Score], scale: float) -> list[Score]:
        return [
            dataclasses.replace(
                score,
                values=(1 - score.values) * scale,
                resolution=score.resolution / baseline_error,
                # Over a few groups, the ratio's interval can extend further than that of a fraction.
                is_fraction=score.design is None,
            )
            for score in scores
        ]

    deviation = statistics.estimate_difference(
        scale_errors(baseline, ratio / baseline_error), scale_errors(candidate, 1 / baseline_error)
    )
    return Estimate(value=ratio, low=max(ratio + deviation["low"], 0), high=ratio + deviation["high"], n=deviation["n"])


def _describe_confounders(candidate: Audit, baseline: Audit) -> list[str]:
    """Return a phrase for each difference between the audits that is not a method of their recipes."""
    run, baseline_run = candidate.record.run, baseline.record.run
    are_runs = bool(run and baseline_run)
    phrases = diff_common_keys(_get_confounders(candidate, are_runs), _get_confounders(baseline, are_runs))
    if run and baseline_run and run.data.train_fingerprint != baseline_run.data.train_fingerprint:
        counts = f"{run.data.train_image_count:,} against {baseline_run.data.train_image_count:,}"
        phrases.append(f"different training images or labels ({counts} images)")
    return phrases


def _get_confounders(audit: Audit, are_runs: bool) -> dict[str, Any]:
    """Return the properties of `audit`, other than its recipe's methods, that could explain a difference.

    If both sides `are_runs`, the model is the one from which training started.
    """
    protocol, run = audit.record.protocol, audit.record.run
    confounders: dict[str, Any] = {
        "model": run.recipe.model if run and are_runs else protocol.model_name,
        "image size": str(protocol.preprocessing.size),
        "scoring precision": protocol.precision,
    }
    if run:
        confounders |= {"pretrained": run.recipe.pretrained, "steps": run.step_count}
    return confounders
