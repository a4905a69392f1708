"""Interleaved throughput measurement, with one process per workload to isolate memory and allocator settings."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from multiprocessing.connection import Connection

import torch

# Runs one round and returns the number of images that it processed.
Workload = Callable[[], int]
# Runs the untimed setup in the worker process, so it must be picklable.
WorkloadFactory = Callable[[], Workload]


@dataclass(frozen=True)
class BenchmarkContext:
    """The device type and precision ("fp32", "bf16" or "fp16") that all workloads of a benchmark use."""

    device: str
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[self.precision]

    def autocast(self) -> torch.autocast:
        is_enabled = self.precision != "fp32"
        return torch.autocast(self.device, self.dtype if is_enabled else None, is_enabled)

    def get_synchronized_time(self) -> float:
        """Return the wall-clock time in seconds, after all queued device operations have finished."""
        if self.device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def get_peak_memory_mb(self) -> float:
        """Return the peak allocated memory on CUDA, and the peak resident set size on other devices."""
        if self.device == "cuda":
            return torch.cuda.max_memory_allocated() / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

    def measure_matmul_gflops(self) -> float:
        """Return the peak GFLOP/s of a large square matrix multiplication in `dtype`."""
        size = 2048 if self.device == "cpu" else 8192
        left, right = torch.randn(2, size, size, device=self.device, dtype=self.dtype)
        durations = []
        for _ in range(20):
            start_time = self.get_synchronized_time()
            left @ right
            durations.append(self.get_synchronized_time() - start_time)
        return 2 * size**3 / min(durations) / 1e9


@dataclass(frozen=True)
class Measurement:
    """The images per second of each round, and the increase in peak memory after the imports."""

    throughputs: list[float]
    peak_memory_mb: float

    @property
    def median_throughput(self) -> float:
        return statistics.median(self.throughputs)

    def __str__(self) -> str:
        return (
            f"{self.median_throughput:8.1f} /s ({min(self.throughputs):.1f} to {max(self.throughputs):.1f}) "
            f"{self.peak_memory_mb:6.0f} MB"
        )


def measure_workloads(
    context: BenchmarkContext, factories: Mapping[str, WorkloadFactory], round_count: int, warm_up: bool = True
) -> dict[str, Measurement]:
    """Time each workload `round_count` times, in round-robin order, and return the measurements by name.

    With `warm_up`, an untimed round precedes every timed one, because a process is slower after it has been idle.
    """
    spawn_context = multiprocessing.get_context("spawn")
    throughputs = {name: [] for name in factories}
    connections, peak_memory_mb = {}, {}
    with ExitStack() as stack:
        for name, factory in factories.items():
            connections[name], child_connection = spawn_context.Pipe()
            process = spawn_context.Process(target=_run_worker, args=(context, factory, warm_up, child_connection))
            process.start()
            child_connection.close()
            stack.callback(process.join)
            stack.callback(connections[name].close)
            connections[name].recv()
        for _ in range(round_count):
            for name, connection in connections.items():
                time.sleep(0.1)  # The previous worker's threads spin-wait briefly before they sleep.
                connection.send("start")
                throughput, peak_memory_mb[name] = connection.recv()
                throughputs[name].append(throughput)
    return {name: Measurement(throughputs[name], peak_memory_mb[name]) for name in factories}


def _run_worker(context: BenchmarkContext, factory: WorkloadFactory, warm_up: bool, connection: Connection) -> None:
    """Time one round for each message on `connection`, until the parent closes it."""
    multiprocessing.set_start_method(None, force=True)  # Restore the platform's default for data loader workers.
    initial_memory_mb = context.get_peak_memory_mb()
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        workload = factory()
        if warm_up:
            workload()
        connection.send("ready")
        with suppress(EOFError):
            while connection.recv():
                if warm_up:
                    workload()
                start_time = context.get_synchronized_time()
                image_count = workload()
                throughput = image_count / (context.get_synchronized_time() - start_time)
                torch.cuda.empty_cache()  # All workers share one GPU's memory.
                connection.send((throughput, context.get_peak_memory_mb() - initial_memory_mb))
