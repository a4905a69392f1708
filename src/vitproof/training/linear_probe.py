"""Fitting of a new head on frozen features, before fine-tuning (Kumar et al., 2022)."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vitproof.data.loading import TrainBatchDataset, load_batches
from vitproof.inference.evaluator import run_inference
from vitproof.inference.torch_model import TorchModel
from vitproof.models.classifier import Classifier
from vitproof.models.head import set_head_weights
from vitproof.runtime import distributed
from vitproof.runtime.device import DeviceContext

_MIN_IMAGE_COUNT = 3000
_MIN_IMAGES_PER_CLASS = 10
_L2_PENALTY = 0.1


def fit_linear_probe(classifier: Classifier, dataset: TrainBatchDataset, device_context: DeviceContext) -> None:
    """Set the head of `classifier` to a logistic regression on the pre-logits of the first steps of `dataset`."""
    sampler, class_count = dataset.sampler, len(classifier.label_map.names)
    image_count = min(max(_MIN_IMAGE_COUNT, _MIN_IMAGES_PER_CLASS * class_count), len(dataset.images))
    steps = range(math.ceil(image_count / sampler.images_per_step))
    world_size = distributed.get_world_size()
    # The feature rows are ordered by rank, then by step, then by batch.
    image_indices = np.concatenate(
        [
            sampler.sample_indices(step)[sampler.get_shard_offsets(rank, world_size)]
            for rank in range(world_size)
            for step in steps
        ]
    )
    rows = np.arange(len(image_indices)).reshape(world_size, len(steps), sampler.batches_per_step, -1)
    model = TorchModel(classifier, device_context)
    classifier.model.train()  # BatchNorm must use batch statistics, as it will in training.

    def iterate_batches() -> Iterator[tuple[np.ndarray, Tensor]]:
        for step, (images, _) in enumerate(load_batches(dataset, steps, device_context)):
            yield from zip(rows[distributed.get_rank(), step], images.chunk(sampler.batches_per_step), strict=True)

    def compute_features(_rows: np.ndarray, images: Tensor) -> dict[str, np.ndarray]:
        return {"features": model.compute_features(images).numpy()}

    features = torch.from_numpy(run_inference(iterate_batches(), compute_features, rows.size)["features"])
    labels = torch.from_numpy(dataset.labels[image_indices])
    weight, bias = distributed.run_on_main_process(lambda: fit_logistic_regression(features, labels, class_count))
    set_head_weights(classifier, weight, bias)


def fit_logistic_regression(features: Tensor, labels: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Return the weight (class_count, D) and bias (class_count,) that map `features` (N, D) to `labels` (N,).

    The L2 penalty applies to standardized features, so the fit does not depend on their scale.
    """
    mean = features.mean(dim=0)
    scale = (features - mean).square().mean().sqrt() + 1e-8
    standardized_features = (features - mean) / scale
    weight = torch.zeros(class_count, features.shape[1], requires_grad=True)
    bias = torch.zeros(class_count, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=40, history_size=10, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        penalty = _L2_PENALTY * (features.shape[1] * weight.square().sum() + bias.square().sum())
        loss = F.cross_entropy(F.linear(standardized_features, weight, bias), labels) + penalty / len(features)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    unscaled_weight = weight.detach() / scale
    return unscaled_weight, bias.detach() - unscaled_weight @ mean
