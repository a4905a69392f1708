"""Single-core time per image of the 19 corruptions, against imagecorruptions-imaug.

OMP_NUM_THREADS=1 python benchmarks/corruptions.py
"""

import argparse
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from vitproof.corruptions import NAMES, SEVERITIES, corrupt

BASELINE_IMAGE_COUNT = 8

# Maps a corruption name to milliseconds per image, averaged over the severities.
Timer = Callable[[str], float]
# Milliseconds per image in each round, by corruption name and then by library name.
Durations = dict[str, dict[str, list[float]]]


def load_images(directory: Path | None, image_count: int, size: int) -> np.ndarray:
    """Return uint8 (image_count, size, size, 3) images from `directory`, or smooth random images if it is None."""
    if directory is None:
        noise = np.random.default_rng(0).integers(0, 256, (image_count, size // 8, size // 8, 3), dtype=np.uint8)
        images = [Image.fromarray(array) for array in noise]
    else:
        paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
        if not paths:
            sys.exit(f"--images={directory} contains no JPEG or PNG files.")
        images = [Image.open(path).convert("RGB") for path in paths[:image_count]]
    return np.stack([np.asarray(image.resize((size, size))) for image in images])


def measure_milliseconds_per_image(
    apply_corruption: Callable[[int], object], image_count: int, get_time: Callable[[], float]
) -> float:
    start_time = get_time()
    for severity in SEVERITIES:
        apply_corruption(severity)
    return 1000 * (get_time() - start_time) / (image_count * len(SEVERITIES))


def get_synchronized_time() -> float:
    torch.accelerator.synchronize()
    return time.perf_counter()


def create_vitproof_timer(images: np.ndarray, device: str) -> Timer:
    batch = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous().to(device)
    get_time = time.process_time if device == "cpu" else get_synchronized_time
    return lambda name: measure_milliseconds_per_image(
        lambda severity: corrupt(batch, name, severity), len(batch), get_time
    )


def create_imagecorruptions_timer(images: np.ndarray) -> Timer:
    import imagecorruptions

    return lambda name: measure_milliseconds_per_image(
        lambda severity: [imagecorruptions.corrupt(image, severity, name) for image in images],
        len(images),
        time.process_time,
    )


def measure_durations(timers: dict[str, Timer], round_count: int) -> Durations:
    """Run `timers` interleaved for every corruption, and add the mean over corruptions under the key "mean"."""
    durations = {name: {library: [] for library in timers} for name in NAMES}
    for name in NAMES:
        for timer in timers.values():
            timer(name)  # Warm-up: lookup tables, frost textures and numba kernels are built once per process.
        for _ in range(round_count):
            for library, timer in timers.items():
                durations[name][library].append(timer(name))
    durations["mean"] = {
        library: np.mean([durations[name][library] for name in NAMES], axis=0).tolist() for library in timers
    }
    return durations


def print_table(durations: Durations) -> None:
    print("Milliseconds per image: median (minimum to maximum over rounds)")
    for name, durations_by_library in durations.items():
        medians = {library: statistics.median(values) for library, values in durations_by_library.items()}
        columns = [
            f"{library} {medians[library]:6.2f} " + f"({min(values):.2f} to {max(values):.2f})".ljust(18)
            for library, values in durations_by_library.items()
        ]
        if "imagecorruptions" in medians:
            columns.append(f"{medians['imagecorruptions'] / medians['vitproof']:5.1f}x")
        print(f"{name:18}", *columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=Path, help="image directory (default: smooth random images)")
    parser.add_argument("--count", type=int, help="batch size for vitproof (default: 8 on a CPU, else 128)")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu", help="device for vitproof; imagecorruptions always runs on the CPU")
    arguments = parser.parse_args()

    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    image_count = arguments.count or (8 if arguments.device == "cpu" else 128)
    images = load_images(arguments.images, image_count, arguments.size)
    timers = {"vitproof": create_vitproof_timer(images, arguments.device)}
    if importlib.util.find_spec("imagecorruptions"):
        timers["imagecorruptions"] = create_imagecorruptions_timer(images[:BASELINE_IMAGE_COUNT])
    print_table(measure_durations(timers, arguments.rounds))


if __name__ == "__main__":
    main()
