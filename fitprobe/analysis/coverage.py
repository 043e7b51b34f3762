"""Lists the causes that were measured and not found."""

from collections.abc import Sequence

from fitprobe.analysis.context import AnalysisContext
from fitprobe.analysis.results import Cause, Finding
from fitprobe.tracefile.notes import Note, NoteCode
from fitprobe.tracefile.schema import MemoryCounter, RootKind
from fitprobe.trend import TrendStatus

_KERAS = frozenset({"keras", "tf_keras"})
# A cause is measured only through the adapter of one of these frameworks.
_REQUIRED_ADAPTERS = {
    Cause.RETRACING: frozenset({"tensorflow", "jax", "torch"}),
    Cause.STALE_MODELS: _KERAS | {"torch"},
    Cause.STORED_WEIGHTS: _KERAS | {"torch", "jax"},
    Cause.INPUT_COPIES: frozenset({"tensorflow"}),
    Cause.DATA_PIPELINE: frozenset({"tensorflow"}),
    Cause.EAGER_TENSORS: frozenset({"tensorflow", "jax", "torch"}),
}
_SNAPSHOT_GAP_NOTES = (NoteCode.SNAPSHOT_SKIPPED, NoteCode.ADAPTER_DISABLED, NoteCode.INTERNAL_ERROR)
_COUNTER_CAUSES = frozenset({Cause.WORKER_PROCESSES})  # the others need snapshots


def list_checked_causes(context: AnalysisContext, findings: Sequence[Finding]) -> tuple[str, ...]:
    excluded = {finding.cause for finding in findings}
    if Cause.UNATTRIBUTED in excluded or context.has_incomplete_snapshot:  # it may have any cause
        return ()
    coverage = context.trace.coverage
    excluded |= {cause for cause, names in _REQUIRED_ADAPTERS.items() if names.isdisjoint(coverage.adapters)}
    # Beside a larger leak in the heap, it is no finding, since it may be the error in that leak's size.
    if any(growth.status is TrendStatus.GROWING for growth in context.list_native_growths()):
        excluded.add(Cause.NATIVE)
    if MemoryCounter.MALLOC not in coverage.counters:
        excluded.add(Cause.ALLOCATOR)
    has_undetermined_retainer = findings and any(
        growth.trend.status is TrendStatus.UNDETERMINED and growth.origin is RootKind.USER
        for growth in context.unclaimed
    )
    if has_undetermined_retainer or any(note.code in _SNAPSHOT_GAP_NOTES for note in context.trace.get_records(Note)):
        excluded |= set(Cause) - _COUNTER_CAUSES
    return tuple(cause.value.replace("-", " ") for cause in Cause if cause not in {*excluded, Cause.UNATTRIBUTED})
