"""Startup time and memory on a dataset with ImageNet's image count, in each storage format.

python benchmarks/scale.py [--images 1300000] [--formats directories csv parquet tar] [--temporary-directory DIR]

The images are distinct 8 px JPEG files, so this measures indexing rather than disk bandwidth. Each startup runs in a
new process. Requires Linux.
"""

import argparse
import io
import json
import multiprocessing
import os
import re
import tarfile
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

CLASS_NAMES = [f"n{index:08}" for index in range(1000)]
SHARD_SIZE = 5000
WORKER_READ_COUNT = 20_000


def generate_samples(indices: range) -> Iterator[tuple[str, int, bytes]]:
    """Yield a file stem of ImageNet's length, a label, and a JPEG file made distinct by trailing bytes."""
    Image.new("L", (8, 8), 128).save(buffer := io.BytesIO(), "JPEG", optimize=True)
    for index in indices:
        label = index % len(CLASS_NAMES)
        yield f"{CLASS_NAMES[label]}_{index:07}", label, buffer.getvalue() + index.to_bytes(4, "little")


def iterate_shards(image_count: int) -> Iterator[tuple[str, range]]:
    """Yield the file stem and the sample indices of each shard."""
    for start_index in range(0, image_count, SHARD_SIZE):
        yield f"train-{start_index:08}", range(start_index, min(start_index + SHARD_SIZE, image_count))


def write_class_directories(root: Path, image_count: int) -> Path:
    directory = root / "images"
    if not directory.exists():
        for label, class_name in enumerate(CLASS_NAMES):
            (class_directory := directory / class_name).mkdir(parents=True)
            for stem, _, image in generate_samples(range(label, image_count, len(CLASS_NAMES))):
                (class_directory / f"{stem}.JPEG").write_bytes(image)
    return directory


def write_csv(root: Path, image_count: int) -> Path:
    path = write_class_directories(root, image_count) / "labels.csv"
    samples = generate_samples(range(image_count))
    lines = (f"{CLASS_NAMES[label]}/{stem}.JPEG,{CLASS_NAMES[label]}\n" for stem, label, _ in samples)
    path.write_text("path,label\n" + "".join(lines))
    return path


def write_parquet(root: Path, image_count: int) -> Path:
    (directory := root / "parquet").mkdir()
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": CLASS_NAMES}}}})}
    for shard_name, indices in iterate_shards(image_count):
        samples = generate_samples(indices)
        records = [{"image": {"bytes": image, "path": stem}, "label": label} for stem, label, image in samples]
        table = pa.Table.from_pylist(records, metadata=metadata)
        pq.write_table(table, directory / f"{shard_name}.parquet", row_group_size=100)
    return directory


def write_tar(root: Path, image_count: int) -> Path:
    (directory := root / "tar").mkdir()
    for shard_name, indices in iterate_shards(image_count):
        with tarfile.open(directory / f"{shard_name}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for stem, label, image in generate_samples(indices):
                for suffix, content in ((".cls", b"%d" % label), (".jpg", image)):
                    member = tarfile.TarInfo(stem + suffix)
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return directory


WRITERS = {"directories": write_class_directories, "csv": write_csv, "parquet": write_parquet, "tar": write_tar}


def read_memory_mb(file_name: str, field: str) -> float:
    """Return `field` of /proc/self/`file_name`, converted from kB to MB."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self", file_name).read_text())[1]) / 1024


def measure_startup(source: Path) -> str:
    """Index, scan and split `source`, read random images in a forked worker, and return the formatted measurements."""
    from vitproof.config.schema import Recipe
    from vitproof.data.training_data import load_training_data

    initial_memory_mb = read_memory_mb("status", "VmRSS")
    wall_start_time, cpu_start_time = time.perf_counter(), time.process_time()
    datasets = load_training_data(source, None, Recipe())
    wall_seconds, cpu_seconds = time.perf_counter() - wall_start_time, time.process_time() - cpu_start_time
    peak_memory_mb = read_memory_mb("status", "VmHWM") - initial_memory_mb

    train_set = datasets.train
    parent_connection, child_connection = multiprocessing.Pipe()
    if os.fork() == 0:
        read_start_time = time.process_time()
        for index in np.random.default_rng(0).integers(len(train_set), size=WORKER_READ_COUNT):
            train_set.get_name(index), train_set.labels[index], train_set.read(int(train_set.rows[index]))
        read_seconds = time.process_time() - read_start_time
        child_connection.send((read_seconds, read_memory_mb("smaps_rollup", "Private_Dirty")))
        os._exit(0)
    read_seconds, worker_memory_mb = parent_connection.recv()
    os.wait()
    return (
        f"{len(train_set) + len(datasets.val):,} images in {wall_seconds:6.1f} s ({cpu_seconds:5.1f} s of CPU time), "
        f"{peak_memory_mb:3.0f} MB peak memory; per worker: {worker_memory_mb:.0f} MB private memory, "
        f"{WORKER_READ_COUNT / read_seconds:,.0f} random reads/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=1_300_000)
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    parser.add_argument("--temporary-directory", help="parent directory of about 9 GB of data, deleted on exit")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.temporary_directory) as temporary_directory:
        for format_name in arguments.formats:
            source = WRITERS[format_name](Path(temporary_directory), arguments.images)
            cache_directory = Path(temporary_directory, f"{format_name}-cache")
            os.environ["XDG_CACHE_HOME"] = str(cache_directory)
            for ordinal in ("first", "second", "third"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                    result = executor.submit(measure_startup, source).result()
                print(f"{format_name:11} {ordinal:6} startup: {result}", flush=True)
            cache_bytes = sum(path.stat().st_size for path in cache_directory.rglob("*") if path.is_file())
            print(f"{format_name:11} cache: {cache_bytes / 2**20:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
