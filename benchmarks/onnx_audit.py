"""A clean audit of an ONNX file against a hand-written ONNX Runtime loop: python benchmarks/onnx_audit.py"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from commands import AUDIT_MODEL, create_command_workload, get_worker_count, print_results
from harness import BenchmarkContext, Workload, measure_workloads
from synthetic_data import write_images, write_model
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from vitproof.models.loading import load_classifier
from vitproof.preprocessing import Preprocessing

BASELINE_BATCH_SIZE = 32


def create_onnx_runtime_workload(
    model_path: Path, data_directory: Path, preprocessing: Preprocessing, worker_count: int
) -> Workload:
    transform = transforms.Compose(
        [
            transforms.Resize(preprocessing.resize_size.height, preprocessing.resampling),
            transforms.CenterCrop(preprocessing.size.height),
            transforms.ToTensor(),
            transforms.Normalize(preprocessing.mean, preprocessing.std),
        ]
    )

    def evaluate_model() -> int:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
        dataset, correct_count = ImageFolder(data_directory, transform), 0
        for images, labels in DataLoader(dataset, BASELINE_BATCH_SIZE, num_workers=worker_count):
            (logits,) = session.run(None, {"pixel_values": images.numpy()})
            correct_count += (logits.argmax(axis=1) == labels.numpy()).sum()
        return len(dataset)

    return evaluate_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image-counts", type=int, nargs="+", default=[100, 10_000])
    parser.add_argument("--image-size", type=int, default=224, help="the model's input size")
    parser.add_argument("--rounds", type=int, help="default: 7 for up to 1,000 images, else 3")
    parser.add_argument("--workers", type=int, help="the baseline's data loader workers (default: as in vitproof)")
    arguments = parser.parse_args()
    context = BenchmarkContext("cpu", "fp32")
    worker_count = get_worker_count(context) if arguments.workers is None else arguments.workers
    print(f"{torch.get_num_threads()} threads, onnxruntime {onnxruntime.__version__}, {worker_count} baseline workers")
    print("Images per second: median (minimum to maximum over rounds), then peak memory excluding imports.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        os.environ["XDG_CACHE_HOME"] = str(root / "cache")
        model_directory = write_model(root / "model", AUDIT_MODEL, arguments.image_size)
        model_path = root / "model.onnx"
        # In this process, the exporter would raise the peak memory that the workers inherit.
        export_arguments = ["export", "--model", model_directory, "--format", "onnx", "--out", model_path]
        subprocess.run([sys.executable, "-m", "vitproof", *export_arguments], check=True)
        preprocessing = load_classifier(model_directory).preprocessing
        for image_count in arguments.image_counts:
            data_directory = write_images(root / f"data-{image_count}", image_count)
            factories = {
                "ONNX Runtime loop": partial(
                    create_onnx_runtime_workload, model_path, data_directory, preprocessing, worker_count
                ),
                "audit": partial(
                    create_command_workload,
                    context,
                    "audit",
                    data_directory,
                    image_count,
                    model=model_path,
                    probes="clean",
                ),
            }
            round_count = arguments.rounds or (7 if image_count <= 1000 else 3)
            measurements = measure_workloads(context, factories, round_count, warm_up=False)
            print_results(
                f"audit --probes clean: {AUDIT_MODEL} as ONNX at {arguments.image_size} px, {image_count:,} JPEG files",
                measurements,
                [("audit", "ONNX Runtime loop")],
            )
            first_speedup = measurements["audit"].throughputs[0] / measurements["ONNX Runtime loop"].throughputs[0]
            print(f"  first round, in which the audit also imports its modules and scans: {first_speedup:.2f}x")


if __name__ == "__main__":
    main()
