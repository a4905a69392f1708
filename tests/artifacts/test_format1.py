"""Every version must open the files in tests/format1, which were stored in format 1. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file

import vitproof
from vitproof import InputError
from vitproof.artifacts.audit import Audit
from vitproof.artifacts.checkpoint import CHECKPOINT_FILE, load_checkpoint, save_checkpoint
from vitproof.artifacts.run import Run
from vitproof.config.fields import flatten_mapping
from vitproof.config.identity import get_run_identity
from vitproof.config.recipes import resolve_recipe
from vitproof.models.loading import load_classifier
from vitproof.training import defaults

FORMAT1_DIRECTORY = Path(__file__).parents[1] / "format1"
# This command wrote unfinished-run before it was interrupted at step 3. Without the interruption, it logged
# uninterrupted-metrics.jsonl.
RESUME_COMMAND = (
    "train --data photos --model initial-model --precision fp32 --device cpu --batch-size 4 --epochs 4 "
    "--ema-decay 0.9 --keep best --diversity.mixing 1 --out unfinished-run"
)


@pytest.fixture(autouse=True)
def enter_fixture_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT1_DIRECTORY, tmp_path / "format1"))


def read_json(path):
    return json.loads(Path(path).read_text())


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_contains_items(actual, expected):
    actual, expected = (flatten_mapping(json.loads(json.dumps(mapping))) for mapping in (actual, expected))
    assert {key: actual[key] for key in expected} == expected


def test_model_fingerprint_is_pinned():
    assert load_classifier("run").compute_fingerprint() == "c4b69259c2c3d96c"
    assert read_json("audit/audit.json")["protocol"]["weights"] == "c4b69259c2c3d96c"


def test_run_reproduces_its_stored_predictions():
    rows = Audit.open(Path("audit")).read_outcomes()["clean"].to_pylist()
    assert len(rows) == 2
    for row in rows:
        ((_, label, confidence),) = vitproof.predict(f"photos/{row['name']}", model="run", precision="fp32")
        assert (label, confidence) == (row["prediction"], pytest.approx(row["confidence"], abs=1e-4))


def test_run_can_be_audited_and_trained_further():
    audit = vitproof.audit("photos", "new-audit", model="run", probes="clean")
    expected = read_json("audit/audit.json")["protocol"]["sets"]["clean"]
    assert audit.summary["protocol"]["sets"]["clean"]["fingerprint"] == expected["fingerprint"]
    assert vitproof.train("photos", "new-run", model="run", recipe="run/recipe.yaml").summary["steps"] > 0


def test_audit_is_reused_by_the_same_command(caplog):
    expected = read_json("audit/audit.json")
    actual = vitproof.audit("photos", "audit", model="run", precision="fp32").summary
    assert caplog.text.count("Keeping the finished step") == len(expected["protocol"]["steps"])
    assert_contains_items(actual["protocol"].pop("sets")["clean"], expected["protocol"].pop("sets")["clean"])
    assert actual["protocol"] == expected["protocol"] | {"model": "run"}
    assert_contains_items(actual["training"], expected["training"])


def test_audit_can_be_compared_with_all_its_metrics():
    shutil.copytree("audit", "copy")
    actual = vitproof.compare(["audit", "copy"], "comparison").summary["contenders"]["copy"]["metrics"]
    for name, expected in read_json("audit/audit.json")["metrics"].items():
        assert actual[name]["value"] == pytest.approx(expected["value"]), name


@pytest.mark.parametrize("path", ["run/run.json", "audit/audit.json"])
def test_newer_format_is_refused(path):
    Path(path).write_text(json.dumps(read_json(path) | {"format": 99}))
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        vitproof.audit("photos", "new-audit", model="run", probes="clean")
        vitproof.compare(["audit", "new-audit"], "comparison")


def test_recipe_file_resolves_to_the_stored_settings():
    assert_contains_items(get_run_identity(resolve_recipe("run/recipe.yaml")), read_json("run/run.json")["settings"])


def test_records_write_every_key_that_they_read():
    run, audit = Run.find(Path("run")), Audit.open(Path("audit"))
    assert_contains_items(Run.write(Path("new-run"), run.record).summary, run.summary)
    assert_contains_items(Audit.write(Path("new-audit"), audit.record).summary, audit.summary)


def test_checkpoint_is_rewritten_with_the_same_tensors():
    checkpoint = load_checkpoint(Path("unfinished-run"))
    save_checkpoint(Path("new-run"), checkpoint)
    actual, expected = (load_file(f"{directory}/{CHECKPOINT_FILE}") for directory in ("new-run", "unfinished-run"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert load_checkpoint(Path("new-run")).train_state == checkpoint.train_state


def test_unfinished_run_resumes_with_its_stored_settings_and_split(run_cli, monkeypatch):
    # A later version may derive other defaults.
    monkeypatch.setattr(defaults, "_compute_default_learning_rate", lambda *_: 0.1)
    manifest = read_json("unfinished-run/request.json")["request"]
    exit_code, _, stderr = run_cli(*RESUME_COMMAND.split())
    assert (exit_code, "Resuming at step 3 of 8" in stderr) == (0, True)
    expected = [pytest.approx(entry, rel=1e-3) for entry in read_json_lines("uninterrupted-metrics.jsonl")]
    assert read_json_lines("unfinished-run/metrics.jsonl") == expected
    assert read_json("unfinished-run/run.json")["data"]["fingerprint"] == manifest["training_images"]


def test_unfinished_run_refuses_a_changed_setting(run_cli):
    exit_code, _, stderr = run_cli(*RESUME_COMMAND.split(), "--primitives.share", "0.5")
    assert (exit_code, "primitives.share (0.65 against 0.5)" in stderr) == (2, True)


def test_audit_of_a_model_whose_blocks_were_not_accessible_is_reused(caplog):
    model = timm.create_model("eva02_tiny_patch14_224", img_size=56, embed_dim=24, depth=1, num_classes=2)
    arguments = {"model": model, "classes": ["blue", "red"], "limit": 2, "corruption": {"set": "extra"}}
    vitproof.audit("photos", "eva", probes=["patch", "corruption"], patch={"tiles": [16, 24]}, **arguments)
    manifest = read_json("eva/request.json")
    manifest["request"] |= {"stages": [], "patch_size": None}
    del manifest["request"]["group"]
    Path("eva/request.json").write_text(json.dumps(manifest))
    vitproof.audit("photos", "eva", **arguments)
    assert caplog.text.count("Keeping the finished step") == 3
