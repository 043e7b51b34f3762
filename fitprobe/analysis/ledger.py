"""Divides the job's growth among the findings, warm-up, other known causes and an unexplained remainder."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.native_memory import measure_free_resident_bytes
from fitprobe.analysis.results import Cause, DeviceUse, Finding, LedgerEntry
from fitprobe.analysis.thresholds import THRESHOLDS

UNEXPLAINED = "unexplained"
ALLOCATOR_RESERVE = "freed, kept by the allocators for reuse"


class Ledger(Struct, frozen=True):
    growth_bytes: int
    entries: tuple[LedgerEntry, ...]

    def __getitem__(self, label: str) -> int:
        return sum(entry.bytes for entry in self.entries if entry.label == label)


def find_peak_sample_index(context: AnalysisContext) -> int:
    """Return the index of the last candidate sample whose growth is about the highest.

    The final sample is unsuitable: by then the training function has returned, and its locals have been freed.
    """
    timeline = context.timeline
    candidates = [index for index, sample in enumerate(timeline.samples) if sample.boundary]
    candidates += [
        growth.trend.peak_index
        for growth in context.retainer_growths
        if growth.trend.is_sustained and growth.trend.growth_bytes >= context.min_finding_bytes
    ]
    candidates += [timeline.last_index, int(timeline.get_column(lambda sample: sample.children).argmax())]
    indexes = np.unique(candidates)
    increases = timeline.footprint[indexes] - timeline.footprint[0]
    return int(indexes[increases >= increases.max() - THRESHOLDS.min_tracked_bytes][-1])


def build_ledger(context: AnalysisContext, findings: Sequence[Finding]) -> Ledger:
    timeline, peak_index = context.timeline, find_peak_sample_index(context)
    first_sample, peak_sample = timeline.samples[0], timeline.samples[peak_index]
    growth_bytes = peak_sample.footprint - first_sample.footprint
    entries = _build_finding_entries(findings, on_device=False)
    remaining_bytes = growth_bytes - sum(entry.bytes for entry in entries)
    # A leak can reuse pages that the allocators had in reserve, or allocate pages that it never touches.
    if remaining_bytes < 0:
        entries.append(LedgerEntry("minus reused pages", remaining_bytes))
        remaining_bytes = 0

    worker_leak_bytes = sum(finding.bytes for finding in findings if finding.cause is Cause.WORKER_PROCESSES)
    unclaimed = [(growth, growth.trend.growth_bytes * (1 - growth.device_fraction)) for growth in context.unclaimed]
    reserve_bytes = sum(series[peak_index] for series in measure_free_resident_bytes(timeline))
    explanations = {
        "worker processes, not growing": peak_sample.children - first_sample.children - worker_leak_bytes,
        "small steady growth": sum(size_bytes for growth, size_bytes in unclaimed if growth.trend.is_sustained),
        "buffers that filled and stopped": sum(
            size_bytes for growth, size_bytes in unclaimed if not growth.trend.is_sustained
        ),
        "warm-up": _measure_warm_up_bytes(context, findings, peak_index),
        ALLOCATOR_RESERVE: reserve_bytes - sum(finding.free_page_bytes for finding in findings),
    }
    for label, size_bytes in explanations.items():
        if (size_bytes := round(min(size_bytes, remaining_bytes))) >= THRESHOLDS.min_tracked_bytes:
            entries.append(LedgerEntry(label, size_bytes))
            remaining_bytes -= size_bytes
    return Ledger(growth_bytes, (*entries, LedgerEntry(UNEXPLAINED, remaining_bytes)))


def summarize_devices(context: AnalysisContext) -> tuple[DeviceUse, ...]:
    readings: dict[str, list[tuple[int, int]]] = {}
    for index, sample in enumerate(context.timeline.samples):
        for device in sample.devices:
            readings.setdefault(device.name, [] if index == 0 else [(0, 0)]).append((device.current, device.peak))
    return tuple(
        DeviceUse(
            name,
            max(current for current, _ in device_readings) - device_readings[0][0],
            device_readings[-1][0],
            max(map(max, device_readings)),
        )
        for name, device_readings in readings.items()
    )


def build_device_ledger(context: AnalysisContext, findings: Sequence[Finding]) -> tuple[LedgerEntry, ...]:
    if not any(sample.devices for sample in context.timeline.samples):
        return ()
    used_bytes = context.timeline.get_column(lambda sample: sum(device.current for device in sample.devices))
    indexes = [index for index, sample in enumerate(context.timeline.samples) if sample.boundary] + [
        context.timeline.last_index
    ]
    entries = _build_finding_entries(findings, on_device=True)
    remaining_bytes = max(0, round(used_bytes[indexes].max() - used_bytes[0]) - sum(entry.bytes for entry in entries))
    warm_up_bytes = min(remaining_bytes, max(0, round(used_bytes[context.timeline.warm_up_index] - used_bytes[0])))
    return (*entries, LedgerEntry("warm-up", warm_up_bytes), LedgerEntry(UNEXPLAINED, remaining_bytes - warm_up_bytes))


def _build_finding_entries(findings: Sequence[Finding], *, on_device: bool) -> list[LedgerEntry]:
    sizes = [finding.device_bytes if on_device else finding.bytes - finding.device_bytes for finding in findings]
    numbered = enumerate(zip(findings, sizes, strict=True), 1)
    return [
        LedgerEntry(f"finding {number}: {finding.cause.value}", size) for number, (finding, size) in numbered if size
    ]


def _measure_warm_up_bytes(context: AnalysisContext, findings: Sequence[Finding], peak_index: int) -> float:
    """Return the growth during the first step and other first executions, minus the findings' part of it."""
    timeline = context.timeline
    main_process_bytes = timeline.footprint - timeline.get_column(lambda sample: sample.children)
    for finding in findings:
        if finding.history and finding.cause is not Cause.WORKER_PROCESSES:
            times, sizes = zip(*finding.history, strict=True)
            main_process_bytes -= np.interp(timeline.time, times, sizes) * (
                1 - finding.device_bytes / max(finding.bytes, 1)
            )
    is_warming = timeline.get_column(lambda sample: sample.warming).astype(bool)
    is_warming[: timeline.warm_up_index + 1] = True
    return float(
        np.diff(main_process_bytes, prepend=main_process_bytes[0])[: peak_index + 1][is_warming[: peak_index + 1]].sum()
    )
