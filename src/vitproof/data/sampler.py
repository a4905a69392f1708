"""The image indices of each training step. They depend only on the seed and the step, so no state is saved."""

import math

import numpy as np

from vitproof.seeding import derive_seed


class StepBatchSampler:
    """Maps an optimizer step to the indices of its images.

    Args:
        labels: The class index of each image, of shape (N,).
        batch_size: Images per batch, summed over all processes.
        batches_per_step: Batches whose gradients one step accumulates.
        seed: Seed of the order.
        images_per_class: If given, each batch consists of groups of this many images from uniformly sampled classes.
    """

    def __init__(
        self, labels: np.ndarray, batch_size: int, batches_per_step: int, seed: int, images_per_class: int | None
    ) -> None:
        self.image_count, self.seed = len(labels), seed
        self.batch_size, self.batches_per_step, self.images_per_class = batch_size, batches_per_step, images_per_class
        self.images_per_step = batch_size * batches_per_step
        self.steps_per_epoch = math.ceil(self.image_count / self.images_per_step)
        class_boundaries = np.unique(labels, return_counts=True)[1].cumsum()[:-1]
        self._indices_by_class = np.split(np.argsort(labels, kind="stable"), class_boundaries)
        self._permutation_epoch, self._permutation = -1, np.empty(0, np.int64)

    def sample_indices(self, step: int) -> np.ndarray:
        """Return the (images_per_step,) image indices of `step`, for all processes."""
        if self.images_per_class:
            return np.concatenate(
                [
                    self._sample_balanced_batch(step, batch_index, self.images_per_class)
                    for batch_index in range(self.batches_per_step)
                ]
            )
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        if epoch != self._permutation_epoch:
            rng = np.random.default_rng(derive_seed(self.seed, "order", epoch))
            self._permutation_epoch, self._permutation = epoch, rng.permutation(self.image_count)
        start = step_in_epoch * self.images_per_step
        # The last step of an epoch wraps around, so no image is dropped and every step has the same shape.
        return self._permutation.take(np.arange(start, start + self.images_per_step), mode="wrap")

    def get_shard_offsets(self, rank: int, world_size: int) -> np.ndarray:
        """Return the offsets within a step of the images that process `rank` loads: an equal slice of each batch."""
        return np.arange(self.images_per_step).reshape(self.batches_per_step, world_size, -1)[:, rank].flatten()

    def _sample_balanced_batch(self, step: int, batch_index: int, images_per_class: int) -> np.ndarray:
        rng = np.random.default_rng(derive_seed(self.seed, "balanced", step, batch_index))
        group_count = math.ceil(self.batch_size / images_per_class)
        groups = []
        for class_index in np.resize(rng.permutation(len(self._indices_by_class)), group_count):
            indices = self._indices_by_class[class_index]
            groups.append(rng.choice(indices, images_per_class, replace=len(indices) < images_per_class))
        return np.concatenate(groups)[: self.batch_size]
