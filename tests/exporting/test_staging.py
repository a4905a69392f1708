import sys
from types import SimpleNamespace

import pytest
from samples import snapshot_directory

from vitproof import InputError
from vitproof.commands.export import export
from vitproof.exporting import staging, timm_format


@pytest.mark.parametrize("format", ["timm", "transformers", "onnx"])
def test_existing_path_is_rejected_before_model_is_loaded(format, tmp_path):
    (tmp_path / "file").write_text("original")
    cases = [("", "already exists"), ("file", "already exists"), ("file/child", "file is not a ")]
    for relative_path, message in cases:
        with pytest.raises(InputError, match=message):
            export("nonexistent model", tmp_path / relative_path, format=format)
    assert snapshot_directory(tmp_path) == {tmp_path / "file": b"original"}


def test_file_created_during_export_is_not_overwritten(trained_run, tmp_path, monkeypatch):
    def create_conflicting_file(classifier, reference, path):
        (tmp_path / "out").write_text("original")
        return reference.logits

    monkeypatch.setattr(timm_format, "compute_exported_logits", create_conflicting_file)
    with pytest.raises(InputError, match="Another process wrote"):
        export(trained_run, tmp_path / "out", format="timm")
    assert snapshot_directory(tmp_path) == {tmp_path / "out": b"original"}


@pytest.mark.parametrize(
    ("format", "package", "requirements"),
    [("onnx", "onnxscript", "onnx onnxruntime onnxscript"), ("transformers", "transformers", "transformers")],
)
def test_missing_package_error_includes_install_command(
    format, package, requirements, trained_run, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=f"requires {package} .*`pip install {requirements}`"):
        export(trained_run, tmp_path / "out", format=format)


@pytest.mark.parametrize(
    ("python_version", "hint"),
    [((3, 14), "pip install onnx onnxruntime onnxscript"), ((3, 15), "no build for Python 3.15. Use Python 3.14")],
)
def test_missing_onnxruntime_hint_depends_on_python_version(python_version, hint, tmp_path, monkeypatch):
    for package in ("onnx", "onnxruntime", "onnxscript"):
        monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(staging, "sys", SimpleNamespace(version_info=python_version))
    with pytest.raises(InputError, match=f"requires onnxruntime .*{hint}"):
        export("nonexistent model", tmp_path / "out", format="onnx")
