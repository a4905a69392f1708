"""End-to-end throughput of the commands on JPEG files, against equivalent loops with timm and imagecorruptions."""

import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from harness import BenchmarkContext, Measurement, Workload, measure_workloads
from safetensors.torch import save_file
from steps import LEARNING_RATE, create_vitproof_step_workload
from synthetic_data import write_images, write_model
from torch import Tensor, nn
from torchvision import transforms

import vitproof
from vitproof.config.schema import RuntimeConfig
from vitproof.corruptions import NAMES, SEVERITIES
from vitproof.runtime.device import DeviceContext

EPOCH_COUNT = 2
AUDIT_MODEL = "vit_tiny_patch16_224"
CONDITION_COUNT = len(NAMES) * len(SEVERITIES)
STARTUP_ROUND_COUNT = 7

Batches = Iterable[tuple[Tensor, Tensor]]


def get_worker_count(context: BenchmarkContext) -> int:
    """Return vitproof's default number of data loader workers, which the baselines also use."""
    return DeviceContext.from_config(RuntimeConfig(device=context.device)).worker_count


def load_timm_model(context: BenchmarkContext, model_directory: Path) -> nn.Module:
    return timm.create_model(f"local-dir:{model_directory}", pretrained=True).to(context.device)


def create_timm_loader(
    context: BenchmarkContext, model: nn.Module, data_directory: Path, batch_size: int, is_training: bool
) -> Batches:
    worker_count = get_worker_count(context)
    return timm.data.create_loader(
        timm.data.ImageDataset(str(data_directory)),
        **timm.data.resolve_model_data_config(model),
        batch_size=batch_size,
        is_training=is_training,
        color_jitter=0,
        scale=(0.5, 1.0),
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
        use_prefetcher=context.device == "cuda",
        device=torch.device(context.device),
    )


def count_correct_predictions(context: BenchmarkContext, model: nn.Module, batches: Batches) -> int:
    model.eval()
    with torch.inference_mode(), context.autocast():
        correct_counts = (
            (model(images.to(context.device)).argmax(1) == labels.to(context.device)).sum()
            for images, labels in batches
        )
        return int(sum(correct_counts))


def create_timm_training_workload(
    context: BenchmarkContext, model_directory: Path, data_directory: Path, batch_size: int, image_count: int
) -> Workload:
    def train_model() -> int:
        model = load_timm_model(context, model_directory)
        train_loader = create_timm_loader(context, model, data_directory / "train", batch_size, is_training=True)
        val_loader = create_timm_loader(context, model, data_directory / "val", batch_size, is_training=False)
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
        for _ in range(EPOCH_COUNT):
            model.train()
            for images, labels in train_loader:
                with context.autocast():
                    loss = nn.functional.cross_entropy(model(images.to(context.device)), labels.to(context.device))
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            count_correct_predictions(context, model, val_loader)
        save_file(model.state_dict(), data_directory.parent / "trained.safetensors")
        return EPOCH_COUNT * image_count

    return train_model


def create_timm_evaluation_workload(
    context: BenchmarkContext, model_directory: Path, data_directory: Path, batch_size: int, image_count: int
) -> Workload:
    def evaluate_model() -> int:
        model = load_timm_model(context, model_directory)
        loader = create_timm_loader(context, model, data_directory, batch_size, is_training=False)
        count_correct_predictions(context, model, loader)
        return image_count

    return evaluate_model


class CorruptionSweepDataset(timm.data.ImageDataset):
    """Decodes each image once, and returns it under every corruption and severity of imagecorruptions."""

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        from imagecorruptions import corrupt, get_corruption_names

        image, label = super().__getitem__(index)
        corrupted_images = [
            corrupt(np.asarray(image), severity, name)
            for name in get_corruption_names("all")
            for severity in SEVERITIES
        ]
        return torch.from_numpy(np.stack(corrupted_images)).permute(0, 3, 1, 2), torch.full((CONDITION_COUNT,), label)


def create_timm_sweep_workload(
    context: BenchmarkContext, model_directory: Path, data_directory: Path, image_count: int
) -> Workload:
    transform = transforms.Compose([transforms.Resize(248), transforms.CenterCrop(224)])
    dataset = CorruptionSweepDataset(str(data_directory), transform=transform)
    dataset[0]  # Trigger numba's compilation of glass_blur outside the timed region.

    def evaluate_corruptions() -> int:
        model = load_timm_model(context, model_directory)
        loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=get_worker_count(context))
        batch_size = len(NAMES) if context.device == "cpu" else CONDITION_COUNT
        batches = (
            (batch_images.to(context.device) / 127.5 - 1, batch_labels)
            for images, labels in loader
            for batch_images, batch_labels in zip(images.split(batch_size), labels.split(batch_size), strict=True)
        )
        count_correct_predictions(context, model, batches)
        return image_count

    return evaluate_corruptions


