"""One run: validate it, lock its directory, train, and save."""

import dataclasses
import functools
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vitproof.artifacts.checkpoint import TrainState, delete_checkpoint, has_checkpoint
from vitproof.artifacts.manifests import build_train_manifest
from vitproof.artifacts.model import WEIGHTS_FILE
from vitproof.artifacts.output_directory import Manifest, check_manifest, lock_output_directory, reset_manifest
from vitproof.artifacts.run import (
    ContentHashes,
    Run,
    RunRecord,
    TrainingDataRecord,
    read_recipe,
    write_content_hashes,
    write_recipe,
)
from vitproof.config.identity import merge_runtime_settings
from vitproof.config.schema import Recipe
from vitproof.config.search import expand_search
from vitproof.data.training_data import TrainingData
from vitproof.errors import InputError
from vitproof.models.classifier import Classifier
from vitproof.objective import Objective
from vitproof.objective.plugins import compute_plugin_hashes
from vitproof.runtime import distributed
from vitproof.runtime.device import DeviceContext
from vitproof.training.loop import TrainingLoop
from vitproof.training.metrics_logger import require_tensorboard
from vitproof.training.search import run_search
from vitproof.training.setup import InitialModelLoader, build_objective, run_dry_forward

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingJob:
    """The training of `recipe` on `data` into `run_directory`, from the model that `model_loader` provides."""

    recipe: Recipe
    data: TrainingData
    run_directory: Path
    model_loader: InitialModelLoader

    def validate(self) -> Classifier:
        """Raise any InputError that would stop the run later, without writing to `run_directory`.

        Returns:
            An untrained classifier with the classes and preprocessing that the run will have.
        """
        for trial in expand_search(self.recipe):
            if trial.recipe.tensorboard:
                require_tensorboard()
            classifier = self.model_loader.load_initial_model(trial.recipe)
            run_dry_forward(classifier, build_objective(classifier, trial.recipe, self.data))
            if self.model_loader.model_instance is not None:
                self.model_loader.check_model_reloads(classifier)
        check_manifest(self.run_directory, self._manifest)
        classifier.training_images = self.data.describe_training_images()
        return classifier

    def run(self) -> Run:
        """Train, resume or reuse the run in `run_directory`, and return it.

        Raises:
            InputError: If `run_directory` is locked or belongs to another run, or training diverges.
        """
        directory = self.run_directory
        with lock_output_directory(directory, self._manifest):
            if run := distributed.run_on_main_process(lambda: Run.find(directory)):
                if not (directory / WEIGHTS_FILE).exists():
                    raise InputError(f"{directory} has no {WEIGHTS_FILE}. Delete the directory to train it again.")
                logger.info("%s is already trained.", directory)
            else:
                record = (
                    run_search(self.recipe, directory, self._run_trial) if self.recipe.search else self._train_model()
                )
                run = distributed.run_on_main_process(lambda: Run.write(directory, record))
            distributed.run_on_main_process(lambda: delete_checkpoint(directory))
        return run

    @functools.cached_property
    def _manifest(self) -> Manifest:
        recipe = self.recipe
        return build_train_manifest(
            recipe,
            plugin_hashes=compute_plugin_hashes(recipe),
            world_size=distributed.get_world_size(),
            precision=DeviceContext.from_config(recipe).precision,
            initial_model_fingerprint=(
                self.model_loader.load_initial_model(recipe).compute_fingerprint() if recipe.pretrained else None
            ),
            train_fingerprint=self.data.train.compute_fingerprint(),
            val_fingerprint=self.data.val_fingerprint,
        )

    def _run_trial(self, recipe: Recipe, trial_directory: Path) -> Run:
        return dataclasses.replace(self, recipe=recipe, run_directory=trial_directory).run()

    def _select_recipe(self) -> Recipe:
        """Return the stored recipe of an unfinished run, whose resolved defaults may differ from this version's."""
        if not has_checkpoint(self.run_directory):
            return self.recipe
        return merge_runtime_settings(read_recipe(self.run_directory), self.recipe)

    def _train_model(self) -> RunRecord:
        recipe, directory = distributed.run_on_main_process(self._select_recipe), self.run_directory
        classifier = self.model_loader.load_initial_model(recipe)
        objective = build_objective(classifier, recipe, self.data)
        device_context = DeviceContext.from_config(self.recipe)
        self._log_start(classifier, objective, device_context)
        distributed.run_on_main_process(lambda: write_recipe(directory, objective.recipe))
        classifier.training_images = self.data.describe_training_images()
        hashes = ContentHashes(
            classifier.training_images.content_hashes, self.data.held_out_hashes, self.data.val.content_hashes
        )
        distributed.run_on_main_process(lambda: write_content_hashes(directory, hashes))
        try:
            state = TrainingLoop(classifier, objective, self.data, directory, device_context).run()
        except InputError:
            # No checkpoint exists, so reset the manifest: a retry with different settings can reuse the directory.
            if distributed.get_rank() == 0 and not has_checkpoint(directory):
                reset_manifest(directory, self._manifest.command)
            raise

        distributed.run_on_main_process(lambda: classifier.save(directory))
        return self._build_record(objective, state, hashes, device_context)

    def _log_start(self, classifier: Classifier, objective: Objective, device_context: DeviceContext) -> None:
        recipe, images = objective.recipe, self.data.train
        logger.info(
            f"Training {self.run_directory}: recipe {recipe.recipe}, {classifier.name} at "
            f"{classifier.preprocessing.size} px, "
            f"{len(images):,} images of {len(images.class_names)} classes, {recipe.epochs} epochs, "
            f"batch {recipe.batch_size}, lr {recipe.lr:g} ({device_context})"
        )
        if objective.diversity_preset != "none":
            logger.info("Diversity weights: the '%s' row of table A4.", objective.diversity_preset)

    def _build_record(
        self, objective: Objective, state: TrainState, hashes: ContentHashes, device_context: DeviceContext
    ) -> RunRecord:
        assert state.validation is not None
        recipe, data = objective.recipe, self.data
        return RunRecord(
            recipe_name=recipe.recipe,
            seed=recipe.seed,
            recipe=recipe,
            loss_weights=objective.term_weights,
            diversity_preset=objective.diversity_preset,
            device_description=str(device_context),
            step_count=state.step,
            training_seconds=round(state.training_seconds, 3),
            validation=state.validation,
            data=TrainingDataRecord(
                origin=data.train.origin,
                train_fingerprint=data.train.compute_fingerprint(),
                train_image_count=len(data.train),
                val_image_count=len(data.val),
                leaked_val_image_count=int(np.isin(hashes.validated, hashes.trained).sum()),
                skipped_images=(*data.train.skipped_images, *data.val.skipped_images),
                source_fingerprint=data.source_fingerprint,
                group_source=data.train.group_source,
                val_group_count=data.val.group_count or None,
            ),
        )
