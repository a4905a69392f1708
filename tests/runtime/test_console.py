"""Logging, in subprocesses, because pytest installs handlers on the root logger."""

import subprocess
import sys

import pytest

MESSAGE = "[bold]" + "long/path/" * 20 + "\x1b[2J"
ESCAPED_MESSAGE = MESSAGE.replace("\x1b", "\\x1b")


@pytest.mark.parametrize(
    ("configuration", "expected_stdout", "expected_stderr"),
    [
        ("pass", "", f"{ESCAPED_MESSAGE}\n"),
        ("logging.getLogger('vitproof').setLevel(logging.WARNING)", "", ""),
        ("logging.getLogger('vitproof').addHandler(logging.StreamHandler(sys.stdout))", f"{MESSAGE}\n", ""),
        ("logging.basicConfig(stream=sys.stdout, format='%(name)s')", "vitproof.training\n", ""),
    ],
    ids=["default", "silenced", "package handler", "root handler"],
)
@pytest.mark.parametrize("is_configured_before_import", [False, True])
def test_caller_controls_messages(configuration, expected_stdout, expected_stderr, is_configured_before_import):
    statements = ["import vitproof.runtime.console", configuration][:: -1 if is_configured_before_import else 1]
    program = "; ".join(
        ["import logging, sys", *statements, f"logging.getLogger('vitproof.training').info({MESSAGE!r})"]
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == (expected_stdout, expected_stderr)
