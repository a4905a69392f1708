"""Time and memory of finding groups of related images: python benchmarks/grouping.py [--images 1000 10000 100000]

The images are 256 px random textures in series of 5 shifted frames. The time covers all that grouping adds to a run:
downscaling each decoded image, computing its descriptor, and assigning groups. Each size runs in a new process.

The last line compares decoding and grouping 1,000 JPEG files with a default `train`.
"""

import argparse
import contextlib
import dataclasses
import io
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from synthetic_data import CLASS_NAMES, generate_jpeg, write_model

import vitproof
from vitproof.config.schema import DEFAULT_MODEL
from vitproof.data.grouping import assign_groups
from vitproof.data.image_set import ImageSet
from vitproof.data.scanning import filter_readable_images
from vitproof.data.similarity.descriptors import compute_descriptors, downscale_image
from vitproof.data.sources import open_source

CLASS_COUNT = 10
SERIES_LENGTH = 5
IMAGE_SIZE = 256
MAX_SHIFT = 32
PHOTO_COUNT = 1000


def measure_grouping(image_count: int) -> str:
    """Describe and group `image_count` generated images, and return the formatted measurements."""
    rng, descriptors, seconds = np.random.default_rng(0), [], 0.0
    content_hashes = rng.integers(0, 2**63, image_count).astype(np.uint64)
    for series_hashes in content_hashes.reshape(-1, SERIES_LENGTH):
        scene = Image.fromarray(rng.integers(0, 256, (9, 9, 3), np.uint8)).resize((IMAGE_SIZE + MAX_SHIFT,) * 2)
        offsets = rng.integers(0, MAX_SHIFT, (SERIES_LENGTH, 2)).tolist()
        frames = [scene.crop((left, top, left + IMAGE_SIZE, top + IMAGE_SIZE)) for left, top in offsets]
        start_time = time.perf_counter()
        downscaled_frames = np.stack([downscale_image(frame) for frame in frames])
        descriptors.append(compute_descriptors(downscaled_frames, series_hashes, [None] * SERIES_LENGTH))
        seconds += time.perf_counter() - start_time
    labels = [str(index // SERIES_LENGTH % CLASS_COUNT) for index in range(image_count)]
    images = ImageSet.from_label_names("generated", bytes, map(str, range(image_count)), labels)
    images = dataclasses.replace(images, content_hashes=content_hashes, descriptors=np.concatenate(descriptors))
    start_time = time.perf_counter()
    group_count = assign_groups(images, "auto").group_count
    grouping_seconds = time.perf_counter() - start_time
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        f"{image_count:>9,} images: {seconds:6.1f} s for descriptors, {grouping_seconds:6.1f} s for {group_count:,} "
        f"groups, peak memory {peak_megabytes:,.0f} MB"
    )


def measure_training_share(directory: Path, max_steps: int | None) -> str:
    """Time the scan and the grouping of generated photos, then `train` on them, which finds the scan cached."""
    os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
    for index in range(PHOTO_COUNT):
        path = directory / "data" / CLASS_NAMES[index % len(CLASS_NAMES)] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(generate_jpeg(index, (500, 375)))
    model = write_model(directory / "model", DEFAULT_MODEL)
    start_time = time.perf_counter()
    assign_groups(filter_readable_images(open_source(directory / "data")["all"]()), "auto")
    grouping_seconds = time.perf_counter() - start_time
    start_time = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        run = vitproof.train(directory / "data", directory / "run", model=model, group="none", max_steps=max_steps)
    training_seconds = time.perf_counter() - start_time
    return (
        f"{PHOTO_COUNT:,} photos: {grouping_seconds:.1f} s to decode and group, which is "
        f"{grouping_seconds / training_seconds:.1%} of {training_seconds:.0f} s for {run.summary['steps']} steps"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="*", default=[1000, 10_000, 100_000], help="multiples of 5")
    parser.add_argument("--max-steps", type=int, help="shorten `train`, which makes the share an upper bound")
    arguments = parser.parse_args()
    for image_count in arguments.images:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            print(executor.submit(measure_grouping, image_count).result(), flush=True)
    with tempfile.TemporaryDirectory() as directory:
        print(measure_training_share(Path(directory), arguments.max_steps))


if __name__ == "__main__":
    main()
