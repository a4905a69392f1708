"""Training time of each recipe relative to `plain`: python benchmarks/recipes.py SRC --image-size N"""

import argparse
import statistics
import tempfile
from pathlib import Path

import vitproof


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--image-size", type=int, required=True)
    parser.add_argument("--model", default="vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    parser.add_argument("--recipes", nargs="+", default=["robust"])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    durations = {name: [] for name in ("plain", *arguments.recipes)}
    settings = {"model": arguments.model, "image_size": arguments.image_size, "max_steps": arguments.steps}
    with tempfile.TemporaryDirectory() as temporary_directory:
        # Interleave short runs, so that changes in system load affect all recipes equally.
        for seed in range(arguments.rounds):
            for name, recipe_durations in durations.items():
                run_directory = Path(temporary_directory, f"{name}-{seed}")
                run = vitproof.train(arguments.data, run_directory, recipe=name, seed=seed, **settings)
                recipe_durations.append(run.summary["seconds"])
    for name in arguments.recipes:
        ratios = [duration / baseline for duration, baseline in zip(durations[name], durations["plain"], strict=True)]
        print(f"{name}: {statistics.median(ratios):.2f}x the time of plain ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
