"""Converts a trace to a report: runs every rule and balances the ledger."""

from collections.abc import Iterator
from itertools import filterfalse

import numpy as np

from fitprobe.analysis import heap_diff, ledger
from fitprobe.analysis.claims import resolve_claims
from fitprobe.analysis.context import AnalysisContext, build_context
from fitprobe.analysis.coverage import list_checked_causes
from fitprobe.analysis.forecast import build_forecast
from fitprobe.analysis.largest_retainers import list_largest_retainers
from fitprobe.analysis.out_of_memory import describe_failure, exclude_first_step_growth, find_failure
from fitprobe.analysis.peaks import list_peaks
from fitprobe.analysis.results import Cause, Finding, FindingKind, LedgerEntry, Point, Report, Verdict
from fitprobe.analysis.steady_growth import summarize_steady_growth
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.analysis.verdict import describe_ending, determine_verdict, measure_upper_bound
from fitprobe.rules import RULES
from fitprobe.rules.allocator import include_pinned_pages
from fitprobe.tracefile.notes import Note
from fitprobe.tracefile.peak_records import HOST, AllocationFailure
from fitprobe.tracefile.reader import Trace
from fitprobe.tracefile.schema import RootKind
from fitprobe.tracefile.steps import get_step_name
from fitprobe.trend import TrendStatus
from fitprobe.units import format_bytes

MAX_POINTS = 500
MAX_RETAINER_NOTES = 3


def diagnose_trace(trace: Trace, memory_limit: int | None = None) -> Report:
    """With `memory_limit`, the peaks are judged against that many bytes and not the job's real limit."""
    failure = find_failure(trace, memory_limit)
    context = exclude_first_step_growth(resolve_claims(build_context(trace), RULES), failure)
    out_of_memory = describe_failure(context, failure) if failure else None
    peaks = list_peaks(context, out_of_memory, memory_limit)
    timeline, samples, snapshots = context.timeline, trace.samples, context.snapshots
    findings = tuple(filterfalse(_is_idle_reserve, include_pinned_pages(context)))
    findings = tuple(sorted(findings, key=_get_ranking_bytes, reverse=True))
    host_ledger = ledger.build_ledger(context, findings)
    upper_bound_bytes = measure_upper_bound(context)
    verdict, summary = determine_verdict(context, findings, upper_bound_bytes, out_of_memory)

    step, bytes_per_step, steady_bytes = summarize_steady_growth(context, findings)
    first_snapshot, largest_snapshot = heap_diff.select_first_and_largest(snapshots) if snapshots else (None, None)
    final_snapshot_seconds = sum(snapshot.seconds for snapshot in snapshots if snapshot.sample == timeline.last_index)
    return Report(
        verdict=verdict,
        complete=context.is_complete,
        summary=summary,
        ending=describe_ending(context),
        script=trace.start.script,
        project_root=trace.start.project_root,
        run_id=trace.start.run_id,
        pid=trace.start.pid,
        worker=trace.start.worker,
        versions=context.versions,
        seconds=samples[-1].time + final_snapshot_seconds,
        cost_seconds=samples[-1].overhead_seconds + final_snapshot_seconds,
        slowed_seconds=samples[-1].traced_seconds,
        step=step,
        steps=round(timeline.get_step_counts(timeline.find_unit(step))[-1]),
        bytes_per_step=bytes_per_step,
        start_bytes=samples[0].footprint,
        end_bytes=samples[-1].footprint,
        rss_bytes=samples[-1].rss,
        profiler_bytes=samples[-1].profiler_bytes,
        worker_bytes=samples[-1].children,
        peak_bytes=peaks[0].bytes,
        growth_bytes=host_ledger.growth_bytes,
        unexplained_bytes=host_ledger[ledger.UNEXPLAINED],
        steady_bytes=steady_bytes,
        upper_bound_bytes=upper_bound_bytes,
        findings=findings,
        ledger=host_ledger.entries,
        devices=ledger.summarize_devices(context),
        device_ledger=ledger.build_device_ledger(context, findings),
        forecast=build_forecast(context, findings, host_ledger.growth_bytes),
        types=heap_diff.list_grown_types(first_snapshot, largest_snapshot)
        if first_snapshot and largest_snapshot
        else (),
        retainers=heap_diff.build_retainer_tree(first_snapshot, largest_snapshot)
        if first_snapshot and largest_snapshot
        else (),
        peaks=peaks,
        out_of_memory=out_of_memory,
        largest_holders=_list_largest_holders(context, failure),
        checked=list_checked_causes(context, findings) if verdict in (Verdict.LEAK, Verdict.CLEAN) else (),
        notes=tuple(_generate_notes(context)),
        timeline=_select_timeline_points(context),
    )


