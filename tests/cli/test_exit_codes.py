import importlib

import pytest
from torch.utils.data import DataLoader

from vitproof import InputError


class FailingDataset:
    def __init__(self, error):
        self.error = error

    def __getitem__(self, index):
        raise self.error from ValueError("the cause")


@pytest.fixture
def run_check_as(run_cli, monkeypatch):
    """A function that runs `vitproof check` with the command replaced by its argument."""

    def run_command(command):
        monkeypatch.setattr(importlib.import_module("vitproof.commands.check"), "check", lambda **_: command())
        return run_cli("check", "demo")

    return run_command


@pytest.mark.parametrize("error", [KeyError("unexpected"), MemoryError()])
def test_unexpected_exception_prints_its_traceback_and_exits_with_3(run_check_as, error):
    exit_code, _, stderr = run_check_as(lambda: FailingDataset(error)[0])
    assert exit_code == 3
    assert "Traceback" in stderr
    assert type(error).__name__ in stderr


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("error", [InputError("a.png is empty.\n  Fix it."), FileNotFoundError(2, "Missing", "a.png")])
def test_input_error_of_a_worker_is_printed_without_its_traceback(run_check_as, error):
    loader = DataLoader(FailingDataset(error), None, sampler=[0], num_workers=1, multiprocessing_context="fork")
    exit_code, _, stderr = run_check_as(lambda: list(loader))
    assert (exit_code, stderr) == (2, f"vitproof: {error}\n")


def test_rank_whose_peer_has_exited_prints_no_traceback(run_check_as):
    error = RuntimeError("[gloo/transport/tcp/pair.cc:561] Connection closed by peer [127.0.0.1]:15241.")
    exit_code, _, stderr = run_check_as(lambda: FailingDataset(error)[0])
    assert (exit_code, stderr) == (2, "vitproof: another process of this torchrun job has exited. See its error.\n")
