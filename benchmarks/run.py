"""Benchmark vitproof against its baselines, interleaved and at equal precision: python benchmarks/run.py [PART ...]"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import commands
import steps
import timm
import torch
from harness import BenchmarkContext

from vitproof.config.schema import RuntimeConfig
from vitproof.runtime.device import DeviceContext


def run_single_threaded_script(
    script_name: str, context: BenchmarkContext, _arguments: argparse.Namespace, _temporary_directory: Path
) -> None:
    """Run `script_name` in a subprocess, because the thread limits must be set before its imports."""
    print(flush=True)
    command = [sys.executable, Path(__file__).with_name(script_name), "--device", context.device]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}, check=True)


BENCHMARKS = {
    "steps": steps.benchmark_steps,
    "augment": partial(run_single_threaded_script, "augment.py"),
    "corruptions": partial(run_single_threaded_script, "corruptions.py"),
    "train": commands.benchmark_train,
    "audit": commands.benchmark_audit,
    "sweep": commands.benchmark_sweep,
    "startup": commands.benchmark_startup,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--model", default="deit_small_patch16_224", help="timm model name for steps and train")
    parser.add_argument("--batch-size", type=int, help="batch size for steps (default: 16 on a CPU, else 128)")
    parser.add_argument("--rounds", type=int, help="rounds for steps (default: 5 on a CPU, else 3)")
    parser.add_argument(
        "--command-rounds", type=int, help="rounds for train, audit and sweep (default: 3 on a CPU, else 1)"
    )
    parser.add_argument(
        "--compiled", action=argparse.BooleanOptionalAction, default=True, help="include torch.compile in steps"
    )
    arguments = parser.parse_args()
    if unknown_parts := set(arguments.parts) - set(BENCHMARKS):
        parser.error(f"unknown part: {', '.join(unknown_parts)}")

    device_context = DeviceContext.from_config(RuntimeConfig(device=arguments.device, precision=arguments.precision))
    context = BenchmarkContext(device_context.device.type, device_context.precision)
    arguments.rounds = arguments.rounds or (5 if context.device == "cpu" else 3)
    arguments.command_rounds = arguments.command_rounds or (3 if context.device == "cpu" else 1)
    hardware = torch.cuda.get_device_name() if context.device == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"{device_context} ({hardware}), torch {torch.__version__}, timm {timm.__version__}")
    print("Images per second: median (minimum to maximum over rounds), then peak memory excluding imports.")
    for part in arguments.parts or BENCHMARKS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            os.environ["XDG_CACHE_HOME"] = str(Path(temporary_directory, "cache"))
            BENCHMARKS[part](context, arguments, Path(temporary_directory))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
