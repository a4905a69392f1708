"""Grid search over training jobs."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path

from vitproof.artifacts.run import Run, RunRecord, SearchRecord, TrialRecord, copy_run_files, get_trial_directory
from vitproof.config.schema import Recipe
from vitproof.config.search import expand_search
from vitproof.errors import DivergedError
from vitproof.runtime import distributed
from vitproof.training.validation import get_selection_key

logger = logging.getLogger(__name__)


def run_search(recipe: Recipe, run_directory: Path, run_trial: Callable[[Recipe, Path], Run]) -> RunRecord:
    """Call `run_trial` for each trial of `recipe.search`, and copy the best run's files into `run_directory`.

    Returns:
        The record of the trial with the best validation scores, extended with the scores of all trials.

    Raises:
        DivergedError: If every trial diverges.
    """
    trial_records, finished_trials = [], []
    for trial_number, trial in enumerate(expand_search(recipe), start=1):
        try:
            run = run_trial(trial.recipe, get_trial_directory(run_directory, trial_number))
        except DivergedError as error:
            logger.warning("Skipping trial %d. %s", trial_number, error)
            trial_records.append(TrialRecord(overrides=trial.overrides, validation=None))
        else:
            trial_records.append(TrialRecord(overrides=trial.overrides, validation=run.record.validation))
            finished_trials.append((trial.overrides, run))
    if not finished_trials:
        raise DivergedError("Every trial of the search diverged. Lower --lr, or use --precision fp32.")
    best_overrides, best_run = max(finished_trials, key=lambda pair: get_selection_key(pair[1].record.validation))
    logger.info("Best on validation data: %s", ", ".join(f"{key}={value}" for key, value in best_overrides.items()))
    distributed.run_on_main_process(lambda: copy_run_files(best_run.directory, run_directory))
    return dataclasses.replace(
        best_run.record, search=SearchRecord(best_overrides=best_overrides, trials=trial_records)
    )
