import math

import timm
import torch
from samples import create_tiny_model
from torch.nn import functional as F
from training_samples import create_batch, create_train_step


def test_non_finite_gradient_skips_update():
    train_step = create_train_step()
    train_step.model.head.bias.register_hook(lambda gradient: gradient * math.inf)
    metrics = train_step(0, *create_batch(), learning_rate=0.1)
    assert not math.isfinite(metrics["gradient_norm"])
    torch.testing.assert_close(train_step.model.state_dict(), create_tiny_model("plain").state_dict())


def test_skipped_step_keeps_batch_norm_statistics_finite():
    train_step = create_train_step(timm.create_model("test_resnet", num_classes=5))
    train_step.model.conv1.register_forward_hook(lambda _module, _inputs, output: output * math.inf)
    metrics = train_step(0, *create_batch(), learning_rate=0.1)
    assert not math.isfinite(metrics["loss"])
    assert all(buffer.isfinite().all() for buffer in train_step.model.buffers())


def test_gradient_accumulation_matches_clipped_sgd_step_on_full_batch():
    images, labels = create_batch()
    optimizer_settings = {"name": "sgd", "accumulate": 4, "clip_norm": 0.5, "layer_decay": 0.5, "head_lr_scale": 3}
    train_step = create_train_step(optimizer=optimizer_settings)
    train_step(0, images, labels, learning_rate=0.1)

    reference_model = create_tiny_model("plain")
    F.cross_entropy(reference_model(images / 127.5 - 1), labels).backward()
    assert torch.nn.utils.clip_grad_norm_(reference_model.parameters(), 0.5) > 0.5
    lr_scales = {"head.weight": 3, "norm.weight": 1 / 2, "blocks.1.mlp.fc1.weight": 1 / 4, "pos_embed": 1 / 16}
    for name, lr_scale in lr_scales.items():
        initial_parameter = reference_model.get_parameter(name)
        expected = initial_parameter - 0.1 * lr_scale * initial_parameter.grad
        torch.testing.assert_close(train_step.model.get_parameter(name), expected)
