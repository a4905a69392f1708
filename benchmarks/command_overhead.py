"""Duration of each command across models, image sizes, data sources and precisions.

    python benchmarks/command_overhead.py [--large-dataset-size 100000]

The "forward" column is the fraction of the audit's duration that its forward passes take without data loading.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from synthetic_data import write_images, write_model

import vitproof
from vitproof.config.schema import RuntimeConfig
from vitproof.inference.torch_model import TorchModel
from vitproof.models.loading import load_classifier
from vitproof.runtime.device import DeviceContext

VIT_TINY = "vit_tiny_patch16_224"
SMALL_DATASET_SIZE = 100


class BenchmarkCase(NamedTuple):
    title: str
    model_name: str
    image_size: int
    source: Path
    image_count: int = SMALL_DATASET_SIZE
    precision: str = "auto"


def write_csv(image_directory: Path) -> Path:
    csv_path = image_directory.with_suffix(".csv")
    lines = (f"{path},{path.parent.name}\n" for path in sorted(image_directory.glob("*/*.jpg")))
    csv_path.write_text("path,label\n" + "".join(lines))
    return csv_path


def write_parquet(image_directory: Path) -> Path:
    parquet_path = image_directory.with_suffix(".parquet")
    paths = sorted(image_directory.glob("*/*.jpg"))
    columns = {"image": [path.read_bytes() for path in paths], "label": [path.parent.name for path in paths]}
    pq.write_table(pa.table(columns), parquet_path, row_group_size=100)
    return parquet_path


def measure_duration(function: Callable, *args: Any, **kwargs: Any) -> float:
    """Return the wall-clock seconds of `function(*args, **kwargs)`, and discard its console output."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        start_time = time.perf_counter()
        function(*args, **kwargs)
        return time.perf_counter() - start_time


def measure_forward_throughput(model_directory: Path, precision: str) -> float:
    """Return the images per second of inference on a preallocated uint8 batch."""
    classifier = load_classifier(model_directory)
    device_context = DeviceContext.from_config(RuntimeConfig(precision=precision))
    model = TorchModel(classifier, device_context)
    model.cast_weights()
    images_uint8 = torch.zeros(model.batch_size, *classifier.preprocessing.input_shape, dtype=torch.uint8)
    with device_context.activate():
        return len(images_uint8) / min(measure_duration(model.compute_logits, images_uint8) for _ in range(2))


def create_cases(root: Path, large_dataset_size: int) -> list[BenchmarkCase]:
    small_dataset = write_images(root / "small-dataset", SMALL_DATASET_SIZE)
    high_resolution_dataset = write_images(root / "high-resolution-dataset", SMALL_DATASET_SIZE, (4000, 3000))
    large_dataset = write_images(root / "large-dataset", large_dataset_size, (32, 32))
    return [
        BenchmarkCase("ViT-Ti, 224 px", VIT_TINY, 224, small_dataset),
        BenchmarkCase("ViT-Ti, 224 px, float32", VIT_TINY, 224, small_dataset, precision="fp32"),
        BenchmarkCase("ViT-Ti, 384 px", VIT_TINY, 384, small_dataset),
        BenchmarkCase("ViT-B, 224 px", "vit_base_patch16_224", 224, small_dataset),
        BenchmarkCase("Swin-T, 224 px", "swin_tiny_patch4_window7_224", 224, small_dataset),
        BenchmarkCase("ResNet-50, 224 px", "resnet50", 224, small_dataset),
        BenchmarkCase("ViT-Ti, 224 px, 12 megapixels", VIT_TINY, 224, high_resolution_dataset),
        BenchmarkCase("ViT-Ti, 32 px, directories", VIT_TINY, 32, large_dataset, large_dataset_size),
        BenchmarkCase("ViT-Ti, 32 px, CSV", VIT_TINY, 32, write_csv(large_dataset), large_dataset_size),
        BenchmarkCase("ViT-Ti, 32 px, Parquet", VIT_TINY, 32, write_parquet(large_dataset), large_dataset_size),
    ]


def benchmark_python_api(case: BenchmarkCase, output_directory: Path) -> None:
    """Print one table row for `case`, and leave its model, audit and run in `output_directory`."""
    model_directory = write_model(output_directory / "model", case.model_name, case.image_size)
    run_directory = output_directory / "run"
    settings = {"model": model_directory, "precision": case.precision}
    check_seconds = measure_duration(vitproof.check, case.source)
    audit_seconds = measure_duration(
        vitproof.audit, case.source, output_directory / "audit", probes="clean", **settings
    )
    forward_fraction = case.image_count / measure_forward_throughput(model_directory, case.precision) / audit_seconds
    predict_column = "-"
    if case.source.is_dir():
        predict_column = f"{measure_duration(vitproof.predict, case.source, **settings):.1f}"
    train_seconds = measure_duration(
        vitproof.train,
        case.source,
        run_directory,
        augment={"policy": "augmix"},
        negative={"loss": "uniform", "fraction": 0.25},
        epochs=1,
        batch_size=16 if case.image_count == SMALL_DATASET_SIZE else None,
        max_steps=100,
        **settings,
    )
    export_seconds = measure_duration(vitproof.export, run_directory, output_directory / "exported", format="timm")
    print(
        f"{case.title:32}{case.image_count:8}{check_seconds:8.1f}{audit_seconds:8.1f}{forward_fraction:9.0%}"
        f"{predict_column:>9}{train_seconds:8.1f}{export_seconds:8.1f}",
        flush=True,
    )


def benchmark_cli(case: BenchmarkCase, case_directory: Path, output_directory: Path) -> None:
    """Time each command in a subprocess, with the model and audit that `case_directory` contains."""
    print(f"\nCommand line, including imports: {case.title}, {case.image_count} images")
    model_directory, audit_directory = case_directory / "model", output_directory / "audit"
    for command_arguments in (
        ["check", case.source],
        ["predict", "--model", model_directory, case.source],
        ["audit", "--model", model_directory, "--data", case.source, "--out", audit_directory],
        ["train", "--model", model_directory, "--data", case.source, "--epochs", 1, "--out", output_directory / "run"],
        ["compare", case_directory / "audit", audit_directory, "--out", output_directory / "comparison"],
        ["corrupt", case.source, "--limit", 10, "--out", output_directory / "corrupted"],
        ["export", "--model", model_directory, "--format", "onnx", "--out", output_directory / "model.onnx"],
    ):
        command = [sys.executable, "-m", "vitproof", *map(str, command_arguments)]
        duration = measure_duration(subprocess.run, command, capture_output=True, check=True)
        print(f"  {command_arguments[0]:10}{duration:6.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--large-dataset-size", type=int, default=100_000, help="image count of the 32 px cases")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        os.environ["XDG_CACHE_HOME"] = str(root / "cache")
        cases = create_cases(root, arguments.large_dataset_size)
        print(
            f"{'seconds':32}{'images':>8}{'check':>8}{'audit':>8}{'forward':>9}{'predict':>9}{'train':>8}{'export':>8}"
        )
        for index, case in enumerate(cases):
            benchmark_python_api(case, root / f"case-{index}")
        benchmark_cli(cases[0], root / "case-0", root)


if __name__ == "__main__":
    main()
