"""The outline of a comparison between two runs."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from fitprobe.analysis.comparison import Change, ChangeStatus, Comparison, WorkerComparisons
from fitprobe.analysis.results import Report, Verdict
from fitprobe.report.blocks import Block, Panel, Paragraph, Table, Title
from fitprobe.report.formatting import (
    build_finding_panel,
    build_retainer_fields,
    format_byte_delta,
    format_rate,
    format_run_length,
    shorten_path,
)
from fitprobe.report.outlines.single_process import MAX_BRIEF_TYPE_ROWS, build_types_table
from fitprobe.units import format_bytes


def build_outline(comparison: Comparison, *, detailed: bool = False) -> Iterator[Block]:
    before, after = comparison.before, comparison.after
    yield Title(" -> ".join(dict.fromkeys(shorten_path(report.script) for report in (before, after))), ("two runs",))
    yield _build_conclusion(comparison)
    header = ("run", "verdict", "length", "growth", "steady")
    yield Table("Runs", (_build_run_row("before", before), _build_run_row("after", after)), "<<>><", header)
    for change in comparison.changes:
        yield _build_change_panel(change, detailed)
    types = comparison.types if detailed else comparison.types[:MAX_BRIEF_TYPE_ROWS]
    yield from build_types_table("Growth by type, after minus before", types)
    if comparison.versions:
        rows = tuple(
            (version.name, version.before or "absent", version.after or "absent") for version in comparison.versions
        )
        yield Table("Versions that differ", rows, "<<<", ("library", "before", "after"))
    for name, report in (("Before", before), ("After", after)):
        if report.ending:
            yield Paragraph(report.ending, "error", label=name)


def build_workers_outline(comparisons: WorkerComparisons, *, detailed: bool = False) -> Iterator[Block]:
    for index, (name, comparison) in enumerate(comparisons.workers.items()):
        title, *blocks = build_outline(comparison, detailed=detailed)
        assert isinstance(title, Title)
        yield from (Paragraph(title.subject, label=name) if index else replace(title, details=(name,)), *blocks)
    for message in comparisons.unmatched:
        yield Paragraph(message, "warning", label="Not compared")


def _build_conclusion(comparison: Comparison) -> Paragraph:
    status_counts = Counter(change.status for change in comparison.changes)
    status_summary = ", ".join(f"{count} {status.value}" for status, count in status_counts.items())
    text = f"Findings: {status_summary}." if status_counts else "Neither run has a finding."
    if not comparison.conclusive:
        ordinal = "second" if comparison.after.verdict in (Verdict.INCONCLUSIVE, Verdict.OUT_OF_MEMORY) else "first"
        return Paragraph(
            f"{text} The {ordinal} run is too short for that to prove anything.", "warning", "INCONCLUSIVE"
        )
    if status_counts[ChangeStatus.NEW] or status_counts[ChangeStatus.LARGER]:
        return Paragraph(
            text,
            "error",
            "MIXED" if status_counts[ChangeStatus.GONE] or status_counts[ChangeStatus.SMALLER] else "WORSE",
        )
    if comparison.before.verdict is Verdict.LEAK and comparison.after.verdict is Verdict.CLEAN:
        return Paragraph(text, "success", "FIXED")
    if status_counts[ChangeStatus.GONE] or status_counts[ChangeStatus.SMALLER]:
        return Paragraph(text, "warning", "BETTER")
    return Paragraph(text, "normal", "UNCHANGED")


def _build_run_row(name: str, report: Report) -> tuple[str, ...]:
    rate = format_rate(report.bytes_per_step, report.step) if report.bytes_per_step else "none"
    return name, report.verdict.value, format_run_length(report), format_byte_delta(report.growth_bytes), rate


def _build_change_panel(change: Change, detailed: bool) -> Panel:
    finding = change.after or change.before
    assert finding is not None
    panel = build_finding_panel(finding, f"{change.status.value.upper()}:")
    size = f"{format_bytes(change.before_bytes)} -> {format_bytes(change.after_bytes)}"
    needs_remedy = change.status in (ChangeStatus.NEW, ChangeStatus.LARGER) or (detailed and change.after is not None)
    fields = panel.fields if needs_remedy else tuple(build_retainer_fields(finding))
    return replace(panel, size=f"{size} per {change.step}" if change.step else size, fields=fields)
