"""Merges the reports of several processes."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import asdict, replace

from fitprobe.analysis.growth_limit import GrowthLimit, LimitCheck, check_growth_limit
from fitprobe.analysis.results import Finding, FindingKind, Report, Verdict
from fitprobe.analysis.step_rates import convert_rate, count_steps
from fitprobe.tracefile.reader import Trace
from fitprobe.units import format_count

MAX_LISTED_NAMES = 8


class WorkerReport(Struct, frozen=True):
    name: str
    file: str
    report: Report


class MergedFinding(Finding, frozen=True, kw_only=True):
    """A finding of one or more workers, with the values of the first of `workers`, in which it is largest."""

    workers: tuple[str, ...]


class MultiProcessReport(Struct, frozen=True, kw_only=True):
    """Has the main keys of a single report, so that programs need not distinguish the two."""

    schema: int = 1
    verdict: Verdict
    complete: bool
    summary: str
    growth_bytes: int
    unexplained_bytes: int
    findings: tuple[MergedFinding, ...]
    workers: tuple[WorkerReport, ...]
    unread: tuple[str, ...]  # the error message for each trace that could not be read


def combine_reports(workers: Sequence[WorkerReport], unread: Sequence[str] = ()) -> MultiProcessReport:
    reports = [worker.report for worker in workers]
    verdict, summary = _combine_verdicts(workers, len(unread))
    return MultiProcessReport(
        verdict=verdict,
        complete=not unread and all(report.complete for report in reports),
        summary=summary,
        growth_bytes=sum(report.growth_bytes for report in reports),
        unexplained_bytes=sum(report.unexplained_bytes for report in reports),
        findings=_merge_findings(workers),
        workers=tuple(workers),
        unread=tuple(unread),
    )


def check_total_growth(limit: GrowthLimit, runs: Sequence[tuple[Report, Trace]]) -> LimitCheck | None:
    """Check the sum of the workers' growth. Return None if fewer than two can be counted in the unit of `limit`."""
    scaled_runs = [
        (report, trace, scale)
        for report, trace in runs
        if (scale := convert_rate(limit.step, 1, report.step, count_steps(trace, report)) if limit.step else 1)
    ]
    if len(scaled_runs) < 2:
        return None
    reports = [report for report, _, _ in scaled_runs]
    # A single step of `limit.step`, or the whole run. Each worker's own check covers a short or damaged trace.
    total = replace(
        reports[0],
        verdict=Verdict.CLEAN,
        complete=True,
        step=limit.step,
        steps=1,
        bytes_per_step=round(sum(report.bytes_per_step * scale for report, _, scale in scaled_runs)),
        steady_bytes=sum(report.steady_bytes for report in reports),
        upper_bound_bytes=round(
            sum(
                report.upper_bound_bytes * scale / (max(report.steps, 1) if limit.step else 1)
                for report, _, scale in scaled_runs
            )
        ),
        findings=tuple(finding for report in reports for finding in report.findings),
    )
    return check_growth_limit(limit, total, scaled_runs[0][1])


def format_name_list(names: Sequence[str]) -> str:
    return ", ".join(names[:MAX_LISTED_NAMES]) + (
        f" and {len(names) - MAX_LISTED_NAMES} more" if names[MAX_LISTED_NAMES:] else ""
    )


def _combine_verdicts(workers: Sequence[WorkerReport], unread_count: int) -> tuple[Verdict, str]:
    workers_text = format_count(len(workers) + unread_count, "worker")
    if leaking_names := [worker.name for worker in workers if worker.report.verdict is Verdict.LEAK]:
        return (
            Verdict.LEAK,
            f"Memory grows steadily in {len(leaking_names)} of {workers_text}: {format_name_list(leaking_names)}.",
        )
    if failed_names := [worker.name for worker in workers if worker.report.verdict is Verdict.OUT_OF_MEMORY]:
        return (
            Verdict.OUT_OF_MEMORY,
            f"Memory ran out in {len(failed_names)} of {workers_text}: {format_name_list(failed_names)}.",
        )
    if inconclusive_count := unread_count + sum(worker.report.verdict is Verdict.INCONCLUSIVE for worker in workers):
        return (
            Verdict.INCONCLUSIVE,
            f"No leak was found, but {inconclusive_count} of {workers_text} left too little to judge.",
        )
    return Verdict.CLEAN, f"No steady growth in any of {workers_text}."


def _merge_findings(workers: Sequence[WorkerReport]) -> tuple[MergedFinding, ...]:
    occurrences = [(finding, worker.name) for worker in workers for finding in worker.report.findings]
    groups: dict[tuple[str, FindingKind], list[tuple[Finding, str]]] = defaultdict(list)
    for finding, name in sorted(occurrences, key=lambda occurrence: -occurrence[0].bytes):
        groups[finding.id, finding.kind].append((finding, name))
    return tuple(
        MergedFinding(**asdict(group[0][0]), workers=tuple(dict.fromkeys(name for _, name in group)))
        for group in groups.values()
    )
