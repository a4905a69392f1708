"""Multi-process training and auditing, with the gloo backend on the loopback interface.

The gradient test also runs this file as a torchrun script.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from samples import create_tiny_model, save_model

import vitproof
from vitproof.artifacts.audit import Audit
from vitproof.runtime.distributed import _negotiate_store_prefix

WORKER_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}

# A negative view that kills rank 1 on its tenth call if the file "crash-trigger" exists, and deletes that file first.
CRASHING_VIEW_SOURCE = """
import itertools, os, pathlib, signal
from vitproof import patches

call_counter = itertools.count(start=1)

def rotate_or_crash(images, tile, generator=None):
    trigger_path = pathlib.Path(__file__).with_name("crash-trigger")
    if next(call_counter) == 10 and os.environ["RANK"] == "1" and trigger_path.exists():
        trigger_path.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return patches.rotate(images, tile, generator)
"""


def run_torchrun(*arguments, world_size, max_restarts=0):
    """Run torchrun with `arguments`, assert that its exit code is 0, and return the completed process."""
    command = [sys.executable, "-m", "torch.distributed.run"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={world_size}", f"--max-restarts={max_restarts}", *map(str, arguments)]
    environment = os.environ | WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return process


def flip_vertically(images, tile, generator=None):
    """Return a deterministic negative view of `images`, which does not depend on how the batch is sharded."""
    return images.flip(2)


def compute_gradients(shard, wrap_objective):
    """Return each loss's parameter gradients on the slice `shard` of a fixed global batch, without further mixing."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(8, 3, 32, 32, generator=generator, dtype=torch.float64)[shard]
    hard_labels = torch.tensor([0, 1, 2, 3, 0, 1, 1, 4])  # Most positive pairs span both ranks.
    soft_labels = torch.rand(8, 5, generator=generator).softmax(dim=1).double()
    view_settings = {"negative.views": f"{__file__}:flip_vertically"}
    cases = {
        "uniform": ("negative", view_settings | {"negative.loss": "uniform"}, hard_labels),
        "l2": ("negative", view_settings | {"negative.loss": "l2"}, hard_labels),
        "contrastive": ("negative", view_settings | {"negative.loss": "contrastive"}, hard_labels),
        "contrastive, soft labels": ("negative", view_settings | {"negative.loss": "contrastive"}, soft_labels),
        "contrastive, no views": ("negative", {"negative.loss": "contrastive", "negative.views": []}, hard_labels),
        "diverse": ("diverse", {"mixing.probability": 0}, hard_labels),
    }
    gradients_by_case = {}
    for case_name, (recipe_name, settings, labels) in cases.items():
        objective = vitproof.Objective(create_tiny_model("plain").double(), recipe_name, **settings)
        wrapped_objective = wrap_objective(objective)
        wrapped_objective(images, labels[shard], torch.Generator().manual_seed(1)).loss.backward()
        gradients_by_case[case_name] = [parameter.grad for parameter in objective.parameters()]
    return gradients_by_case


def save_distributed_gradients(output_path):
    """Compute the gradients with DDP on two ranks, and save those of rank 1 to `output_path`."""
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    gradients = compute_gradients(slice(4 * rank, 4 * rank + 4), torch.nn.parallel.DistributedDataParallel)
    if rank == 1:
        torch.save(gradients, output_path)
    torch.distributed.destroy_process_group()


def test_two_process_gradients_match_single_process_gradients(tmp_path):
    run_torchrun(__file__, tmp_path / "gradients.pt", world_size=2)
    actual = torch.load(tmp_path / "gradients.pt")
    expected = compute_gradients(slice(None), lambda objective: objective)
    torch.testing.assert_close(actual, expected)


