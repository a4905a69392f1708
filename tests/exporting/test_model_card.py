from samples import create_tiny_model, save_model, snapshot_directory

from vitproof.commands.export import export
from vitproof.models.loading import load_classifier


def test_model_card_contains_audit_scores_and_no_local_paths(run_audit, tmp_path, tmp_path_factory):
    directory = export(run_audit.directory.parent, tmp_path / "out", format="timm")
    model_card, score = (directory / "README.md").read_text(), run_audit.metrics["clean/top1"]
    value, low, high = (f"{100 * score[key]:.1f}" for key in ("value", "low", "high"))
    assert f"| clean/top1 | {value} | {low} to {high} | {score['n']} |" in model_card
    assert r"| shift/&lt;b&gt;a\|b/top1 |" in model_card
    base_directory_name = tmp_path_factory.getbasetemp().name.encode()
    assert not any(base_directory_name in content for content in snapshot_directory(directory).values())


def test_model_card_escapes_markup_in_class_names(tmp_path):
    class_names = ["<script>", "[a](b)", "x\n# y", "snake_case _it_", "Café"]
    model_directory = save_model(create_tiny_model("plain"), tmp_path / "model", label_names=class_names)
    model_card = (export(model_directory, tmp_path / "out", format="timm") / "README.md").read_text(encoding="utf-8")
    assert r"&lt;script&gt;, \[a\](b), x\\n\# y, snake_case \_it\_, Café" in model_card
    assert load_classifier(tmp_path / "out").label_map.names == tuple(class_names)
