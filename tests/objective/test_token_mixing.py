import pytest
import torch
from samples import create_tiny_model
from torch.nn import functional as F

from vitproof import InputError, Objective


def test_token_mixing_rejects_soft_labels(images, labels):
    with pytest.raises(InputError, match="soft labels"):
        Objective(create_tiny_model("plain"), "diverse")(images, F.one_hot(labels).float())


@pytest.mark.parametrize("progress", [0.0, 1.0])
def test_fused_optimizer_with_patch_head_is_accepted(images, labels, progress):
    objective = Objective(create_tiny_model("plain"), "diverse", ramp=0.5)
    optimizer = torch.optim.SGD(objective.parameters(), 0.01, fused=True)
    initial_weight = objective.token_mixing.patch_head.weight.clone()
    for _ in range(7):
        objective(images, labels, progress=progress).loss.backward()
        optimizer.step()
    assert torch.equal(objective.token_mixing.patch_head.weight, initial_weight) == (progress == 0)


@pytest.mark.parametrize(("optimizer_type", "fused"), [(torch.optim.SGD, False), (torch.optim.AdamW, True)])
def test_optimizer_without_patch_head_is_detected(images, labels, optimizer_type, fused):
    model = create_tiny_model("plain")
    objective, optimizer = Objective(model, "diverse"), optimizer_type(model.parameters(), 0.01, fused=fused)
    with pytest.raises(InputError, match=r"objective\.parameters"):
        for _ in range(10):
            objective(images, labels).loss.backward()
            optimizer.step()