def test_three_process_audit_matches_single_process_audit(tmp_path, image_directory, shift_image_directory):
    model = create_tiny_model("plain", num_classes=3)
    model_directory = save_model(model, tmp_path / "model", label_names=["red", "green", "blue"])
    # This shift set has two images, so the shard of one rank is empty.
    csv_path = tmp_path / "two-images.csv"
    csv_path.write_text(f"path,label\n{image_directory}/red/0.png,red\n{image_directory}/red/1.png,red\n")
    shift = {"other": shift_image_directory, "two-images": csv_path}
    settings = {"precision": "fp32", "limit": 44, "device": "cpu"}
    expected = vitproof.audit(image_directory, tmp_path / "single", model=model_directory, shift=shift, **settings)

    flags = ["--model", model_directory, "--data", image_directory, "--out", tmp_path / "distributed"]
    flags += [f"--{name}={value}" for name, value in settings.items()]
    flags += ["--shift", *(f"{name}={path}" for name, path in shift.items())]
    process = run_torchrun("-m", "vitproof", "audit", *flags, world_size=3)
    actual = Audit.open(tmp_path / "distributed")

    assert process.stdout.count("Clean top-1") == 1
    assert actual.metrics.keys() == expected.metrics.keys()
    for metric_name, expected_estimate in expected.metrics.items():
        if metric_name.endswith("top1"):
            assert actual.metrics[metric_name] == expected_estimate, metric_name
        else:
            assert actual.metrics[metric_name] == pytest.approx(expected_estimate, abs=1e-5), metric_name
    for step, expected_thumbnails in expected.thumbnails.items():
        actual_jpegs = [thumbnail.jpeg for thumbnail in actual.thumbnails[step]]
        assert actual_jpegs == [thumbnail.jpeg for thumbnail in expected_thumbnails]


def test_restart_after_process_crash_reproduces_uninterrupted_weights(tmp_path, image_directory, model_directory):
    plugin_path = tmp_path / "crashing_view.py"
    plugin_path.write_text(CRASHING_VIEW_SOURCE)
    command = ["-m", "vitproof", "harden", "--data", image_directory, "--model", model_directory, "--device=cpu"]
    command += ["--epochs=6", "--batch-size=6", "--lr=3e-3", "--optimizer.accumulate=2", "--checkpoint-seconds=0"]
    command += ["--probes=clean", "--recipes", "plain", "negative"]
    command += ["--negative.loss=contrastive", f"--negative.views={plugin_path}:rotate_or_crash"]
    command += ["--mixing.mixup-alpha=0.2", "--mixing.probability=0.5"]
    run_torchrun(*command, "--out", tmp_path / "uninterrupted", world_size=2)
    (tmp_path / "crash-trigger").touch()
    process = run_torchrun(*command, "--out", tmp_path / "restarted", world_size=2, max_restarts=1)

    assert "Resuming at step" in process.stderr
    assert "plain-0 is already trained" in process.stderr
    actual_directory, expected_directory = tmp_path / "restarted/negative-0", tmp_path / "uninterrupted/negative-0"
    actual_weights = load_file(actual_directory / "model.safetensors")
    expected_weights = load_file(expected_directory / "model.safetensors")
    torch.testing.assert_close(actual_weights, expected_weights, rtol=0, atol=0)
    assert (actual_directory / "metrics.jsonl").read_text() == (expected_directory / "metrics.jsonl").read_text()
    validation_scores = json.loads((actual_directory / "run.json").read_text())["validation"]
    assert validation_scores["top1"] == Audit.open(actual_directory).metrics["clean/top1"]["value"] > 0.85


def test_ranks_negotiate_one_new_store_prefix_per_restart_despite_stale_keys():
    store, world_size = torch.distributed.HashStore(), 3

    def negotiate_prefix(rank):
        return _negotiate_store_prefix(store, rank, world_size)

    with ThreadPoolExecutor(world_size) as executor:
        prefixes_by_attempt = [set(executor.map(negotiate_prefix, range(world_size))) for _ in range(3)]
    assert [len(prefixes) for prefixes in prefixes_by_attempt] == [1, 1, 1]
    assert len(set.union(*prefixes_by_attempt)) == 3


if __name__ == "__main__":
    save_distributed_gradients(sys.argv[1])
