"""The HTML page and the tables of an audit whose class names and shift name contain markup characters."""

import csv
import shutil

import pytest
from samples import create_tiny_model, save_model, write_class_directories

import vitproof

CLASS_NAMES = ["<script>alert(1)", "$x$", "[red]", "=SUM(A1)", "猫"]
SHIFT_NAME = "[red]$x$<b>_&"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("data"), dict.fromkeys(CLASS_NAMES, 2))


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    model = create_tiny_model("plain", len(CLASS_NAMES))
    return save_model(model, tmp_path_factory.mktemp("model"), label_names=CLASS_NAMES)


@pytest.fixture(scope="module")
def audit_directory(tmp_path_factory, data_directory, model_directory):
    output_directory, shift = tmp_path_factory.mktemp("audit"), {SHIFT_NAME: data_directory}
    return vitproof.audit(data_directory, output_directory, model=model_directory, shift=shift).directory


def test_html_report_is_self_contained(audit_directory):
    html = (audit_directory / "report.html").read_text()
    assert html.count("<img") == html.count('src="data:image/jpeg') > 20
    for external_reference in ("<link", "<script", "@import", 'href="http'):
        assert external_reference not in html


def test_every_chart_has_caption(audit_directory):
    html = (audit_directory / "report.html").read_text()
    assert html.count("<svg") == html.count('</svg>\n<p class="caption">') > 10


def test_html_report_escapes_class_names(audit_directory):
    html = (audit_directory / "report.html").read_text()
    assert "<script" not in html
    for class_name in CLASS_NAMES:
        assert f"<th>{class_name.replace('<', '&lt;').replace('>', '&gt;')}</th>" in html


@pytest.mark.parametrize(
    ("file_name", "expected_text"),
    [
        ("scores.tex", r"{[}red{]}\$x\$\textless{}b\textgreater{}\_\& top-1"),
        ("scores.md", r"\[red\]\$x\$\<b\>\_\& top-1"),
    ],
    ids=["latex", "markdown"],
)
def test_table_escapes_shift_name(audit_directory, file_name, expected_text):
    assert expected_text in (audit_directory / file_name).read_text()


def test_csv_table_escapes_formula_prefixes(tmp_path, audit_directory):
    audit_directories = [shutil.copytree(audit_directory, tmp_path / name) for name in ("=baseline", "@candidate")]
    comparison = vitproof.compare(audit_directories, tmp_path / "comparison")
    with (comparison.directory / "scores.csv").open() as file:
        assert {row["model"] for row in csv.DictReader(file)} == {"'=baseline", "'@candidate"}


def test_console_summary_prints_shift_name_verbatim(run_cli, tmp_path, data_directory, model_directory):
    flags = ["--model", model_directory, "--data", data_directory, "--shift", f"{SHIFT_NAME}={data_directory}"]
    exit_code, stdout, _ = run_cli("audit", *flags, "--probes", "clean", "--out", tmp_path)
    assert exit_code == 0
    assert f"{SHIFT_NAME} top-1" in stdout