def _is_idle_reserve(finding: Finding) -> bool:
    """Free pages that have stopped growing need no action, so they are a note."""
    return finding.cause is Cause.ALLOCATOR and finding.kind is FindingKind.ONE_OFF


def _get_ranking_bytes(finding: Finding) -> float:
    """Return the sort key of `finding`. Allocator findings precede a leak only if they are much larger.

    A leak pins the free pages between its blocks, and fixing it releases them.
    """
    return finding.bytes * (THRESHOLDS.significant_fraction if finding.cause is Cause.ALLOCATOR else 1)


def _list_largest_holders(context: AnalysisContext, failure: AllocationFailure | None) -> tuple[LedgerEntry, ...]:
    if not context.snapshots:
        return ()
    if failure is None:
        if not context.trace.start.is_attached:
            return ()
        on_device = any(root.device_bytes > root.bytes / 2 for root in context.snapshots[0].retainers[:1])
        return list_largest_retainers(context.snapshots[0], on_device=on_device)
    snapshot = min(context.snapshots, key=lambda snapshot: abs(snapshot.sample - failure.sample))
    return list_largest_retainers(snapshot, on_device=failure.memory_space != HOST)


def _generate_notes(context: AnalysisContext) -> Iterator[str]:
    if context.trace.corruption:
        yield context.trace.corruption
    yield from dict.fromkeys(map(str, context.trace.get_records(Note)))
    for finding in filter(_is_idle_reserve, context.findings):
        yield f"{format_bytes(finding.bytes)} are free and kept for reuse, and do not grow: {finding.evidence[0]}."
    for growth in [growth for growth in context.unclaimed if growth.origin is not RootKind.GARBAGE][
        :MAX_RETAINER_NOTES
    ]:
        trend, size_text = growth.trend, format_bytes(growth.trend.growth_bytes)
        if (
            trend.is_sustained
            and trend.growth_bytes >= THRESHOLDS.negligible_fraction * THRESHOLDS.min_leak_bytes
            and context.has_incomplete_snapshot
        ):
            yield f"{growth.path} keeps growing: by {size_text}, plus any contents that the snapshots omitted."
        elif trend.is_sustained and trend.growth_bytes >= THRESHOLDS.negligible_fraction * THRESHOLDS.min_leak_bytes:
            rate_text = f"{format_bytes(trend.rate)} per {context.timeline.get_unit_name(trend.unit)}"
            yield f"{growth.path} gains {rate_text}. At {size_text} so far, that is under the minimum size of a leak."
        elif trend.growth_bytes >= THRESHOLDS.min_leak_bytes and trend.status is TrendStatus.UNDETERMINED:
            yield f"{growth.path} grew by {size_text}; the run does not show whether that goes on."
        elif trend.growth_bytes >= THRESHOLDS.min_leak_bytes:
            yield f"{growth.path} grew by {size_text} and then stopped."


def _select_timeline_points(context: AnalysisContext) -> tuple[Point, ...]:
    samples = context.trace.samples
    boundary_indexes = np.array([index for index, sample in enumerate(samples) if sample.boundary], int)
    selected_indexes = {int(context.timeline.footprint.argmax())}
    for indexes in (np.arange(len(samples)), boundary_indexes):
        selected_indexes.update(
            indexes[np.linspace(0, len(indexes) - 1, min(len(indexes), MAX_POINTS // 2)).round().astype(int)].tolist()
        )
    return tuple(_build_point(context.trace, index) for index in sorted(selected_indexes))


def _build_point(trace: Trace, sample_index: int) -> Point:
    sample = trace.samples[sample_index]
    if (boundary := sample.boundary) is None:
        return Point(sample.time, "", sample.footprint)
    text, step_name = trace.format_boundary(sample_index), get_step_name(boundary, trace.step_definitions)
    return Point(sample.time, text, sample.footprint, boundary.kind, step_name, boundary.number)
