"""Training in a subprocess that receives a signal, fails to write a checkpoint, or holds the directory lock."""

import multiprocessing
import os
import random
import resource
import signal
import time

import pytest
import torch

import vitproof
from vitproof import InputError
from vitproof.artifacts import output_directory
from vitproof.artifacts.checkpoint import CHECKPOINT_FILE
from vitproof.artifacts.storage import get_temporary_path

# The fork server imports torch but starts none of its threads, so forking from it is both fast and safe.
MULTIPROCESSING_CONTEXT = multiprocessing.get_context("forkserver")
MULTIPROCESSING_CONTEXT.set_forkserver_preload(["vitproof.commands.train"])

JOIN_TIMEOUT_SECONDS = 120
POLL_INTERVAL_SECONDS = 0.0002
OS_ERROR_EXIT_CODE = 2


def run_training(image_directory, run_directory, settings, max_file_bytes):
    """Train in a new process group. A write beyond `max_file_bytes`, if that is given, raises OSError."""
    torch.set_num_threads(1)
    os.setpgrp()
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    try:
        vitproof.train(image_directory, run_directory, **settings)
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except OSError:
        raise SystemExit(OS_ERROR_EXIT_CODE) from None


def start_training(image_directory, run_directory, settings, max_file_bytes=None):
    arguments = (image_directory, run_directory, settings, max_file_bytes)
    process = MULTIPROCESSING_CONTEXT.Process(target=run_training, args=arguments)
    process.start()
    return process


def wait_for_exit(process):
    """Return the exit code of `process`, or None on timeout."""
    process.join(JOIN_TIMEOUT_SECONDS)
    return process.exitcode


def wait_until(process, predicate):
    """Poll until `predicate` returns True or `process` exits."""
    while process.is_alive() and not predicate():
        time.sleep(POLL_INTERVAL_SECONDS)


def wait_for_steps(process, run_directory, step_count):
    log_path = run_directory / "metrics.jsonl"
    wait_until(process, lambda: log_path.exists() and log_path.read_bytes().count(b'"lr"') >= step_count)


def read_run_outputs(run_directory):
    """Return the content of the weights file, the content of the log, and the file names in `run_directory`."""
    file_names = sorted(path.name for path in run_directory.iterdir() if path.name != ".lock")
    return (run_directory / "model.safetensors").read_bytes(), (run_directory / "metrics.jsonl").read_text(), file_names


@pytest.fixture(scope="module")
def settings(fast_train_settings):
    """Settings that enable the stochastic and stateful components, and save a checkpoint after every step."""
    method_settings = {"recipe": "diverse", "negative.loss": "uniform", "augment.policy": "augmix", "ema_decay": 0.9}
    return fast_train_settings | method_settings | {"drop_path": 0.1, "checkpoint_seconds": 0, "device": "cpu"}


@pytest.fixture(scope="module")
def expected_outputs(tmp_path_factory, image_directory, settings):
    """The outputs of an uninterrupted run."""
    run_directory = tmp_path_factory.mktemp("uninterrupted")
    assert wait_for_exit(start_training(image_directory, run_directory, settings)) == 0
    return read_run_outputs(run_directory)


@pytest.mark.parametrize("seed", range(20))
def test_killed_run_resumes_to_identical_weights_and_log(tmp_path, image_directory, settings, expected_outputs, seed):
    rng = random.Random(seed)
    process = start_training(image_directory, tmp_path, settings)
    wait_for_steps(process, tmp_path, rng.randrange(11))
    if seed % 2:
        wait_until(process, get_temporary_path(tmp_path / CHECKPOINT_FILE).exists)
    else:
        time.sleep(rng.uniform(0, 0.02))
    process.kill()
    wait_for_exit(process)
    assert wait_for_exit(start_training(image_directory, tmp_path, settings)) == 0
    assert read_run_outputs(tmp_path) == expected_outputs


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_process_group_saves_checkpoint(tmp_path, image_directory, settings, expected_outputs, signal_number):
    process = start_training(image_directory, tmp_path, settings | {"checkpoint_seconds": 1000, "workers": 1})
    wait_for_steps(process, tmp_path, step_count=2)
    os.killpg(process.pid, signal_number)
    assert wait_for_exit(process) == 128 + signal_number
    assert (tmp_path / CHECKPOINT_FILE).exists()
    assert wait_for_exit(start_training(image_directory, tmp_path, settings)) == 0
    assert read_run_outputs(tmp_path) == expected_outputs


def test_failed_write_preserves_previous_checkpoint(tmp_path, image_directory, settings, expected_outputs):
    process = start_training(image_directory, tmp_path, settings)
    wait_for_steps(process, tmp_path, step_count=2)
    process.kill()
    wait_for_exit(process)
    expected_checkpoint = (tmp_path / CHECKPOINT_FILE).read_bytes()

    process = start_training(image_directory, tmp_path, settings, max_file_bytes=len(expected_checkpoint) // 2)
    assert wait_for_exit(process) == OS_ERROR_EXIT_CODE
    assert (tmp_path / CHECKPOINT_FILE).read_bytes() == expected_checkpoint
    assert wait_for_exit(start_training(image_directory, tmp_path, settings)) == 0
    assert read_run_outputs(tmp_path) == expected_outputs


def test_locked_run_directory_rejects_second_process(
    tmp_path, image_directory, settings, expected_outputs, monkeypatch
):
    monkeypatch.setattr(output_directory, "_LOCK_TIMEOUT_SECONDS", 0)
    process = start_training(image_directory, tmp_path, settings)
    wait_for_steps(process, tmp_path, step_count=1)
    os.kill(process.pid, signal.SIGSTOP)
    try:
        with pytest.raises(InputError, match="Another process has locked"):
            vitproof.train(image_directory, tmp_path, **settings)
    finally:
        os.kill(process.pid, signal.SIGCONT)
    assert wait_for_exit(process) == 0
    assert read_run_outputs(tmp_path) == expected_outputs
