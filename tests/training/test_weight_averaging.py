import pytest
import torch
from training_samples import create_batch, create_train_step, load_weights

import vitproof


def test_exponential_moving_average_matches_formula_with_decay_warmup():
    train_step = create_train_step(ema_decay=0.2)
    head_weight = train_step.model.head.weight
    expected = head_weight.detach().clone()
    for step, decay in enumerate([1 / 10, 2 / 11, 0.2, 0.2]):
        train_step(step, *create_batch(), learning_rate=0.01)
        expected = decay * expected + (1 - decay) * head_weight.detach()
    torch.testing.assert_close(train_step.get_eval_model().head.weight, expected)


@pytest.mark.parametrize("head", ["new", "auto"])
def test_interpolation_applies_to_all_weights_except_new_head(
    tmp_path, image_directory, fast_train_settings, trained_run, head
):
    settings = fast_train_settings | {
        "model": trained_run,
        "epochs": 2,
        "head": head,
        "ema_decay": 0.5,
        "device": "cpu",
    }
    trained_weights = load_weights(vitproof.train(image_directory, tmp_path / "trained", interpolate=0, **settings))
    actual = load_weights(vitproof.train(image_directory, tmp_path / "interpolated", interpolate=0.25, **settings))
    for name, initial_tensor in load_weights(trained_run).items():
        coefficient = 0 if head == "new" and name.startswith("head.") else 0.25
        expected = (1 - coefficient) * trained_weights[name] + coefficient * initial_tensor
        torch.testing.assert_close(actual[name], expected)
