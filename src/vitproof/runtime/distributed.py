"""The process group of a torchrun job, and its collectives. Without torchrun, the world size is 1."""

import atexit
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vitproof.errors import InputError
from vitproof.runtime.console import silence_logging

# The other ranks wait while rank 0 scans a dataset of ImageNet's size. torchrun detects a dead process at once.
_PROCESS_GROUP_TIMEOUT = timedelta(hours=6)

_owns_process_group = False


def init_distributed() -> None:
    """Initialize the process group under torchrun, and silence logging on all ranks but 0.

    Does nothing if the caller has initialized a process group: each process then runs commands independently.
    """
    global _owns_process_group
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ or dist.is_initialized():
        return
    store, rank, world_size = next(dist.rendezvous("env://", timeout=_PROCESS_GROUP_TIMEOUT))
    store = dist.PrefixStore(_negotiate_store_prefix(store, rank, world_size), store)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=_PROCESS_GROUP_TIMEOUT)
    atexit.register(dist.destroy_process_group)
    _owns_process_group = True
    if rank > 0:
        silence_logging()


def _negotiate_store_prefix(store: dist.Store, rank: int, world_size: int) -> str:
    """Return a new key prefix on which all live processes agree.

    After a restart, torchrun's store still holds the addresses of the exited processes, and nodes count restarts
    differently. Each rank therefore sends a request under a new token, and rank 0 replies until all have confirmed.
    """
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"request/{rank}", token)
        prefix = store.get(f"reply/{token}").decode()
        store.add(f"confirmed/{prefix}", 1)
        return prefix
    while store.add(f"confirmed/{token}", 0) < world_size - 1:
        for other_rank in range(1, world_size):
            store.set(f"reply/{store.get(f'request/{other_rank}').decode()}", token)
        time.sleep(0.05)
    return token


def get_rank() -> int:
    """Return the global rank of this process."""
    return dist.get_rank() if _owns_process_group else 0


def get_world_size() -> int:
    """Return the number of processes."""
    return dist.get_world_size() if _owns_process_group else 1


def get_local_rank_and_size() -> tuple[int, int]:
    """Return the rank of this process on its node, and the number of processes on that node."""
    if not _owns_process_group:
        return 0, 1
    return int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def all_gather_object[T](value: T) -> list[T]:
    """Return the picklable `value` of every process, in rank order."""
    if not _owns_process_group:
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value)
    return values


def run_on_main_process[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0 and return its result on every rank.

    An InputError or OSError that `function` raises is raised on every rank.
    """
    if not _owns_process_group:
        return function()
    result: Any = None
    if get_rank() == 0:
        try:
            result = function()
        except (InputError, OSError) as error:
            result = error
    result = all_gather_object(result)[0]
    if isinstance(result, Exception):
        raise result
    return result


@contextmanager
def main_process_first() -> Iterator[None]:
    """Run the body on rank 0 before the other ranks, so that they read the caches that it wrote."""
    if get_rank() > 0:
        all_gather_object(None)
    try:
        yield
    finally:
        if get_rank() == 0:
            all_gather_object(None)


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Sum `tensor` over all processes in place, and return it."""
    if _owns_process_group:
        dist.all_reduce(tensor)
    return tensor


def broadcast_from_main(tensor: Tensor) -> None:
    """Overwrite `tensor` with its value on rank 0."""
    if _owns_process_group:
        dist.broadcast(tensor, 0)


def all_gather_with_grad(local_rows: Tensor) -> Tensor:
    """Concatenate `local_rows` (B, ...) of every process of the default group into (world_size * B, ...).

    Only the local rows receive a gradient. It is scaled by the world size, so that DDP's average of the gradients
    equals the gradient of a loss over all rows.
    """
    world_size, detached_rows = dist.get_world_size(), local_rows.detach().contiguous()
    rows_by_rank = [torch.empty_like(detached_rows) for _ in range(world_size)]
    dist.all_gather(rows_by_rank, detached_rows)
    rows_by_rank[dist.get_rank()] = detached_rows + world_size * (local_rows - detached_rows)
    return torch.cat(rows_by_rank)
