import pytest
import torch

from vitproof import InputError
from vitproof.config.schema import RuntimeConfig
from vitproof.runtime.device import DeviceContext


@pytest.fixture
def simulate_gpus(monkeypatch):
    def patch_cuda(capabilities, architectures):
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)

    return patch_cuda


@pytest.mark.parametrize(
    ("capabilities", "architectures", "expected"),
    [
        ([(6, 1)], ["sm_75", "sm_80", "compute_120"], "cpu"),
        ([(7, 0)], ["sm_75", "sm_80"], "cpu"),
        ([(8, 9)], ["sm_75", "sm_86"], "cuda"),
        ([(12, 0)], ["sm_90a"], "cpu"),
        ([(12, 1)], ["sm_90", "compute_100"], "cuda"),
        ([(6, 1), (8, 0)], ["sm_80"], "cuda:1"),
        ([(9, 4)], ["gfx942"], "cuda"),
    ],
)
def test_auto_selects_only_a_gpu_that_torch_has_kernels_for(capabilities, architectures, expected, simulate_gpus):
    simulate_gpus(capabilities, architectures)
    assert str(DeviceContext.from_config(RuntimeConfig(precision="fp32")).device) == expected


def test_unsupported_gpu_is_rejected_with_the_supported_architectures(simulate_gpus):
    simulate_gpus([(6, 1)], ["sm_75", "sm_80"])
    with pytest.raises(InputError, match="only the GPU architectures sm_75, sm_80"):
        DeviceContext.from_config(RuntimeConfig(device="cuda"))
