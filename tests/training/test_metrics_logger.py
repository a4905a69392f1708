import pytest
from training_samples import read_log_entries

import vitproof


def test_tensorboard_scalars_match_training_log(tmp_path, image_directory, fast_train_settings):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = vitproof.train(image_directory, tmp_path, tensorboard=True, **fast_train_settings)
    actual = [event.value for event in EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")]
    expected = [entry["loss"] for entry in read_log_entries(run, "loss")]
    assert actual == pytest.approx(expected)
