"""The batched, distributed inference loop that validation, the linear probe, audits and prediction all use."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from vitproof.data.batch_cache import DecodedImageCache
from vitproof.data.image_set import ImageSet
from vitproof.data.loading import EvalBatchDataset, load_eval_batches, split_into_batches
from vitproof.inference.model import InferenceModel
from vitproof.preprocessing import Preprocessing
from vitproof.runtime import distributed
from vitproof.runtime.console import show_progress

type BatchFunction = Callable[[np.ndarray, Tensor], Mapping[str, np.ndarray]]
"""Maps the indices (B,) and uint8 images (B, C, H, W) of a batch to named arrays of shape (B, ...)."""


def run_inference(
    batches: Iterable[tuple[np.ndarray, Tensor]],
    compute_outputs: BatchFunction,
    row_count: int,
    description: str | None = None,
    is_sharded: bool = True,
) -> dict[str, np.ndarray]:
    """Apply `compute_outputs` to each of `batches`, and assemble each named output into a (row_count, ...) array.

    Args:
        batches: Pairs of row indices (B,) and images. Each row is in exactly one batch of one process.
        compute_outputs: The computation on one batch.
        row_count: Number of rows over all processes.
        description: Text of the progress bar. None hides it.
        is_sharded: Whether every process makes this call with its own batches. All then get the complete outputs.
    """
    world_size = distributed.get_world_size() if is_sharded else 1
    outputs: dict[str, np.ndarray] = {}
    is_local_row = np.zeros(row_count, bool)

    def store_outputs(rows: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            if name not in outputs:
                outputs[name] = np.zeros((row_count, *array.shape[1:]), array.dtype)
            outputs[name][rows] = array

    with show_progress(description, row_count) as advance:
        for rows, images in batches:
            store_outputs(rows, compute_outputs(rows, images))
            is_local_row[rows] = True
            advance(len(rows) * world_size)
    if world_size > 1:
        local_outputs = {name: array[is_local_row] for name, array in outputs.items()}
        for row_mask, arrays in distributed.all_gather_object((is_local_row, local_outputs)):
            store_outputs(row_mask, arrays)
    return outputs


class DatasetEvaluator:
    """Batched, distributed inference over an ImageSet.

    Args:
        images: The dataset.
        model: The model, which determines the device and the batch size.
        transforms: The transforms that `evaluate` may request; by default, only the model's preprocessing.
        cache: Keeps the transformed images between calls of `evaluate`.
        is_sharded: Whether the processes divide the images among them. All must then make the same calls.
    """

    def __init__(
        self,
        images: ImageSet,
        model: InferenceModel,
        transforms: Sequence[Preprocessing] = (),
        *,
        cache: DecodedImageCache | None = None,
        is_sharded: bool = True,
    ) -> None:
        self.images, self.model = images, model
        self._transforms = list(dict.fromkeys(transforms or [model.preprocessing]))
        self._cache, self._is_sharded = cache, is_sharded

    def evaluate(
        self,
        compute_outputs: BatchFunction,
        description: str | None = None,
        *,
        indices: np.ndarray | None = None,
        transform: Preprocessing | None = None,
        max_batch_size: int | None = None,
    ) -> dict[str, np.ndarray]:
        """Return the outputs of `compute_outputs`, with one row per selected image.

        Args:
            compute_outputs: Receives the dataset indices of a batch, and its uint8 images on the device.
            description: Text of the progress bar. None hides it.
            indices: The images to evaluate, in the order of the output rows; by default, all.
            transform: One of `transforms`; by default, the first.
            max_batch_size: Splits the model's batches further, for a computation that needs more memory per image.
        """
        selected_indices = np.arange(len(self.images)) if indices is None else indices
        return run_inference(
            self._iterate_batches(selected_indices, transform, max_batch_size or self.model.batch_size),
            lambda rows, images: compute_outputs(selected_indices[rows], images),
            len(selected_indices),
            description,
            self._is_sharded,
        )

    def _iterate_batches(
        self, indices: np.ndarray, transform: Preprocessing | None, max_batch_size: int
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        # An image belongs to the same rank in every selection, so that it is in that rank's cache.
        rank, world_size = (distributed.get_rank(), distributed.get_world_size()) if self._is_sharded else (0, 1)
        row_batches = split_into_batches(np.flatnonzero(indices % world_size == rank), self.model.batch_size)
        dataset = EvalBatchDataset(self.images, [indices[rows] for rows in row_batches], self._transforms)
        transform_index = self._transforms.index(transform) if transform else 0
        image_batches = load_eval_batches(dataset, self.model.device_context, transform_index, self._cache)
        for rows, images in zip(row_batches, image_batches, strict=True):
            yield from zip(split_into_batches(rows, max_batch_size), images.split(max_batch_size), strict=True)
