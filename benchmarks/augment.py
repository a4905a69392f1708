"""Single-core throughput of vitproof's batched RandAugment and AugMix, against torchvision's per-image transforms.

    OMP_NUM_THREADS=1 python benchmarks/augment.py

Both use the same operations and nearest-neighbor interpolation. Input conversion is not timed. The speedup is relative
to the faster of torchvision's PIL and tensor backends.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import ClassVar

import torch
import torchvision
from torch import Tensor
from torchvision.transforms import v2

from vitproof.augment import augmix, randaugment

IMAGENET_C_OPERATIONS = {"Brightness", "Color", "Contrast", "Sharpness"}


class FilteredRandAugment(v2.RandAugment):
    """RandAugment without the operations that overlap ImageNet-C."""

    _AUGMENTATION_SPACE: ClassVar = {
        name: magnitudes
        for name, magnitudes in v2.RandAugment._AUGMENTATION_SPACE.items()
        if name not in IMAGENET_C_OPERATIONS
    }


# (vitproof transform, torchvision transform) by policy name.
POLICIES = {
    "RandAugment": (randaugment, FilteredRandAugment(interpolation=v2.InterpolationMode.NEAREST)),
    "AugMix": (augmix, v2.AugMix(all_ops=False, interpolation=v2.InterpolationMode.NEAREST)),
}


def generate_images(image_count: int, size: int) -> Tensor:
    """Return smooth uint8 images with weak noise: histogram speed depends on the correlation of adjacent pixels."""
    background = torch.nn.functional.interpolate(torch.rand(image_count, 3, 12, 12), size=size, mode="bilinear")
    return (230 * background + 15 * torch.rand_like(background)).byte()


def measure_duration(function: Callable[[], object], is_on_cpu: bool) -> float:
    """Return the CPU seconds of `function` if `is_on_cpu`, and otherwise its synchronized wall-clock seconds."""
    get_time = time.process_time if is_on_cpu else time.perf_counter
    start_time = get_time()
    function()
    if not is_on_cpu:
        torch.accelerator.synchronize()
    return get_time() - start_time


def measure_throughputs(
    vitproof_transform: Callable, torchvision_transform: Callable, images: Tensor, repeat_count: int, device: str
) -> dict[str, list[float]]:
    """Return the images per second of each repeat. Workloads are interleaved, so system load affects them equally."""
    pil_images = [v2.functional.to_pil_image(image) for image in images]
    device_images = images.to(device)
    workloads = {
        "vitproof": lambda: vitproof_transform(device_images),
        "PIL": lambda: [torchvision_transform(image) for image in pil_images],
        "tensor": lambda: [torchvision_transform(image) for image in images],
    }
    for workload in workloads.values():
        workload()  # Warm-up.
    throughputs = {name: [] for name in workloads}
    for _ in range(repeat_count):
        for name, workload in workloads.items():
            duration = measure_duration(workload, is_on_cpu=device == "cpu" or name != "vitproof")
            throughputs[name].append(len(images) / duration)
    return throughputs


def format_quartiles(values: list[float]) -> str:
    lower_quartile, median, upper_quartile = statistics.quantiles(values, n=4)
    return f"{median:.0f} ({lower_quartile:.0f}-{upper_quartile:.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[96, 128, 224])
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--device", default="cpu", help="device for vitproof; torchvision always runs on the CPU")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    print(f"torch {torch.__version__}, torchvision {torchvision.__version__}, batch size {arguments.batch_size}")
    print(f"Images per second on one core: median (quartiles) of {arguments.repeats} repeats")
    format_row = "{:<12}{:>5}{:>23}{:>23}{:>23}{:>9}".format
    print(format_row("policy", "px", "vitproof", "torchvision, PIL", "torchvision, tensor", "speedup"))
    for policy_name, transforms in POLICIES.items():
        for size in arguments.sizes:
            images = generate_images(arguments.batch_size, size)
            throughputs = measure_throughputs(*transforms, images, arguments.repeats, arguments.device)
            medians = {name: statistics.median(values) for name, values in throughputs.items()}
            speedup = medians["vitproof"] / max(medians["PIL"], medians["tensor"])
            print(format_row(policy_name, size, *map(format_quartiles, throughputs.values()), f"{speedup:.2f}x"))


if __name__ == "__main__":
    main()
