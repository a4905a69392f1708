import shutil

import vitproof


def test_report_warns_of_training_images_and_unreadable_files(tmp_path, trained_run, image_directory):
    shutil.copytree(image_directory / "red", tmp_path / "data/red")
    (tmp_path / "data/red/empty.jpg").touch()
    audit = vitproof.audit(tmp_path / "data", tmp_path / "out", model=trained_run, probes="clean", skip_unreadable=True)
    html = (audit.directory / "report.html").read_text()
    assert "12 of the 15 clean images were left out" in html
    assert "1 unreadable clean image" in html


def test_report_warns_of_images_used_for_checkpoint_selection(tmp_path, image_directory, fast_train_settings):
    run = vitproof.train(image_directory, tmp_path / "run", keep="best", **fast_train_settings)
    audit = vitproof.audit(image_directory, tmp_path / "out", model=run, probes="clean")
    assert "9 of the clean images also selected" in (audit.directory / "report.html").read_text()
