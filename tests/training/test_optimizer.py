from types import SimpleNamespace

import pytest
import torch
from torchvision.models import VisionTransformer

from vitproof import Objective
from vitproof.config.schema import OptimizerConfig
from vitproof.training.optimizer import compute_learning_rate, create_optimizer


def test_learning_rate_matches_linear_warmup_then_torch_cosine_schedule():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=16)
    expected = [0.5, 1.0, 1.5, 2.0]
    for _ in range(16):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    actual = [
        compute_learning_rate(step, total_steps=20, peak_learning_rate=2.0, warmup_fraction=0.2) for step in range(20)
    ]
    assert actual == pytest.approx(expected)


def test_layer_decay_applies_to_a_transformer_from_outside_timm():
    model = VisionTransformer(32, 8, num_layers=2, num_heads=2, hidden_dim=16, mlp_dim=32)
    config = OptimizerConfig(weight_decay=0.1, layer_decay=0.5, head_lr_scale=10)
    optimizer = create_optimizer(Objective(model, "plain"), SimpleNamespace(model=model), config)
    settings = {
        parameter: (group["lr_scale"], group["weight_decay"])
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    first_block, last_block = model.encoder.layers
    assert len(settings) == len(list(model.parameters()))
    assert settings[model.conv_proj.weight] == (0.25, 0.1)
    assert settings[first_block.ln_1.weight] == (0.5, 0)
    assert settings[last_block.self_attention.in_proj_weight] == (1, 0.1)
    assert settings[model.heads.head.weight] == (10, 0.1)
