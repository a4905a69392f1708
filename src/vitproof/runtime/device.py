"""Selection of the device, the precision and the number of data loader workers."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from vitproof.config.schema import RuntimeConfig
from vitproof.errors import InputError
from vitproof.runtime import distributed
from vitproof.runtime.allocator import retain_freed_memory

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MAX_DEFAULT_WORKERS = 12


@dataclass(frozen=True)
class DeviceContext:
    """The device, precision ("fp32", "bf16" or "fp16") and data loader worker count of this process."""

    device: torch.device
    precision: str
    worker_count: int

    @classmethod
    def from_config(cls, config: RuntimeConfig) -> Self:
        """Resolve the automatic values of `config`. Under torchrun, bind this process to the GPU of its local rank.

        Raises:
            InputError: If `config.device` is unavailable, or if local processes would share a GPU.
        """
        device = _resolve_device(config.device)
        precision = _get_native_precision(device) if config.precision == "auto" else config.precision
        local_rank, local_world_size = distributed.get_local_rank_and_size()
        if device.type == "cuda" and local_world_size > 1:
            if device.index is not None or local_world_size > torch.cuda.device_count():
                raise InputError(
                    f"local_world_size={local_world_size} requires --device cuda and one GPU per process, but "
                    f"device={device} and the GPU count is {torch.cuda.device_count()}."
                )
            device = torch.device("cuda", local_rank)
            torch.cuda.set_device(device)
        worker_count = _get_default_worker_count(device, local_world_size) if config.workers is None else config.workers
        return cls(device, precision, worker_count)

    @property
    def dtype(self) -> torch.dtype:
        """The autocast dtype of `precision`."""
        return _DTYPES[self.precision]

    def autocast(self) -> torch.autocast:
        """Return the autocast context of `precision`, which is disabled for fp32."""
        if self.precision == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.dtype)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Enclose a long computation on the device, with the CPU allocator tuned for it.

        Raises:
            InputError: If the device runs out of memory within the context.
        """
        try:
            with retain_freed_memory() if self.device.type == "cpu" else nullcontext():
                yield
        except torch.OutOfMemoryError:
            raise InputError(
                f"{self.device} ran out of memory. Lower --batch-size (--optimizer.accumulate keeps the step size), "
                "--primitives.repeat, --negative.fraction or --image-size, or add --gradient-checkpointing."
            ) from None

    def __str__(self) -> str:
        world_size = distributed.get_world_size()
        return f"{self.device}, {self.precision}" + (f", {world_size} processes" if world_size > 1 else "")


def to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Move `tensor` to `device`, and cast it to `dtype` if given.

    The copy is non-blocking only on CUDA: on MPS, a non-blocking copy can read its source after it has been freed.
    """
    return tensor.to(device, dtype, non_blocking=device.type == "cuda")


def _resolve_device(name: str) -> torch.device:
    available_names = ["cpu"]
    if torch.backends.mps.is_available():
        available_names.insert(0, "mps")
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() and name != "cpu" else 0
    supported_indices = [index for index in range(gpu_count) if _has_kernels_for_gpu(index)]
    available_names[:0] = [f"cuda:{index}" for index in supported_indices]
    if gpu_count and torch.cuda.current_device() in supported_indices:
        available_names.insert(0, "cuda")
    if name != "auto" and name not in available_names:
        hint = ""
        if len(supported_indices) < gpu_count:
            hint = f" The installed torch supports only the GPU architectures {', '.join(torch.cuda.get_arch_list())}."
        raise InputError(f"Device '{name}' is not available.{hint} Use auto or one of: {', '.join(available_names)}.")
    return torch.device(available_names[0] if name == "auto" else name)


def _has_kernels_for_gpu(index: int) -> bool:
    """Return whether torch has a binary for the GPU's major version, or PTX that its driver can compile."""
    capability = torch.cuda.get_device_capability(index)
    matches = [re.match(r"(sm|compute)_(\d+)(\d)", name) for name in torch.cuda.get_arch_list()]
    targets = [(match[1], (int(match[2]), int(match[3]))) for match in matches if match]
    # A ROCm build lists no such targets.
    return not targets or any(
        version <= capability and (kind == "compute" or version[0] == capability[0]) for kind, version in targets
    )


def _get_native_precision(device: torch.device) -> str:
    # Emulated bfloat16 is several times slower than float32.
    if device.type == "cuda":
        major_version, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major_version >= 8 else "fp16" if major_version == 7 else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def _get_default_worker_count(device: torch.device, local_world_size: int) -> int:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores_per_process = max(core_count // local_world_size, 1)
    # On a CPU, the model needs most of the cores.
    return cores_per_process // 8 if device.type == "cpu" else min(cores_per_process - 1, _MAX_DEFAULT_WORKERS)
