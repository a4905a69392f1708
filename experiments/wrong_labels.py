"""Make a tenth of the labels wrong, and count them among the images that `check` suspects most.

python experiments/wrong_labels.py DIRECTORY [--seeds 0 1 2]
"""

import argparse
import contextlib
import io
import random
import shutil
import tempfile
from pathlib import Path

import vitproof


def measure_detection(source: Path, directory: Path, seed: int) -> str:
    rng, paths = random.Random(seed), sorted(source.glob("*/*"))
    class_names = sorted({path.parent.name for path in paths})
    wrong_indices = set(rng.sample(range(len(paths)), len(paths) // 10))
    for index, path in enumerate(paths):
        other_names = [name for name in class_names if name != path.parent.name]
        class_directory = directory / "data" / (rng.choice(other_names) if index in wrong_indices else path.parent.name)
        class_directory.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, class_directory / f"{index}{path.suffix}")
    with contextlib.redirect_stdout(io.StringIO()):
        suspects = vitproof.check(directory / "data", out=directory / "check").suspect_labels
    is_wrong = [int(Path(suspect.name).stem) in wrong_indices for suspect in suspects]
    return (
        f"seed {seed}: {sum(is_wrong[: len(wrong_indices)])} of the {len(wrong_indices)} most suspect labels are "
        f"wrong, and {sum(is_wrong)} of all {len(suspects)} listed"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a directory of class directories")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as directory:
            print(measure_detection(arguments.source, Path(directory), seed), flush=True)


if __name__ == "__main__":
    main()
