"""The outline of the report on one traced process."""

from collections.abc import Iterator, Sequence

from fitprobe.analysis.results import LedgerEntry, Report, TypeGrowth, Verdict
from fitprobe.analysis.sample_range import MIN_CHANGE_BYTES, RangeReport
from fitprobe.report.blocks import Block, Paragraph, Plot, Table, Title, Tree
from fitprobe.report.formatting import (
    build_finding_panel,
    build_graph_paths,
    build_verdict_line,
    format_byte_delta,
    format_rate,
    format_run_length,
    shorten_path,
)
from fitprobe.report.outlines.peaks import build_peak_blocks
from fitprobe.units import format_bytes, format_duration

MAX_BRIEF_TYPE_ROWS = 6


def build_outline(report: Report, *, detailed: bool = False) -> Iterator[Block]:
    """Yield the report's blocks. `detailed` adds those that are too long for a terminal, for HTML and Markdown."""
    title = Title(shorten_path(report.script), tuple(_list_title_details(report)))
    panels = [
        build_finding_panel(finding, f"{index + 1}.", index, build_graph_paths(finding, report.retainers) * detailed)
        for index, finding in enumerate(report.findings)
    ]
    # In a terminal, the first five lines have the verdict, the size, the retainer, the line and the fix.
    starts_with_finding = report.verdict is Verdict.LEAK and not detailed
    if not starts_with_finding:
        yield title
    yield build_verdict_line(report.verdict, report.summary)
    if starts_with_finding:
        yield from panels[:1]
        yield title
    if report.ending:
        yield Paragraph(report.ending, "error")
    yield build_plot(report)
    peak_blocks = list(build_peak_blocks(report, detailed=detailed))
    if report.verdict is Verdict.OUT_OF_MEMORY:
        yield from peak_blocks
    if forecast := report.forecast:
        limit = f"{forecast.limit_source}: {format_bytes(forecast.limit_bytes)}"
        yield Paragraph(f"{forecast.text} ({limit})", "error", label="Forecast")
    yield from panels[starts_with_finding:]
    if report.verdict is not Verdict.OUT_OF_MEMORY:
        yield from peak_blocks
    event = "memory ran out" if report.out_of_memory else "tracing began"
    yield from _build_size_table(f"Largest retainers when {event}", report.largest_holders)
    if isinstance(report, RangeReport):
        yield from _build_heap_diff_blocks(report)
    if detailed or report.findings:
        yield from _build_growth_breakdown(report, detailed)
    if report.checked:
        yield Paragraph(", ".join(report.checked), "success", label="Ruled out")
    for note in report.notes:
        yield Paragraph(note, "warning", label="Note")
    if report.rss_bytes:
        yield Paragraph(_format_rss(report), "muted")
    yield Paragraph(_format_overhead(report), "muted")
    if detailed:
        yield from build_versions_table(report)


def build_versions_table(report: Report) -> Iterator[Table]:
    if report.versions:
        yield Table("Versions", tuple(report.versions.items()), "<<")


def _format_rss(report: Report) -> str:
    """Reconcile the report's last figure with the resident size that `top` shows for the process."""
    job_bytes = report.end_bytes - report.worker_bytes
    file_bytes = report.rss_bytes - job_bytes - report.profiler_bytes  # negative if more than that is in swap
    terms = [
        f"{format_bytes(report.end_bytes)} job",
        f"- {format_bytes(report.worker_bytes)} in workers" if report.worker_bytes else "",
        f"+ {format_bytes(file_bytes)} mapped files" if file_bytes > 0 else "",
        f"- {format_bytes(-file_bytes)} in swap" if file_bytes < 0 else "",
        f"+ {format_bytes(report.profiler_bytes)} fitprobe" if report.profiler_bytes else "",
    ]
    return f"RSS in top: {format_bytes(report.rss_bytes)} = {' '.join(filter(None, terms))}."


def _format_overhead(report: Report) -> str:
    slowdown = f", and slowed another {format_duration(report.slowed_seconds)}" if report.slowed_seconds >= 0.1 else ""
    return f"Tracing took {format_duration(report.cost_seconds)}{_format_overhead_fraction(report)}{slowdown}."


def _format_overhead_fraction(report: Report) -> str:
    if report.cost_seconds >= report.seconds:
        return ""
    fraction = report.cost_seconds / report.seconds
    return f", {fraction:.0%} of the run" if fraction >= 0.01 else ", under 1% of the run"


def build_types_table(title: str, types: Sequence[TypeGrowth]) -> Iterator[Table]:
    if types:
        rows = tuple((format_byte_delta(row.bytes), f"{row.count:+,}", row.type) for row in types)
        yield Table(title, rows, ">><", ("bytes", "objects", "type"))


def _list_title_details(report: Report) -> Iterator[str]:
    if isinstance(report, RangeReport):
        yield f"{report.first} to {report.last}"
    if report.worker:
        yield report.worker
    yield " in ".join(dict.fromkeys([format_run_length(report), format_duration(report.seconds)]))
    for name, version in report.versions.items():
        if name.lower() in ("tensorflow", "keras"):
            yield f"{name} {version}"


def build_plot(report: Report) -> Plot:
    caption = f"{format_bytes(report.start_bytes)} -> {format_bytes(report.end_bytes)}"
    if report.peak_bytes > 1.05 * max(report.start_bytes, report.end_bytes):
        caption += f", peak {format_bytes(report.peak_bytes)}"
    if report.verdict is Verdict.LEAK and report.bytes_per_step:
        caption += f", {format_rate(report.bytes_per_step, report.step)}"
    return Plot(report, caption)


def _build_growth_breakdown(report: Report, detailed: bool) -> Iterator[Block]:
    yield from _build_size_table(f"Growth, {format_bytes(report.growth_bytes)}", report.ledger)
    if report.devices:
        rows = tuple(
            (
                device.name,
                format_byte_delta(device.growth_bytes),
                format_bytes(device.current_bytes),
                format_bytes(device.peak_bytes),
            )
            for device in report.devices
        )
        yield Table("Devices", rows, "<>>>", ("device", "growth", "in use", "peak"))
    yield from _build_size_table("Growth on devices", report.device_ledger)
    if not isinstance(report, RangeReport):
        yield from build_types_table(
            "Types that grew since the first snapshot", report.types if detailed else report.types[:MAX_BRIEF_TYPE_ROWS]
        )
    if detailed and report.retainers:
        yield Tree("Retainer tree", report.retainers)


def _build_heap_diff_blocks(report: RangeReport) -> Iterator[Block]:
    diff = report.heap_diff
    if diff is None or (diff.first, diff.last) != (report.first, report.last):
        effect = "the heap cannot be compared" if diff is None else "findings are estimated from the nearest ones"
        note = f"These boundaries lack snapshots, so {effect}. snapshot_every=1 takes one at every boundary."
        yield Paragraph(note, "warning", label="Note")
    if diff is None:
        return
    if diff.retainers:
        rows = tuple((format_byte_delta(entry.bytes), entry.label) for entry in diff.retainers)
        yield Table(f"Retainers that changed, {diff.first} to {diff.last}", rows, "><")
    else:
        yield Paragraph(
            f"No retainer changed by {format_bytes(MIN_CHANGE_BYTES)} or more from {diff.first} to {diff.last}."
        )
    yield from build_types_table("Types that changed", diff.types)


def _build_size_table(title: str, entries: Sequence[LedgerEntry]) -> Iterator[Table]:
    if entries:
        yield Table(title, tuple((format_bytes(entry.bytes), entry.label) for entry in entries), "><")
