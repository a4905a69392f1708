from collections import Counter

import numpy as np
import pytest

from vitproof.data.sampler import StepBatchSampler


@pytest.mark.parametrize(("image_count", "batch_size", "batches_per_step"), [(50, 8, 1), (48, 8, 2), (5, 5, 3)])
def test_each_epoch_covers_all_images_in_new_order_independent_of_earlier_calls(
    image_count, batch_size, batches_per_step
):
    def create_sampler():
        return StepBatchSampler(np.zeros(image_count, int), batch_size, batches_per_step, seed=0, images_per_class=None)

    sampler = create_sampler()
    indices_by_step = [sampler.sample_indices(step) for step in range(2 * sampler.steps_per_epoch)]
    first_epoch_indices, second_epoch_indices = np.split(np.concatenate(indices_by_step), 2)
    assert set(first_epoch_indices) == set(second_epoch_indices) == set(range(image_count))
    assert (first_epoch_indices != second_epoch_indices).any()
    np.testing.assert_array_equal(create_sampler().sample_indices(len(indices_by_step) - 1), indices_by_step[-1])


def test_balanced_batches_sample_classes_uniformly_regardless_of_class_size():
    labels = np.repeat([0, 4, 5, 9], [1000, 20, 3, 1])
    sampler = StepBatchSampler(labels, batch_size=8, batches_per_step=1, seed=0, images_per_class=4)
    label_batches = [labels[sampler.sample_indices(step)] for step in range(400)]
    assert all(sorted(Counter(batch_labels).values()) == [4, 4] for batch_labels in label_batches)
    assert all(650 < sample_count < 950 for sample_count in Counter(np.concatenate(label_batches)).values())


def test_shard_offsets_split_each_batch_equally_between_ranks():
    sampler = StepBatchSampler(np.zeros(20, int), batch_size=4, batches_per_step=2, seed=0, images_per_class=None)
    actual = [sampler.get_shard_offsets(rank, world_size=2).tolist() for rank in range(2)]
    assert actual == [[0, 1, 4, 5], [2, 3, 6, 7]]
