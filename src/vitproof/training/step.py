"""One optimizer step, and the state that it changes."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vitproof.artifacts.checkpoint import StepState
from vitproof.artifacts.training_log import GRADIENT_NORM_KEY, LOSS_KEY
from vitproof.augment.pipeline import AugmentationPipeline
from vitproof.models.classifier import Classifier
from vitproof.objective import Objective
from vitproof.runtime import distributed
from vitproof.runtime.device import DeviceContext, to_device
from vitproof.seeding import create_generator, derive_seed
from vitproof.training.optimizer import create_optimizer, set_learning_rate
from vitproof.training.weight_averaging import ExponentialMovingAverage, WeightInterpolation


class TrainStep:
    """The forward pass, backward pass and update of `objective`, on batches that `pipeline` prepares.

    `objective` wraps the model of `classifier`, and is moved to the device of `device_context`.
    """

    def __init__(
        self,
        classifier: Classifier,
        objective: Objective,
        pipeline: AugmentationPipeline,
        device_context: DeviceContext,
    ) -> None:
        self.recipe = recipe = objective.recipe
        self.model, self.pipeline, self.device_context = classifier.model, pipeline, device_context
        self.objective = objective.to(device_context.device)
        if recipe.compile:
            objective.backbone.compile_blocks()
        objective.gather_across_processes = distributed.get_world_size() > 1
        self.ddp_objective = DistributedDataParallel(objective) if objective.gather_across_processes else None
        self.optimizer = create_optimizer(objective, classifier, recipe.optimizer)
        self.scaler = torch.amp.GradScaler(device_context.device.type, enabled=device_context.precision == "fp16")
        self.ema = ExponentialMovingAverage(self.model, recipe.ema_decay) if recipe.ema_decay else None
        self.interpolation = WeightInterpolation(classifier, recipe.interpolate) if recipe.interpolate else None

    def __call__(
        self, step: int, images: Tensor, labels: Tensor, learning_rate: float, progress: float = 1.0
    ) -> dict[str, float]:
        """Run optimizer step `step` on uint8 `images` (B, C, H, W) and `labels` (B,), and return the scalar metrics.

        Skip the update if a loss term or the gradient norm is NaN or infinite. `progress` is the completed fraction
        of training.
        """
        self.objective.train()
        running_statistics = [
            (buffer, buffer.clone()) for name, buffer in self.objective.named_buffers() if "running_" in name
        ]
        metrics = self._accumulate_gradients(step, images, labels, progress)
        self.scaler.unscale_(self.optimizer)
        max_norm = self.recipe.optimizer.clip_norm or math.inf
        metrics[GRADIENT_NORM_KEY] = nn.utils.clip_grad_norm_(self.objective.parameters(), max_norm)
        means = distributed.all_reduce_sum(torch.stack(list(metrics.values()))) / distributed.get_world_size()
        scalars = dict(zip(metrics, means.tolist(), strict=True))

        if all(map(math.isfinite, scalars.values())):
            set_learning_rate(self.optimizer, learning_rate)
            self.optimizer.step()
            if self.ema is not None:
                self.ema.update(self.model, step)
        else:
            for buffer, previous_value in running_statistics:  # A NaN in BatchNorm's statistics would persist.
                buffer.copy_(previous_value)
        self.scaler.update()
        self.optimizer.zero_grad()
        return scalars

    def get_eval_model(self) -> nn.Module:
        """Return the model to validate and save. It is always the same module, updated to the current step."""
        model = self.model if self.ema is None else self.ema.model
        return model if self.interpolation is None else self.interpolation.interpolate(model)

    def state_dict(self) -> StepState:
        """Return the state of the model, patch head, moving average, optimizer and gradient scaler."""
        optimizer_state = {
            index: {name: tensor for name, tensor in parameter_state.items() if tensor is not None}
            for index, parameter_state in self.optimizer.state_dict()["state"].items()
        }
        return StepState(
            model=self.model.state_dict(),
            patch_head=self._patch_head.state_dict() if self._patch_head else {},
            ema_model=self.ema.model.state_dict() if self.ema else {},
            optimizer=optimizer_state,
            scaler=self.scaler.state_dict(),
        )

    def load_state_dict(self, state: StepState) -> None:
        """Restore the `state` that `state_dict` returned."""
        self.model.load_state_dict(state.model)
        if self._patch_head:
            self._patch_head.load_state_dict(state.patch_head)
        if self.ema:
            self.ema.model.load_state_dict(state.ema_model)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state.optimizer})
        self.scaler.load_state_dict(state.scaler)

    @property
    def _patch_head(self) -> nn.Module | None:
        return self.objective.token_mixing.patch_head if self.objective.token_mixing else None

    def _accumulate_gradients(self, step: int, images: Tensor, labels: Tensor, progress: float) -> dict[str, Tensor]:
        """Backpropagate each batch of the step, and return the mean of each metric over the batches."""
        recipe, device, rank = self.recipe, self.device_context.device, distributed.get_rank()
        # Dropout and stochastic depth can sample only from the global generator.
        torch.manual_seed(derive_seed(recipe.seed, "model", step, rank))
        generator = create_generator(recipe.seed, "batch", step, rank)
        batch_count = recipe.optimizer.accumulate
        batches = zip(images.chunk(batch_count), labels.chunk(batch_count), strict=True)
        metrics: dict[str, Any] = {}
        for batch_index, (batch_images, batch_labels) in enumerate(batches):
            inputs, targets = self.pipeline(to_device(batch_images, device), to_device(batch_labels, device), generator)
            is_last_batch = batch_index == batch_count - 1
            with self.ddp_objective.no_sync() if self.ddp_objective and not is_last_batch else nullcontext():
                with self.device_context.autocast():
                    output = (self.ddp_objective or self.objective)(inputs, targets, generator, progress)
                self.scaler.scale(output.loss / batch_count).backward()
            for name, value in {LOSS_KEY: output.loss, **output.terms, **output.statistics}.items():
                metrics[name] = metrics.get(name, 0) + value.detach() / batch_count
        return metrics
