"""Averages of weights: over the steps of a run, and between its initial and trained model."""

import copy

import torch
from timm.utils import ModelEmaV3
from torch import nn

from vitproof.models.classifier import Classifier
from vitproof.models.head import get_head_tensors


class ExponentialMovingAverage:
    """A moving average of the weights of `model`, whose decay warms up to `max_decay`."""

    def __init__(self, model: nn.Module, max_decay: float) -> None:
        self.max_decay = max_decay
        self._ema = ModelEmaV3(model, max_decay)
        self.model: nn.Module = self._ema.module

    def update(self, model: nn.Module, step: int) -> None:
        """Move the average towards the weights of `model` after optimizer step `step`."""
        # Without the warmup, the average of a short run would consist mostly of the initial weights.
        self._ema.decay = min(self.max_decay, (1 + step) / (10 + step))
        self._ema.update(model)


class WeightInterpolation:
    """Linear interpolation between trained weights and those of `initial_classifier` (Wortsman et al., 2022).

    The initial weights have the coefficient `initial_weight`. A new head is not interpolated.
    """

    def __init__(self, initial_classifier: Classifier, initial_weight: float) -> None:
        self.initial_weight = initial_weight
        self.model = copy.deepcopy(initial_classifier.model)
        new_tensors = get_head_tensors(initial_classifier) if initial_classifier.has_new_head else []
        self.initial_state = {
            name: tensor.detach().clone()
            for name, tensor in initial_classifier.model.state_dict(keep_vars=True).items()
            if tensor.is_floating_point() and not any(tensor is new_tensor for new_tensor in new_tensors)
        }

    @torch.no_grad()
    def interpolate(self, trained_model: nn.Module) -> nn.Module:
        """Load the interpolation with `trained_model` into `self.model`, and return that."""
        state = trained_model.state_dict()
        for name, initial_tensor in self.initial_state.items():
            state[name] = state[name].lerp(initial_tensor, self.initial_weight)
        self.model.load_state_dict(state)
        return self.model
