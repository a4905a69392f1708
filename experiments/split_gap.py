"""Compare validation top-1 with top-1 on an independent test set, over several split seeds.

python experiments/split_gap.py TRAIN TEST --out DIR [--anonymize] [--set image_size=64 ...]
"""

import argparse
import contextlib
import io
import random
import statistics
from pathlib import Path

import vitproof
from vitproof.data.sources import open_source


def write_anonymized_copy(source: str, output_directory: Path) -> Path:
    """Copy the images of `source` into class directories, under shuffled numbers and without any column."""
    splits = open_source(source)
    images = (splits.get("train") or splits["all"])()
    for number, index in enumerate(random.Random(0).sample(range(len(images)), len(images))):
        path = output_directory / images.class_names[images.labels[index]] / str(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(Path(images.get_name(index)).suffix).write_bytes(images.reader(int(images.rows[index])))
    return output_directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--anonymize", action="store_true", help="leave only the pixels to find groups from")
    parser.add_argument("--split-seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="training settings")
    arguments = parser.parse_args()
    settings = dict(entry.split("=", 1) for entry in arguments.set)
    data = write_anonymized_copy(arguments.train, arguments.out / "data") if arguments.anonymize else arguments.train

    rows = []
    for split_seed in arguments.split_seeds:
        directory = arguments.out / f"split-{split_seed}"
        audit_settings = {"probes": ["clean"], "group": settings.get("group", "auto")}
        with contextlib.redirect_stdout(io.StringIO()):
            run = vitproof.train(data, directory / "run", split_seed=split_seed, **settings)
            val, test = (
                vitproof.audit(source, directory / name, model=run, **audit_settings).metrics["clean/top1"]
                for name, source in (("val", data), ("test", arguments.test))
            )
        rows.append((val["value"], test["value"], val["low"] <= test["value"] <= val["high"]))
        print(
            f"split_seed {split_seed}: validation {val['value']:.1%} ({val['low']:.1%} to {val['high']:.1%}, "
            f"{val['n']} images), test {test['value']:.1%} ({test['n']} images)",
            flush=True,
        )
    val_scores, test_scores, is_covered = zip(*rows, strict=True)
    print(
        f"mean: validation {statistics.mean(val_scores):.1%}, test {statistics.mean(test_scores):.1%}; "
        f"{sum(is_covered)} of {len(rows)} intervals cover the test score"
    )


if __name__ == "__main__":
    main()
