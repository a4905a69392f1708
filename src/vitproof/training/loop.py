"""The training loop: fetch a batch, step, log, validate and checkpoint."""

import dataclasses
import json
import logging
import math
import statistics
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vitproof.artifacts.checkpoint import (
    Checkpoint,
    StateDict,
    TrainState,
    has_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from vitproof.artifacts.training_log import LOSS_KEY, TRAINING_LOG_FILE
from vitproof.augment.pipeline import AugmentationPipeline
from vitproof.data.loading import TrainBatchDataset, load_batches
from vitproof.data.sampler import StepBatchSampler
from vitproof.data.training_data import TrainingData
from vitproof.errors import DivergedError
from vitproof.models.classifier import Classifier
from vitproof.objective import Objective
from vitproof.runtime import distributed
from vitproof.runtime.console import show_progress
from vitproof.runtime.device import DeviceContext
from vitproof.training.linear_probe import fit_linear_probe
from vitproof.training.metrics_logger import MetricsLogger
from vitproof.training.optimizer import compute_learning_rate
from vitproof.training.signals import defer_signals, raise_signal_exception
from vitproof.training.step import TrainStep
from vitproof.training.validation import Validator, get_selection_key

logger = logging.getLogger(__name__)

# Exceeds the 16 halvings that the fp16 loss scale can need at the start of a run.
_MAX_CONSECUTIVE_SKIPPED_STEPS = 20
_CROSS_ENTROPY_KEY = "cross_entropy"
# Relative to the cross-entropy of the first step or of uniform predictions, whichever is larger.
_EXPLOSION_FACTOR = 10
_MAX_CONSECUTIVE_EXPLODED_STEPS = 20
# Relative to the entropy of the labels, which is the lowest cross-entropy of a model that ignores its input.
_RECOVERY_FACTOR = 0.9


class LossMonitor:
    """Detects a cross-entropy that explodes while staying finite. Its state depends only on the recorded steps.

    Args:
        class_weights: The relative frequency of each of the model's classes in the batches, of shape (K,).
    """

    def __init__(self, class_weights: np.ndarray) -> None:
        probabilities = class_weights[class_weights > 0] / class_weights.sum()
        self._label_entropy = float(-(probabilities * np.log(probabilities)).sum())
        self._uniform_loss = math.log(max(len(class_weights), 2))
        self._losses: list[float] = []

    def record_loss(self, loss: float) -> None:
        """Record the cross-entropy of one step, unless it is not finite. Raise DivergedError if it remains exploded."""
        if not math.isfinite(loss):
            return
        self._losses.append(loss)
        if min(self._losses[-_MAX_CONSECUTIVE_EXPLODED_STEPS:]) > self._explosion_threshold:
            raise self._create_error(
                f"stayed above {self._explosion_threshold:.3g} for {_MAX_CONSECUTIVE_EXPLODED_STEPS} steps"
            )

    def check_recovery(self, val_loss: float) -> None:
        """Raise DivergedError if the loss exploded, and neither its last tenth nor `val_loss` is better than chance."""
        if not self._losses or max(self._losses) <= self._explosion_threshold:
            return
        final_loss = statistics.median(self._losses[-math.ceil(len(self._losses) / 10) :])
        if min(final_loss, val_loss) >= _RECOVERY_FACTOR * self._label_entropy:
            raise self._create_error(f"ended at {final_loss:.3g}, where guessing gives {self._label_entropy:.3g}")

    @property
    def _explosion_threshold(self) -> float:
        return _EXPLOSION_FACTOR * max(self._losses[0], self._uniform_loss)

    def _create_error(self, outcome: str) -> DivergedError:
        return DivergedError(
            f"Training diverged: {_CROSS_ENTROPY_KEY} rose from {self._losses[0]:.3g} to {max(self._losses):.5g}, "
            f"and {outcome}. Lower --lr."
        )


class TrainingLoop:
    """Trains `classifier` with `objective`, whose recipe has its defaults resolved, on `data`.

    The log and the checkpoint are written to `run_directory`.
    """

    def __init__(
        self,
        classifier: Classifier,
        objective: Objective,
        data: TrainingData,
        run_directory: Path,
        device_context: DeviceContext,
    ) -> None:
        self.recipe = recipe = objective.recipe
        assert recipe.batch_size and recipe.epochs and recipe.lr is not None
        self.classifier, self.run_directory, self.device_context = classifier, run_directory, device_context
        self.peak_learning_rate = recipe.lr

        labels, preprocessing = data.train.map_labels(classifier.label_map), classifier.preprocessing
        sampler = StepBatchSampler(
            labels, recipe.batch_size, recipe.optimizer.accumulate, recipe.seed, recipe.images_per_class
        )
        shard_offsets = sampler.get_shard_offsets(distributed.get_rank(), distributed.get_world_size())
        self.dataset = TrainBatchDataset(
            data.train, labels, sampler, shard_offsets, preprocessing, recipe.augment, recipe.whole_image
        )
        class_counts = np.bincount(labels, minlength=len(classifier.label_map.names))
        self.loss_monitor = LossMonitor(class_counts.clip(max=1) if recipe.images_per_class else class_counts)
        self.steps_per_epoch = sampler.steps_per_epoch
        scheduled_steps = sampler.steps_per_epoch * recipe.epochs
        self.total_steps = min(scheduled_steps, recipe.max_steps or scheduled_steps)

        self.train_step = TrainStep(classifier, objective, AugmentationPipeline(recipe, preprocessing), device_context)
        eval_classifier = dataclasses.replace(classifier, model=self.train_step.get_eval_model())
        self.validator = Validator(eval_classifier, data.val, device_context)
        self.state = TrainState()
        self.best_model: StateDict = {}

    def run(self) -> TrainState:
        """Train from the checkpoint, if there is one, and load the weights to be saved into the classifier.

        Raises:
            DivergedError: If too many consecutive steps are not finite, or the loss explodes and does not recover.
            KeyboardInterrupt: After saving a checkpoint, if a process receives SIGINT. SIGTERM raises SystemExit.
        """
        if has_checkpoint(self.run_directory):
            self._restore_checkpoint()
        first_step = self.state.step
        with (
            self.device_context.activate(),
            defer_signals() as get_pending_signal,
            closing(MetricsLogger(self.run_directory, self.state, self.recipe.tensorboard)) as metrics_logger,
            show_progress(f"training {self.run_directory.name}", self.total_steps, first_step) as advance,
        ):
            last_checkpoint_time = step_start_time = time.perf_counter()
            if self.recipe.fit_head and self.classifier.has_new_head and first_step == 0:
                fit_linear_probe(self.classifier, self.dataset, self.device_context)
            for images, labels in load_batches(self.dataset, range(first_step, self.total_steps), self.device_context):
                loss = self._run_step(images, labels, step_start_time, metrics_logger)
                advance(1, f"loss {loss:.3f}")
                if self._epoch.is_integer() or self.state.step == self.total_steps:
                    self._run_validation(metrics_logger)

                signal_number = get_pending_signal()
                is_stopping = bool(distributed.all_reduce_sum(torch.tensor(signal_number)))
                if is_stopping or time.perf_counter() - last_checkpoint_time >= self.recipe.checkpoint_seconds:
                    self._save_checkpoint(metrics_logger)
                    last_checkpoint_time = time.perf_counter()
                if is_stopping:
                    signal_number = max(distributed.all_gather_object(signal_number))  # Also waits for rank 0's save.
                    logger.info("Saved at step %d of %d.", self.state.step, self.total_steps)
                    raise_signal_exception(signal_number)
                step_start_time = time.perf_counter()

        assert self.state.validation is not None
        self.loss_monitor.check_recovery(self.state.validation.loss)
        self.classifier.model.load_state_dict(self.best_model or self.train_step.get_eval_model().state_dict())
        return self.state

    @property
    def _epoch(self) -> float:
        return self.state.step / self.steps_per_epoch

    def _run_step(self, images: Tensor, labels: Tensor, start_time: float, metrics_logger: MetricsLogger) -> float:
        """Run and log one optimizer step, timed from `start_time`, and return its loss."""
        state, total_steps = self.state, self.total_steps
        warmup_fraction = self.recipe.optimizer.warmup
        learning_rate = compute_learning_rate(state.step, total_steps, self.peak_learning_rate, warmup_fraction)
        scalars = self.train_step(state.step, images, labels, learning_rate, state.step / total_steps)
        non_finite_terms = [name for name, value in scalars.items() if not math.isfinite(value)]
        self.state = dataclasses.replace(
            state,
            step=state.step + 1,
            training_seconds=state.training_seconds + time.perf_counter() - start_time,
            consecutive_skipped_steps=state.consecutive_skipped_steps + 1 if non_finite_terms else 0,
        )
        metrics_logger.log_step(self.state.step, self._epoch, scalars, learning_rate, bool(non_finite_terms))
        self._check_divergence(non_finite_terms)
        self.loss_monitor.record_loss(scalars[_CROSS_ENTROPY_KEY])
        return scalars[LOSS_KEY]

    def _check_divergence(self, non_finite_terms: list[str]) -> None:
        skipped_steps = self.state.consecutive_skipped_steps
        if skipped_steps >= min(_MAX_CONSECUTIVE_SKIPPED_STEPS, self.total_steps):
            non_finite_term = next((name for name in non_finite_terms if name != LOSS_KEY), LOSS_KEY)
            raise DivergedError(
                f"Training diverged: {non_finite_term} was not finite in the {skipped_steps} steps up to "
                f"{self.state.step}. Lower --lr or that term's weight, or use --precision fp32."
            )

    def _run_validation(self, metrics_logger: MetricsLogger) -> None:
        """Validate the current weights, and select them for saving according to `recipe.keep`."""
        eval_model = self.train_step.get_eval_model()  # Also updates the model that the validator holds.
        scores = self.validator.compute_scores(self._epoch)
        metrics_logger.log_validation(self.state.step, scores)
        total_epochs = self.total_steps / self.steps_per_epoch
        logger.info(f"epoch {scores.epoch:.3g} of {total_epochs:.3g}: validation top-1 {scores.top1:.1%}")
        if self.recipe.keep == "best":
            if self.state.validation and get_selection_key(scores) <= get_selection_key(self.state.validation):
                return
            self.best_model = {name: tensor.cpu().clone() for name, tensor in eval_model.state_dict().items()}
        self.state = dataclasses.replace(self.state, validation=scores)

    def _save_checkpoint(self, metrics_logger: MetricsLogger) -> None:
        if distributed.get_rank() == 0:
            state = dataclasses.replace(self.state, log_size_bytes=metrics_logger.flush())
            save_checkpoint(self.run_directory, Checkpoint(state, self.train_step.state_dict(), self.best_model))

    def _restore_checkpoint(self) -> None:
        checkpoint = load_checkpoint(self.run_directory)
        self.train_step.load_state_dict(checkpoint.step_state)
        self.state, self.best_model = checkpoint.train_state, checkpoint.best_model
        logger.info("Resuming at step %d of %d.", self.state.step, self.total_steps)
        for loss in distributed.run_on_main_process(self._read_logged_losses):
            self.loss_monitor.record_loss(loss)

    def _read_logged_losses(self) -> list[float]:
        """Return the finite cross-entropies up to the checkpoint, or up to the first damaged line of the log."""
        losses = []
        with suppress(FileNotFoundError, ValueError), (self.run_directory / TRAINING_LOG_FILE).open("rb") as file:
            for entry in map(json.loads, file.read(self.state.log_size_bytes).splitlines()):
                if entry.get(_CROSS_ENTROPY_KEY) is not None:
                    losses.append(entry[_CROSS_ENTROPY_KEY])
        return losses
