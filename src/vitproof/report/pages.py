"""report.html of an audit and of a comparison. Each is a single file that loads no external resource."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from vitproof.analysis.dataset_notes import describe_exclusions, describe_groups, get_sampling_unit
from vitproof.analysis.pairing import AuditGroups
from vitproof.analysis.verdict import format_duration, get_significant_sign
from vitproof.artifacts.audit import Audit, DatasetMetadata
from vitproof.artifacts.comparison import Comparison
from vitproof.artifacts.outcomes import AuditStep
from vitproof.artifacts.storage import write_text
from vitproof.corruptions import NAMES
from vitproof.report import charts, galleries
from vitproof.report.class_scores import find_least_accurate_classes
from vitproof.report.series import MetricRow, Series, get_metrics_by_prefix, list_summary_rows
from vitproof.report.summary import collect_warnings, describe_skipped_probes, summarize_audit
from vitproof.report.tables import format_gate_result, print_summary, write_tables

REPORT_FILE = "report.html"


def write_audit_report(audit: Audit, print_to_console: bool = True) -> None:
    """Write the page and the score tables of `audit` to its directory, and optionally print the summary."""
    record = audit.record
    name = f"{record.run.recipe_name}, seed {record.run.seed}" if record.run else record.protocol.model_name
    series = Series(name, audit.metrics, [audit])
    datasets = record.protocol.datasets
    findings, warnings = summarize_audit(audit), [*describe_exclusions(datasets), *collect_warnings(audit)]
    _write_report(
        audit.directory,
        "audit.html",
        [series],
        datasets,
        findings=findings,
        warnings=warnings,
        gates=record.gates,
        class_table=find_least_accurate_classes(audit),
        error_galleries=galleries.select_confident_errors(series),
        attention_examples=galleries.select_attention_examples(series),
    )
    if print_to_console:
        footer = [
            *describe_skipped_probes(audit),
            f"Preprocessing: {record.protocol.preprocessing}.",
            f"Report: {audit.directory / REPORT_FILE}",
        ]
        print_summary([series], [*warnings, *findings, *describe_groups(datasets), *footer], record.gates)


def write_comparison_report(comparison: Comparison, groups: AuditGroups) -> None:
    """Write the page and the score tables of the `comparison` of `groups` to its directory, and print the summary."""
    record = comparison.record
    differences = {name: candidate.differences for name, candidate in record.candidates.items()}
    all_series = [
        Series(name, record.contenders[name].metrics, audits, index, differences.get(name, {}))
        for index, (name, audits) in enumerate(groups.items())
    ]
    baseline, *candidates = all_series
    all_audits = [audit for audits in groups.values() for audit in audits]
    warnings = describe_exclusions(record.datasets, "at least one model")
    warnings += dict.fromkeys(warning for audit in all_audits for warning in collect_warnings(audit))
    verdicts = [candidate.verdict for candidate in record.candidates.values()]
    corruption_rows = [MetricRow(f"corruption/{name}/top1", name.replace("_", " ")) for name in NAMES]
    _write_report(
        comparison.directory,
        "comparison.html",
        all_series,
        record.datasets,
        exclusion_notes=record.exclusion_notes,
        verdicts=verdicts,
        warnings=warnings,
        gates=record.gates,
        corruption_rows=[row for row in corruption_rows if row.metric in baseline.metrics],
        disagreements=[
            (*pair, galleries.select_disagreements(*pair))
            for candidate in candidates
            for pair in ((candidate, baseline), (baseline, candidate))
            if all(AuditStep.ATTENTION in series.thumbnails for series in pair)
        ],
    )
    sentences = list(warnings)
    for verdict in verdicts:
        sentences += [verdict.headline, *(f"  {detail}" for detail in verdict.details)]
    sentences += describe_groups(record.datasets)
    sentences += [f"Not compared: {note}." for note in record.exclusion_notes]
    print_summary(all_series, [*sentences, f"Report: {comparison.directory / REPORT_FILE}"], record.gates)


def _write_report(
    output_directory: Path,
    template_name: str,
    all_series: Sequence[Series],
    datasets: Mapping[str, DatasetMetadata],
    **context: Any,
) -> None:
    first_series = all_series[0]
    sweep_prefixes = [
        prefix
        for prefix in ("corruption", *first_series.protocol.datasets)
        if get_metrics_by_prefix(first_series.metrics, f"{prefix}/severity", "/top1")
    ]
    sweeps = [
        (
            prefix,
            charts.build_severity_charts(all_series, prefix),
            [(series, charts.build_heat_map(series, prefix)) for series in all_series],
        )
        for prefix in sweep_prefixes
    ]
    template = create_environment().get_template(template_name)
    page = template.render(
        all_series=all_series,
        datasets=datasets,
        group_notes=describe_groups(datasets),
        sampling_unit=get_sampling_unit(datasets),
        summary_rows=list_summary_rows(first_series),
        patch_charts=charts.build_patch_charts(all_series),
        view_examples=galleries.select_view_examples(all_series),
        sweeps=sweeps,
        redundancy_charts=charts.build_redundancy_charts(all_series),
        training_charts=charts.build_training_charts(all_series),
        **context,
    )
    write_tables(output_directory, all_series)
    write_text(output_directory / REPORT_FILE, page)


@functools.cache
def create_environment() -> Environment:
    """Return the environment of the page templates, which escapes every value and keeps compiled templates."""
    environment = Environment(
        loader=PackageLoader("vitproof.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_percentage": lambda fraction: f"{100 * fraction:.1f}",
        "format_points": lambda difference: f"{100 * difference:+.1f}".replace("-", "\N{MINUS SIGN}"),
        "encode_data_uri": galleries.encode_data_uri,
        "render_attention_overlay": galleries.render_attention_overlay,
        "get_significant_sign": get_significant_sign,
        "format_duration": format_duration,
        "describe_skipped_probes": describe_skipped_probes,
        "format_gate_result": format_gate_result,
    }
    return environment
