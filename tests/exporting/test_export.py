"""The checks of the export command that are independent of the format."""

import pytest
from samples import create_tiny_model

from vitproof import InputError
from vitproof.commands.export import export


def test_audit_must_exist_and_match_model_weights(run_audit, trained_run, model_directory, tmp_path):
    directory = export(trained_run, tmp_path / "matching", format="timm", audit=run_audit)
    assert "clean/top1" in (directory / "README.md").read_text()
    with pytest.raises(InputError, match="weights, classes or preprocessing differ"):
        export(model_directory, tmp_path / "out", format="timm", audit=run_audit)
    with pytest.raises(InputError, match="missing does not exist"):
        export(trained_run, tmp_path / "out", format="timm", audit=tmp_path / "missing")


@pytest.mark.parametrize("format", ["timm", "transformers"])
def test_logit_mismatch_raises_error_and_writes_no_files(format, tmp_path):
    model = create_tiny_model("plain")
    model.blocks[1].attn.scale, model.blocks[1].norm2.eps = 1.0, 1.0  # Neither format stores these attributes.
    with pytest.raises(InputError, match="its logits differ"):
        export(model, tmp_path / "new" / "out", format=format)
    assert not any(tmp_path.iterdir())


def test_cli_exports_model_and_rejects_second_export_to_same_path(trained_run, run_audit, run_cli, tmp_path):
    arguments = (
        "--model",
        trained_run.directory,
        "--format",
        "timm",
        "--audit",
        run_audit.directory,
        "--out",
        tmp_path,
    )
    exit_code, _, _ = run_cli("export", *arguments)
    assert exit_code == 0
    assert "clean/top1" in (tmp_path / "README.md").read_text()
    exit_code, _, stderr = run_cli("export", *arguments)
    assert exit_code == 2
    assert "already exists" in stderr
