import torch

from vitproof.augment.mixing import mix_with_reversed_batch, sample_mixing_mask
from vitproof.config.schema import MixingConfig


def test_mixup_and_cutmix_are_equiprobable_and_label_weights_match_pixel_weights():
    images = torch.stack([torch.ones(3, 20, 30), torch.zeros(3, 20, 30)])
    cutmix_count = 0
    for _ in range(200):
        mask = sample_mixing_mask(20, 30, MixingConfig(mixup_alpha=0.8, cutmix_alpha=1.0))
        is_cutmix = set(mask.unique().tolist()) <= {0, 1}
        cutmix_count += is_cutmix
        assert is_cutmix or len(mask.unique()) == 1
        mixed_labels = mix_with_reversed_batch(torch.eye(2), mask.mean())
        torch.testing.assert_close(mix_with_reversed_batch(images, mask).mean(dim=(1, 2, 3)), mixed_labels[:, 0])
    assert 75 < cutmix_count < 125


def test_mixing_is_disabled_by_default():
    assert sample_mixing_mask(8, 8, MixingConfig()) is None


def test_fraction_of_mixed_batches_matches_probability():
    config = MixingConfig(mixup_alpha=1.0, probability=0.25)
    mixed_count = sum(sample_mixing_mask(8, 8, config) is not None for _ in range(200))
    assert 30 < mixed_count < 70
