import logging
import shutil

import pytest
from PIL import Image

import vitproof


@pytest.fixture(scope="session")
def run_audit(tmp_path_factory, trained_run, image_directory, shift_image_directory):
    """An audit that is stored in a copy of the directory of `run`. The name of its shift set contains markup."""
    run_directory = shutil.copytree(trained_run.directory, tmp_path_factory.mktemp("audited") / "run")
    shift = {"<b>a|b": shift_image_directory}
    return vitproof.audit(
        image_directory, run_directory / "audit", model=run_directory, shift=shift, probes=["clean"], workers=0
    )


@pytest.fixture
def assert_predictions_match_run(trained_run, shift_image_directory):
    """A function that compares `compute_logits`, from a Pillow image to (1, K) logits, with `vitproof.predict`."""

    def assert_predictions_match(compute_logits, class_names):
        predictions = vitproof.predict(shift_image_directory, model=trained_run, precision="fp32")
        for file, expected_label, expected_confidence in predictions:
            confidence, class_index = compute_logits(Image.open(file))[0].softmax(dim=0).max(dim=0)
            assert class_names[class_index.item()] == expected_label
            assert confidence.item() == pytest.approx(expected_confidence, abs=1e-4)

    return assert_predictions_match


@pytest.fixture
def assert_no_library_output(capfd, caplog):
    """A function that asserts that stdout and stderr are empty, and that only `export` logged a message."""

    def assert_only_export_logged():
        assert tuple(capfd.readouterr()) == ("", "")
        # caplog also captures the DEBUG records of torch's structured tracing, which are never printed.
        logger_names = [record.name for record in caplog.records if record.levelno > logging.DEBUG]
        assert logger_names == ["vitproof.commands.export"]

    return assert_only_export_logged