def create_command_workload(
    context: BenchmarkContext, command_name: str, data_directory: Path, image_count: int, **settings: Any
) -> Workload:
    command = getattr(vitproof, command_name)

    def run_command() -> int:
        with tempfile.TemporaryDirectory() as output_directory:
            command(data_directory, output_directory, device=context.device, precision=context.precision, **settings)
        return image_count

    return run_command


def print_results(title: str, measurements: Mapping[str, Measurement], comparisons: Iterable[tuple[str, str]]) -> None:
    """Print `measurements`, then the speedup of each (candidate, baseline) pair in `comparisons`."""
    print(f"\n{title}")
    for name, measurement in measurements.items():
        print(f"  {name:29}{measurement}")
    for candidate, baseline in comparisons:
        speedup = measurements[candidate].median_throughput / measurements[baseline].median_throughput
        print(f"  {candidate} against {baseline}: {speedup:.2f}x")


def benchmark_train(context: BenchmarkContext, arguments: Namespace, temporary_directory: Path) -> None:
    image_count, batch_size = (320, 16) if context.device == "cpu" else (12_800, 128)
    data_directory = temporary_directory / "data"
    model_directory = write_model(temporary_directory / "model", arguments.model)
    write_images(data_directory / "train", image_count)
    write_images(data_directory / "val", image_count // 20)
    settings = {"model": model_directory, "recipe": "plain", "epochs": EPOCH_COUNT, "batch_size": batch_size}
    factories = {
        "timm loader and loop": partial(
            create_timm_training_workload, context, model_directory, data_directory, batch_size, image_count
        ),
        "train": partial(
            create_command_workload, context, "train", data_directory, EPOCH_COUNT * image_count, **settings
        ),
        "steps without data loading": partial(
            create_vitproof_step_workload, context, arguments.model, batch_size, step_count=8, recipe_name="plain"
        ),
    }
    print_results(
        f"train: {arguments.model}, {EPOCH_COUNT} epochs of {image_count} JPEG files, with validation and saving",
        measure_workloads(context, factories, arguments.command_rounds, warm_up=False),
        [("train", "timm loader and loop"), ("train", "steps without data loading")],
    )


def benchmark_audit(context: BenchmarkContext, arguments: Namespace, temporary_directory: Path) -> None:
    image_count, batch_size = (800, 32) if context.device == "cpu" else (12_800, 256)
    data_directory = write_images(temporary_directory / "data", image_count)
    model_directory = write_model(temporary_directory / "model", AUDIT_MODEL)
    factories = {
        "timm loader and loop": partial(
            create_timm_evaluation_workload, context, model_directory, data_directory, batch_size, image_count
        ),
        "audit": partial(
            create_command_workload,
            context,
            "audit",
            data_directory,
            image_count,
            model=model_directory,
            probes="clean",
        ),
    }
    print_results(
        f"audit --probes clean: {AUDIT_MODEL}, {image_count} JPEG files",
        measure_workloads(context, factories, arguments.command_rounds, warm_up=False),
        [("audit", "timm loader and loop")],
    )


def benchmark_sweep(context: BenchmarkContext, arguments: Namespace, temporary_directory: Path) -> None:
    image_count = 48 if context.device == "cpu" else 256
    data_directory = write_images(temporary_directory / "data", image_count)
    model_directory = write_model(temporary_directory / "model", AUDIT_MODEL)
    settings = {"model": model_directory, "probes": "corruption"}
    audit_factory = partial(create_command_workload, context, "audit", data_directory, image_count, **settings)
    factories = {"full sweep": partial(audit_factory, corruption={"sweep": "full"}), "default sweep": audit_factory}
    comparisons = []
    if importlib.util.find_spec("imagecorruptions"):
        comparisons = [(name, "imagecorruptions and timm") for name in factories]
        factories["imagecorruptions and timm"] = partial(
            create_timm_sweep_workload, context, model_directory, data_directory, image_count
        )
    print_results(
        f"audit --probes corruption, including its report: {AUDIT_MODEL}, {image_count} JPEG files",
        measure_workloads(context, factories, arguments.command_rounds, warm_up=False),
        comparisons,
    )


def benchmark_startup(_context: BenchmarkContext, _arguments: Namespace, _temporary_directory: Path) -> None:
    print(f"\nCommand-line latency in seconds: median of {STARTUP_ROUND_COUNT} rounds")
    for command_arguments in (["--help"], ["train", "--epochs", "invalid"]):
        durations = []
        for _ in range(STARTUP_ROUND_COUNT):
            start_time = time.perf_counter()
            subprocess.run([sys.executable, "-m", "vitproof", *command_arguments], capture_output=True)
            durations.append(time.perf_counter() - start_time)
        print(f"  vitproof {' '.join(command_arguments):24}{statistics.median(durations):.2f}")
