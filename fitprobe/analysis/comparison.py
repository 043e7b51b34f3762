"""Compares two runs by finding, library version and growth by type."""

from collections.abc import Callable, Hashable, Iterator
from enum import StrEnum

from msgspec import Struct

from fitprobe.analysis.results import Finding, FindingKind, Report, TypeGrowth, Verdict
from fitprobe.analysis.step_rates import StepCounts, convert_rate
from fitprobe.analysis.thresholds import THRESHOLDS
from fitprobe.trend import OUTLIER_FACTOR, REPEAT_FACTOR


class ChangeStatus(StrEnum):
    NEW = "new"
    LARGER = "larger"
    SAME = "same"
    SMALLER = "smaller"
    GONE = "gone"


class Change(Struct, frozen=True):
    status: ChangeStatus
    step: str  # growth is compared per step, since runs differ in length; empty when totals are compared
    before_bytes: int
    after_bytes: int
    before: Finding | None
    after: Finding | None


class VersionChange(Struct, frozen=True):
    name: str
    before: str
    after: str


class Comparison(Struct, frozen=True, kw_only=True):
    schema: int = 1
    conclusive: bool  # false when a run was too short for the absence of a finding to mean anything
    changes: tuple[Change, ...]
    versions: tuple[VersionChange, ...]
    types: tuple[TypeGrowth, ...] = ()  # growth in `after` minus growth in `before`, largest changes first
    before: Report
    after: Report


class WorkerComparisons(Struct, frozen=True, kw_only=True):
    schema: int = 1
    conclusive: bool
    workers: dict[str, Comparison]  # by rank, or else by file name
    unmatched: tuple[str, ...]  # the workers that only one run has, and the traces that could not be read


def compare_reports(
    before: Report, after: Report, step_counts_after: StepCounts, types: tuple[TypeGrowth, ...] = ()
) -> Comparison:
    """Compare two reports. `types` comes from the traces (`diff_type_growth`), since a report's rows are truncated."""
    changes = [_compare_findings(old, new, step_counts_after) for old, new in _match_findings(before, after)]
    return Comparison(
        conclusive=Verdict.INCONCLUSIVE is not before.verdict
        and after.verdict in (Verdict.LEAK, Verdict.CLEAN)
        and all(_is_removal_shown(change, after, step_counts_after) for change in changes),
        changes=tuple(sorted(changes, key=lambda change: list(ChangeStatus).index(change.status))),
        versions=tuple(
            VersionChange(name, before.versions.get(name, ""), after.versions.get(name, ""))
            for name in before.versions | after.versions
            if before.versions.get(name) != after.versions.get(name)
        ),
        types=types,
        before=before,
        after=after,
    )


def _is_removal_shown(change: Change, after: Report, step_counts_after: StepCounts) -> bool:
    """Return False for a leak that is gone only because the second run was too short to show it."""
    finding = change.before
    if change.status is not ChangeStatus.GONE or finding is None or finding.kind is not FindingKind.GROWTH:
        return True
    # A leak that began late needs those steps again.
    step_count = step_counts_after.get(finding.step, 0) - finding.onset_step
    expected_bytes = finding.bytes_per_step * step_count
    unexplained_bytes = after.steady_bytes - sum(
        other.bytes for other in after.findings if other.kind is FindingKind.GROWTH
    )
    return expected_bytes >= max(THRESHOLDS.min_leak_bytes, OUTLIER_FACTOR * unexplained_bytes)


def _get_source_line(finding: Finding) -> str:
    return finding.location.source.strip() if finding.location else ""


# Most specific first; none uses a line number. The later keys match a finding whose retainer was renamed, or whose
# cause is classified differently.
_MATCH_KEYS: tuple[Callable[[Finding], Hashable], ...] = (
    lambda finding: finding.id and (finding.id, _get_source_line(finding)),
    lambda finding: finding.id,
    lambda finding: finding.retainer,
    lambda finding: _get_source_line(finding) and (finding.cause, _get_source_line(finding)),
)


def _match_findings(before: Report, after: Report) -> Iterator[tuple[Finding | None, Finding | None]]:
    unmatched_before, unmatched_after = list(before.findings), list(after.findings)
    for get_key in _MATCH_KEYS:
        for old in [old for old in unmatched_before if get_key(old)]:
            new = next((new for new in unmatched_after if get_key(new) == get_key(old)), None)
            if new is not None:
                unmatched_before.remove(old)
                unmatched_after.remove(new)
                yield old, new
    yield from ((old, None) for old in unmatched_before)
    yield from ((None, new) for new in unmatched_after)


def _compare_findings(old: Finding | None, new: Finding | None, step_counts_after: StepCounts) -> Change:
    step = next((finding.step for finding in (old, new) if finding and finding.kind is FindingKind.GROWTH), "")
    before_bytes, after_bytes = (
        _get_comparable_bytes(old, step, step_counts_after),
        _get_comparable_bytes(new, step, step_counts_after),
    )
    if before_bytes is None or after_bytes is None:  # the runs have no step in common
        step, before_bytes, after_bytes = "", old.bytes if old else 0, new.bytes if new else 0
    if old is None or new is None:
        status = ChangeStatus.NEW if new else ChangeStatus.GONE
    elif max(before_bytes, after_bytes) <= REPEAT_FACTOR * min(before_bytes, after_bytes):
        status = ChangeStatus.SAME
    else:
        status = ChangeStatus.LARGER if after_bytes > before_bytes else ChangeStatus.SMALLER
    return Change(status, step, round(before_bytes), round(after_bytes), old, new)


def _get_comparable_bytes(finding: Finding | None, step: str, step_counts: StepCounts) -> float | None:
    if finding is None or not step:
        return finding.bytes if finding else 0
    return (
        convert_rate(step, finding.bytes_per_step, finding.step, step_counts)
        if finding.kind is FindingKind.GROWTH
        else 0
    )
