import vitproof


def test_search_saves_trial_with_best_validation_scores(tmp_path, image_directory, fast_train_settings):
    run = vitproof.train(image_directory, tmp_path, search=["lr=0,3e-3,1e-7"], **fast_train_settings)
    assert run.summary["search"]["chosen"] == {"lr": "3e-3"}
    assert (tmp_path / "model.safetensors").read_bytes() == (tmp_path / "search/2/model.safetensors").read_bytes()


def test_search_skips_diverged_trials_and_is_idempotent(tmp_path, image_directory, fast_train_settings, caplog):
    settings = fast_train_settings | {"search": ["lr=1e30,3e-3", "image_size=32,48"]}
    for _ in range(2):
        run = vitproof.train(image_directory, tmp_path, **settings)
        assert run.summary["search"]["chosen"]["lr"] == "3e-3"
    assert caplog.text.count("Skipping trial") == 2


def test_search_skips_trial_whose_loss_explodes(tmp_path, image_directory, fast_train_settings, caplog):
    run = vitproof.train(image_directory, tmp_path, search=["lr=10,0"], **fast_train_settings)
    assert run.summary["search"]["chosen"] == {"lr": "0"}
    assert "Skipping trial 1. Training diverged: cross_entropy rose" in caplog.text
