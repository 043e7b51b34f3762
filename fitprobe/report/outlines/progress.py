"""The outline of a job that is still running."""

from collections.abc import Iterator

from msgspec.structs import replace

from fitprobe.analysis.results import Report, Verdict
from fitprobe.report.blocks import Block, Paragraph
from fitprobe.report.formatting import build_verdict_line, format_rate
from fitprobe.report.outlines import single_process
from fitprobe.units import format_bytes, format_duration


def build_screen(report: Report) -> Iterator[Block]:
    yield Paragraph(f"{_format_progress(report)}. Ctrl-C stops watching, not the job.", label="Running")
    yield from single_process.build_outline(replace(report, ending=""))


def format_progress_line(report: Report, worker_name: str = "") -> Block:
    text = f"{worker_name}, " * bool(worker_name) + f"{_format_progress(report)}: {format_bytes(report.end_bytes)}"
    if report.verdict is Verdict.LEAK:
        retainer_suffix = next((f" in {finding.retainer}" for finding in report.findings if finding.retainer), "")
        text += f", {format_rate(report.bytes_per_step, report.step)}{retainer_suffix}"
    return build_verdict_line(report.verdict, text)


def _format_progress(report: Report) -> str:
    boundary = next((point.boundary for point in reversed(report.timeline) if point.boundary), "start")
    return f"{format_duration(report.seconds)} in, after {boundary}"
