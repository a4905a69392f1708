"""Training step throughput of each recipe, against a timm model in a standard PyTorch loop."""

import itertools
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import timm
import torch
from harness import BenchmarkContext, Workload, measure_workloads
from torch import Tensor
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from vitproof import Objective
from vitproof.augment.pipeline import AugmentationPipeline
from vitproof.config.recipes import resolve_recipe
from vitproof.models.loading import load_classifier
from vitproof.runtime.device import DeviceContext
from vitproof.training.defaults import resolve_defaults
from vitproof.training.step import TrainStep

LEARNING_RATE = 1e-4
# (candidate, baseline) pairs of workload names.
COMPARISONS = [
    ("plain", "timm"),
    ("plain", "timm compiled"),
    ("plain compiled", "timm compiled"),
    ("negative", "timm, two passes"),
    ("negative", "timm compiled, two passes"),
    ("robust", "timm"),
    ("robust", "plain"),
    ("diverse", "timm"),
    ("diverse", "plain"),
]


def rotate_tiles_reference(images: Tensor, tile_size: int = 16) -> Tensor:
    """Rotate each tile by a random multiple of 90 degrees: an unoptimized equivalent of `patches.rotate`."""
    tiles = images.unfold(2, tile_size, tile_size).unfold(3, tile_size, tile_size)
    rotation_counts = torch.randint(4, (len(images), 1, *tiles.shape[2:4], 1, 1), device=images.device)
    rotated_tiles = sum(tiles.rot90(count, (4, 5)) * (rotation_counts == count) for count in range(4))
    return rotated_tiles.permute(0, 1, 2, 4, 3, 5).reshape(images.shape)


def create_timm_step_workload(
    context: BenchmarkContext,
    model_name: str,
    batch_size: int,
    step_count: int,
    use_negative_views: bool = False,
    use_compile: bool = False,
) -> Workload:
    """Return `step_count` AdamW steps on normalized images. `use_negative_views` adds a pass with the uniform loss."""
    model = timm.create_model(model_name).to(context.device)
    forward = torch.compile(model) if use_compile else model
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    scaler = torch.amp.GradScaler(context.device, enabled=context.precision == "fp16")
    images = torch.randn(batch_size, *model.pretrained_cfg["input_size"]).to(context.device)
    labels = torch.randint(1000, (batch_size,)).to(context.device)

    def run_steps() -> int:
        for _ in range(step_count):
            with context.autocast():
                loss = F.cross_entropy(forward(images), labels)
                if use_negative_views:
                    loss = loss - forward(rotate_tiles_reference(images)).float().log_softmax(dim=1).mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return batch_size * step_count

    return run_steps


def create_vitproof_step_workload(
    context: BenchmarkContext,
    model_name: str,
    batch_size: int,
    step_count: int,
    recipe_name: str,
    use_compile: bool = False,
) -> Workload:
    """Return `step_count` steps on uint8 images. Unlike the timm baseline, they also augment and normalize."""
    classifier = load_classifier(model_name, pretrained=False)
    settings = {
        "batch_size": batch_size,
        "device": context.device,
        "precision": context.precision,
        "compile": use_compile,
    }
    recipe = resolve_defaults(resolve_recipe(recipe_name, settings), classifier, 10**6)
    device_context = DeviceContext.from_config(recipe)
    pipeline = AugmentationPipeline(recipe, classifier.preprocessing)
    train_step = TrainStep(classifier, Objective(classifier.model, recipe), pipeline, device_context)
    batch_shape = (batch_size, *classifier.preprocessing.input_shape)
    images_uint8 = torch.randint(256, batch_shape, dtype=torch.uint8).to(context.device)
    labels = torch.randint(1000, (batch_size,)).to(context.device)
    step_indices = itertools.count()

    def run_steps() -> int:
        for _ in range(step_count):
            train_step(next(step_indices), images_uint8, labels, LEARNING_RATE)
        return batch_size * step_count

    # As in a training run, device_context stays active between steps. The attribute prevents its garbage collection.
    run_steps.exit_stack = ExitStack()
    run_steps.exit_stack.enter_context(device_context.activate())
    return run_steps


def count_gflop_per_pass(model_name: str) -> float:
    """Return the GFLOP of the timm model's forward and backward pass over one image."""
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = timm.create_model(model_name)
        model(torch.zeros(1, *model.pretrained_cfg["input_size"])).sum().backward()
    return counter.get_total_flops() / 1e9


def benchmark_steps(context: BenchmarkContext, arguments: Namespace, _temporary_directory: Path) -> None:
    batch_size = arguments.batch_size or (16 if context.device == "cpu" else 128)
    step_count = 2 if context.device == "cpu" else 10
    timm_factory = partial(create_timm_step_workload, context, arguments.model, batch_size, step_count)
    vitproof_factory = partial(create_vitproof_step_workload, context, arguments.model, batch_size, step_count)
    # Each case is a workload factory and the number of model passes per image.
    cases = {
        "timm": (timm_factory, 1),
        "plain": (partial(vitproof_factory, "plain"), 1),
        "diverse": (partial(vitproof_factory, "diverse"), 1),
        "timm, two passes": (partial(timm_factory, use_negative_views=True), 2),
        "negative": (partial(vitproof_factory, "negative"), 2),
        "robust": (partial(vitproof_factory, "robust"), 1.3),
    }
    if arguments.compiled and context.device != "cpu":
        cases["plain compiled"] = (partial(vitproof_factory, "plain", use_compile=True), 1)
    if arguments.compiled:
        cases["timm compiled"] = (partial(timm_factory, use_compile=True), 1)
        cases["timm compiled, two passes"] = (partial(timm_factory, use_negative_views=True, use_compile=True), 2)
    measurements = measure_workloads(context, {name: factory for name, (factory, _) in cases.items()}, arguments.rounds)

    peak_gflops, gflop_per_pass = context.measure_matmul_gflops(), count_gflop_per_pass(arguments.model)
    print(f"\nTraining step: {arguments.model}, batch size {batch_size}. Peak matmul: {peak_gflops:.0f} GFLOP/s.")
    for name, (_, pass_count) in cases.items():
        utilization = measurements[name].median_throughput * gflop_per_pass * pass_count / peak_gflops
        print(f"  {name:27}{measurements[name]}  {utilization:4.0%} of peak")
    for candidate, baseline in COMPARISONS:
        if candidate in measurements and baseline in measurements:
            speedup = measurements[candidate].median_throughput / measurements[baseline].median_throughput
            memory_ratio = measurements[candidate].peak_memory_mb / measurements[baseline].peak_memory_mb
            print(f"  {candidate} against {baseline}: {speedup:.2f}x throughput, {memory_ratio:.2f}x peak memory")
