"""Isolation of a command from the caller's global random number generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the state of torch's global generators, on the CPU and on every accelerator, on leaving the context."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device_indices = range(torch.accelerator.device_count() if accelerator else 0)
    with torch.random.fork_rng(device_indices, device_type=accelerator.type if accelerator else "cuda"):
        yield
