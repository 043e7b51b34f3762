"""Restricts a trace and its report to the samples between two boundaries."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import asdict, replace

from fitprobe.analysis.heap_diff import (
    HeapDiff,
    list_retainer_changes,
    list_type_changes,
    reduce_to_common_scope,
    sum_root_bytes,
)
from fitprobe.analysis.results import Report
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.analysis.timeline import Timeline
from fitprobe.tracefile.fields import Record
from fitprobe.tracefile.reader import Trace
from fitprobe.tracefile.schema import End, Function, InputCopy, Retainer, Sample, Snapshot, Window
from fitprobe.tracefile.slicing import slice_records
from fitprobe.units import KB

MIN_CHANGE_BYTES = 100 * KB  # of a retainer in the heap diff


class RangeReport(Report, frozen=True, kw_only=True):
    first: str
    last: str
    heap_diff: HeapDiff | None  # None when there are fewer than two snapshots to compare


class SampleRange(Struct, frozen=True):
    full_trace: Trace
    first: int
    last: int

    def slice_trace(self) -> Trace:
        """Return the trace as if recording had begun and ended at the two boundaries."""
        trace = self.full_trace
        records = list(slice_records([*trace.samples[: self.last + 1], *self._iterate_records()], self.first))
        samples = [record for record in records if isinstance(record, Sample)]
        return Trace(
            trace.start, samples, [*records[len(samples) :], *trace.get_records(End)], trace.corruption, trace.running
        )

    def extend_report(self, report: Report) -> RangeReport:
        first, last = describe_sample(self.full_trace, self.first), describe_sample(self.full_trace, self.last)
        return RangeReport(**asdict(report), first=first, last=last, heap_diff=self._build_heap_diff())

    def _iterate_records(self) -> Iterator[Record]:
        """Yield the records of the range. Earlier state moves to its first sample, so as not to count as growth."""
        earlier_functions = {
            function.key: function
            for function in self.full_trace.get_records(Function)
            if function.sample <= self.first
        }
        for record in self.full_trace.records:
            sample_index: int | None = getattr(record, "sample", None)
            if isinstance(record, InputCopy) and record.released > self.last:
                record = replace(record, released=0)
            if sample_index is None or self.first <= sample_index <= self.last:
                yield record
            elif isinstance(record, Function):
                if earlier_functions.get(record.key) is record:
                    yield replace(record, sample=self.first)
            elif isinstance(record, Window) or (
                sample_index < self.first and not isinstance(record, InputCopy | Snapshot)
            ):
                yield replace(record, sample=self.first)
        for boundary_index in (self.first, self.last):
            yield from _interpolate_snapshot(self.full_trace, boundary_index)

    def _select_snapshots(self) -> list[Snapshot]:
        """Return the snapshots inside the range or, if there are fewer than two, also the nearest on each side."""
        snapshots = self.full_trace.snapshots
        inside = [snapshot for snapshot in snapshots if self.first <= snapshot.sample <= self.last]
        if len(inside) >= 2:
            return inside
        before = [snapshot for snapshot in snapshots if snapshot.sample <= self.first][-1:]
        after = [snapshot for snapshot in snapshots if snapshot.sample >= self.last][:1]
        return list({snapshot.sample: snapshot for snapshot in [*before, *inside, *after]}.values())

    def _build_heap_diff(self) -> HeapDiff | None:
        snapshots = self._select_snapshots()
        if len(snapshots) < 2:
            return None
        old, new = reduce_to_common_scope(snapshots[0], snapshots[-1])
        boundaries = describe_sample(self.full_trace, old.sample), describe_sample(self.full_trace, new.sample)
        return HeapDiff(*boundaries, list_retainer_changes(old, new, MIN_CHANGE_BYTES), list_type_changes(old, new))


def describe_sample(trace: Trace, sample_index: int) -> str:
    if trace.samples[sample_index].boundary:
        return trace.format_boundary(sample_index)
    previous_index = next((index for index in reversed(range(sample_index)) if trace.samples[index].boundary), None)
    return f"a sample after {'start' if previous_index is None else trace.format_boundary(previous_index)}"


def _interpolate_snapshot(trace: Trace, sample_index: int) -> Iterator[Snapshot]:
    """Yield an estimated snapshot if `sample_index` lies strictly between two snapshots."""
    old = next((snapshot for snapshot in reversed(trace.snapshots) if snapshot.sample <= sample_index), None)
    new = next((snapshot for snapshot in trace.snapshots if snapshot.sample >= sample_index), None)
    if old is None or new is None or sample_index in (old.sample, new.sample):
        return
    old, new = reduce_to_common_scope(old, new)
    timeline = Timeline(trace)
    heap_growth = sum_root_bytes(new) - sum_root_bytes(old)
    # The counters show when the heap grew, unless other allocations also moved them; then assume linear growth.
    counters_agree = (
        abs(timeline.live[new.sample] - timeline.live[old.sample] - heap_growth)
        < THRESHOLDS.significant_fraction * heap_growth
    )
    reference_series = timeline.live if counters_agree else timeline.get_progress(timeline.unit)
    total_change = reference_series[new.sample] - reference_series[old.sample]
    fraction = (
        min(max((reference_series[sample_index] - reference_series[old.sample]) / total_change, 0), 1)
        if total_change
        else 0
    )
    old_retainers = {retainer.id: retainer for retainer in old.retainers}
    retainers = tuple(
        _interpolate_retainer(old_retainers.get(retainer.id), retainer, fraction) for retainer in new.retainers
    )
    yield replace(new, sample=sample_index, seconds=0, retainers=retainers)


def _interpolate_retainer(old: Retainer | None, new: Retainer, fraction: float) -> Retainer:
    def interpolate_value(old_value: int, new_value: int) -> int:
        return round(old_value + fraction * (new_value - old_value))

    old = old or replace(new, count=0, bytes=0, device_bytes=0, kinds={}, roles={})
    size_bytes = interpolate_value(old.bytes, new.bytes)
    scale = size_bytes / max(new.bytes, 1)
    return replace(
        new,
        contents=tuple(
            replace(content, count=round(content.count * scale), bytes=round(content.bytes * scale))
            for content in new.contents
        ),
        count=interpolate_value(old.count, new.count),
        bytes=size_bytes,
        device_bytes=interpolate_value(old.device_bytes, new.device_bytes),
        kinds={kind: interpolate_value(old.kinds.get(kind, 0), new_value) for kind, new_value in new.kinds.items()},
        roles={role: interpolate_value(old.roles.get(role, 0), count) for role, count in new.roles.items()},
    )
