"""Reports measured growth that no other rule explains, so that an unknown cause is still a leak."""

from collections.abc import Iterator

import numpy as np

from fitprobe.analysis.claims import Claim
from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.findings import build_growth_claim
from fitprobe.analysis.growth import Growth, measure_series_growth
from fitprobe.analysis.native_memory import measure_free_resident_bytes
from fitprobe.analysis.results import Cause, FindingKind
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.trend import TrendStatus

_REMEDY = (
    "The growth is measured, but its cause is not known. Trace again with snapshot_every=1, or with "
    "--snapshot-every 1, and act on the notes below if they name a limit that the snapshots met."
)


def find_unattributed_growth(context: AnalysisContext) -> Iterator[Claim]:
    spaces = context.spaces
    host_parts = [part for part in (spaces.allocated, spaces.mapped) if part.status is TrendStatus.GROWING]
    if host_parts and not _is_filled_cache(context):
        total_bytes = sum(part.growth_bytes for part in host_parts)
        # An allocator can reserve address space that nothing uses, so the pages must have grown too.
        pages = context.timeline.footprint - np.add(*measure_free_resident_bytes(context.timeline))
        total_bytes = min(total_bytes, round(np.ptp(pages)))
        largest = max(host_parts, key=lambda part: part.growth_bytes)
        yield from _report_remainder(context, largest.scale_bytes(total_bytes / largest.growth_bytes), "")
    for name, growth in spaces.devices.items():
        if growth.status is TrendStatus.GROWING:
            yield from _report_remainder(context, growth, name)


def _is_filled_cache(context: AnalysisContext) -> bool:
    """Return whether the host grows only if containers that are now full are counted."""
    timeline = context.timeline
    histories = [growth.trend.history for growth in context.unclaimed if growth.is_nearly_full]
    if not histories or context.spaces.mapped.status is TrendStatus.GROWING:
        return False
    other_bytes = timeline.live - sum(np.interp(timeline.time, *np.transpose(history)) for history in histories)
    return measure_series_growth(timeline, context.phases, other_bytes).status is not TrendStatus.GROWING


def _report_remainder(context: AnalysisContext, growth: Growth, device_name: str) -> Iterator[Claim]:
    if context.is_too_brief(growth):
        return
    remainder_bytes = growth.growth_bytes - context.sum_explained_bytes(growth, on_device=bool(device_name))
    # Beside a leak in the same memory space, a smaller remainder may be only the error in that leak's size.
    leak_bytes = sum(
        finding.device_bytes if device_name else finding.bytes - finding.device_bytes
        for finding in context.findings
        if finding.kind is FindingKind.GROWTH and finding.cause is not Cause.UNATTRIBUTED
    )
    if remainder_bytes >= max(THRESHOLDS.min_leak_bytes, leak_bytes):
        yield build_growth_claim(
            context,
            Cause.UNATTRIBUTED,
            growth.scale_bytes(remainder_bytes / growth.growth_bytes),
            title=f"Memory {f'on {device_name} ' * bool(device_name)}grows with no known cause",
            remedy=_REMEDY,
            evidence=["no Python object that a snapshot saw accounts for it" if context.snapshots else ""],
            device_bytes=round(remainder_bytes) if device_name else 0,
        )
