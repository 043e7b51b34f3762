"""The blocks for the peak of each memory space."""

from collections.abc import Iterator

from msgspec.structs import asdict

from fitprobe.analysis.results import FailureReason, MemoryPeak, Report
from fitprobe.report.blocks import Block, Field, Panel, Table
from fitprobe.report.formatting import build_location_fields
from fitprobe.tracefile.peak_records import HOST, Stage
from fitprobe.units import MB, format_bytes

MIN_NOTABLE_BYTES = 250 * MB  # of the temporary part of a peak
_STAGE_TEXTS = {
    Stage.FORWARD: "the forward pass",
    Stage.BACKWARD: "the backward pass",
    Stage.UPDATE: "the optimizer's update",
    Stage.STEP: "a step",
}


def build_peak_blocks(report: Report, *, detailed: bool) -> Iterator[Block]:
    for peak in report.peaks:
        has_failed = report.out_of_memory is not None and report.out_of_memory.memory_space == peak.memory_space
        if detailed or has_failed or _is_notable(peak, report):
            limit = f" of {format_bytes(peak.limit_bytes)}" if peak.limit_bytes else ""
            name = "the host" if peak.memory_space == HOST else peak.memory_space
            fields = tuple(_iterate_fields(peak, report, has_failed))
            yield Panel(f"Peak on {name}", format_bytes(peak.bytes) + limit, fields)
            parts = sorted(((size, label) for label, size in asdict(peak.breakdown).items() if size), reverse=True)
            rows = tuple((format_bytes(size), label) for size, label in parts)
            yield Table("In use at that peak", rows, "><", bar_fractions=tuple(size / peak.bytes for size, _ in parts))


def _is_notable(peak: MemoryPeak, report: Report) -> bool:
    """Return whether the peak is near its limit or, in a job that does not leak, is mostly temporary."""
    if peak.is_limit_given or (peak.limit_bytes and 2 * peak.bytes >= peak.limit_bytes):
        return True
    is_temporary = peak.breakdown.temporaries >= max(MIN_NOTABLE_BYTES, peak.bytes / 2)
    return is_temporary and not report.findings


def _iterate_fields(peak: MemoryPeak, report: Report, has_failed: bool) -> Iterator[Field]:
    yield from build_location_fields("line", peak.location)
    if peak.stage in _STAGE_TEXTS:
        yield Field("during", _STAGE_TEXTS[peak.stage])
    failure = report.out_of_memory if has_failed else None
    if failure and failure.location != peak.location:
        yield from build_location_fields("failed at", failure.location)
    if failure and failure.reason is FailureReason.LEAK:
        return
    if peak.max_batch_size:
        yield Field("batch", f"{peak.batch_size:,} now; up to {peak.max_batch_size:,} fits")
    elif peak.max_batch_size == 0:
        yield Field("batch", "no batch size fits: what does not depend on it is over the limit")
    elif failure and failure.reason is FailureReason.STEP:
        now = f"{peak.batch_size:,} is too large. " if peak.batch_size else ""
        yield Field(
            "batch",
            f"{now}The trace has no complete step like it; `fitprobe.find_max_batch_size()` gives the size that fits.",
        )
    for index, remedy in enumerate(peak.remedies):
        yield Field("" if index else "to save", f"{format_bytes(remedy.saved_bytes)}: {remedy.text}")
    for index, part in enumerate(peak.parts):
        yield Field("" if index else "largest", f"{format_bytes(part.bytes)}: {part.name}")
