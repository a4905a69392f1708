def test_predict_prints_path_label_and_confidence_per_image(run_cli, trained_run, shift_image_directory):
    image_path = shift_image_directory / "red/3.png"
    exit_code, stdout, _ = run_cli(
        "predict", "--model", trained_run.directory, image_path, shift_image_directory / "blue"
    )
    assert exit_code == 0
    paths, labels, confidences = zip(*(line.split("\t") for line in stdout.splitlines()), strict=True)
    assert list(labels) == ["red"] + ["blue"] * 6
    assert paths[0] == str(image_path)
    assert 1 / 3 < float(confidences[0]) <= 1


def test_list_flags_do_not_consume_the_images(trained_run, image_directory, run_cli):
    files = [image_directory / "blue/0.png", image_directory / "red/0.png"]
    exit_code, output, _ = run_cli("predict", "--model", trained_run.directory, "--classes", "no", "01", "3", *files)
    assert (exit_code, [line.split("\t")[1] for line in output.splitlines()]) == (0, ["no", "3"])


def test_one_word_on_the_command_line_is_a_file_and_not_three_classes(trained_run, image_directory, run_cli):
    exit_code, _, error = run_cli("predict", image_directory, "--model", trained_run.directory, "--classes", "cat")
    assert (exit_code, "cat cannot be read" in error) == (2, True)
